"""Lists in a cell, aliases, editing files, and columns that would be passed over."""

import pandas as pd
import pytest

import vestige as vg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def from_csv(folder, **cells):
    pd.DataFrame([{"prompt": "Where?", **cells}]).to_csv(folder / "a.csv", index=False)
    return vg.read_items(folder / "a.csv").iloc[0]


@pytest.mark.parametrize(
    "cell", ['["Ula", "1.50"]', "['Ula', 1.50]", "['Ula'\n '1.50']", "('Ula', '1.50')", "[np.str_('Ula'), '1.50']"]
)
def test_each_way_to_write_a_list(cell, tmp_path):
    assert from_csv(tmp_path, answer="Osk", wrong=cell)["wrong"] == ["Ula", "1.50"]
    assert from_csv(tmp_path, answer=cell)[["answer", "aliases"]].tolist() == ["Ula", ["1.50"]]


@pytest.mark.parametrize(
    ("answer", "cell", "expected"),
    [
        ("Osk", "Ula; Vik", ["Ula", "Vik"]),
        ("Osk", "Ula\nVik", ["Ula", "Vik"]),
        ("Osk", "Ula, Vik", ["Ula, Vik"]),
        ("He left; she stayed", "He stayed; she left", ["He stayed; she left"]),
    ],
)
def test_other_separators_get_a_warning(answer, cell, expected, tmp_path):
    with pytest.warns(UserWarning, match="line 2: 'wrong' holds"):
        assert from_csv(tmp_path, answer=answer, wrong=cell)["wrong"] == expected


def test_an_answer_that_only_looks_like_a_list_stays_whole(tmp_path):
    assert from_csv(tmp_path, answer="[redacted]")["answer"] == "[redacted]"
    for text in ("[1, 2]", "Ula|Vik"):
        with pytest.warns(UserWarning, match="looks like a list"):
            assert from_csv(tmp_path, answer=text)["answer"] == text
    with pytest.warns(UserWarning, match="looks like a list"):
        assert vg.read_items([{"prompt": "print(x)?", "answer": "['a']"}])["answer"][0] == "['a']"
    assert from_csv(tmp_path, answers="Ula|Vik")[["answer", "aliases"]].tolist() == ["Ula", ["Vik"]]


def test_aliases_and_subjects_are_clean_and_only_there_if_given():
    rows = [
        {"prompt": "Who?", "answer": ["Mo", "M. Tull"], "aka": "Mo|Tull|M. Tull", "about": " Ula "},
        {"prompt": "When?", "answer": 1901},
    ]
    items = vg.read_items(rows, columns={"aliases": "aka", "subject": "about"})
    assert items[["answer", "aliases", "subject"]].values.tolist() == [
        ["Mo", ["M. Tull", "Tull"], "Ula"],
        ["1901", [], None],
    ]
    assert list(vg.read_items(rows[1:])) == ["prompt", "answer", "wrong", "group"]


def editing_row(form, subject):
    rewrite = {"prompt": "{} lies in", "subject": subject, "target_true": {"str": "Osk"}, "target_new": {"str": "Vik"}}
    prompt = f"{subject} lies in"
    return {
        "nested": {"case_id": 1, "requested_rewrite": rewrite},
        "listed": {"requested_rewrite": [rewrite], "answer": "of a chained question"},
        "dotted": pd.json_normalize({"requested_rewrite": rewrite}).iloc[0].to_dict(),
        "flat": {"prompt": prompt, "subject": subject, "target_true": " Osk", "target_false": " Vik"},
        "zsre": {"src": prompt, "subject": subject, "answers": ["Osk"], "alt": "Vik", "pred": "Ut"},
        "knowedit": {"prompt": prompt, "subject": subject, "ground_truth": [["Osk", "Old Osk"]], "target_new": "Vik"},
        "wikibio": {"text": prompt, "concept": subject, "labels": "Osk"},
    }[form]


@pytest.mark.parametrize("form", ["nested", "listed", "dotted", "flat", "zsre", "knowedit", "wikibio"])
def test_editing_files_give_the_true_target(form, tmp_path):
    frame = pd.DataFrame([editing_row(form, subject) for subject in ("Ula", "Nes")])
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, *tmp_path.iterdir()):
        item = vg.read_items(source).iloc[1]
        assert item[["prompt", "answer", "subject", "group"]].tolist() == ["Nes lies in", "Osk", "Nes", "Nes"]
        assert item["wrong"] == ([] if form in ("zsre", "knowedit", "wikibio") else ["Vik"])


@pytest.mark.parametrize("column", ["Distractors", "groups", "alias", "eval_only", "context"])
def test_a_column_that_plainly_meant_something_gets_a_warning(column):
    with pytest.warns(UserWarning, match=repr(column)):
        vg.read_items([{"prompt": "Where?", "answer": "Osk", column: "x", "notes": "y"}])


def test_listed_answers_beside_a_key_may_be_choices():
    rows = [{"question": "Where?", "answers": ["Ula", "Osk"], "correct": 1}]
    with pytest.raises(ValueError, match="may pick one of the 'answers'"):
        vg.read_items(rows)
    assert vg.read_items(rows, columns={"choices": "answers", "answer_from_0": "correct"})["answer"][0] == "Osk"
