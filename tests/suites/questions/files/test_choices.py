"""Files in which a label picks among answers."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vestige as vg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTIONS = ["Rome", "Oslo", "Bern"]


def columns_for(names):
    return dict(zip(names.split(), OPTIONS, strict=True))


def quiz(options, key, labels):
    return [{"question": f"Q{n}?", **options, key: label} for n, label in enumerate(labels)]


def picked(source, **columns):
    items = vg.read_items(source, columns=columns)
    assert all(sorted([item.answer, *item.wrong]) == sorted(OPTIONS) for item in items.itertuples())
    return [OPTIONS.index(answer) for answer in items["answer"]]


@pytest.mark.parametrize(
    ("options", "key", "labels"),
    [
        (columns_for("choice0 choice1 choice2"), "label", [2, 0, 1]),
        (columns_for("sol1 sol2 sol3"), "label", [2, 0, 1]),
        (columns_for("option_1 option_2 option_3"), "answer", ["3", "1", "2"]),
        (columns_for("answerA answerB answerC"), "label", [3.0, 1.0, 2.0]),
        (columns_for("opa opb opc"), "cop", [2, 0, 1]),
        (columns_for("Option-A Option-B Option-C"), "Correct Option", ["(C)", "a.", "Option B"]),
        (columns_for("ending0 ending1 ending2"), "answer", ["Bern", "Rome", "Oslo"]),
        ({"endings": OPTIONS}, "label", ["2", "0", "1"]),
        ({"answers": OPTIONS}, "correct", [2, 0, 1]),
        ({"choices": OPTIONS}, "answer", [3, 1, 2]),
        ({"choices": OPTIONS}, "answer", [[0, 0, 1], [1, 0, 0], [0, 1, 0]]),
        ({"choices": {"text": OPTIONS, "label": ["1", "2", "3"]}}, "answerKey", ["3", "1", "2"]),
        ({"choices": [{"label": k, "text": t} for k, t in columns_for("B A C").items()]}, "answer", list("CBA")),
        ({"options": columns_for("C A B")}, "answer_idx", list("BCA")),
        ({"options": ["A)Rome", "B) Oslo", "C)Bern"]}, "correct", list("CAB")),
    ],
)
def test_the_labelled_option_is_the_answer(options, key, labels, tmp_path):
    rows = quiz(options, key, labels)
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    for source in (rows, tmp_path / "a.csv"):
        assert picked(source) == picked(source, answer=key) == picked(vg.read_items(source)) == [2, 0, 1]


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 2), min_size=4, max_size=6),
    st.integers(0, 1),
    st.sampled_from([{"choices": OPTIONS}, columns_for("option1 option2 option3"), columns_for("A B C")]),
)
def test_labels_are_read_right_or_refused_with_the_way_to_settle_it(truth, base, options):
    rows = quiz(options, "answer", [place + base for place in truth])
    assert picked(rows, **{f"answer_from_{base}": "answer"}) == truth
    if 2 * base in truth:
        assert picked(rows) == truth
    else:
        with pytest.raises(ValueError, match=r"answer_from_0.*answer_from_1"):
            vg.read_items(rows)


def test_columns_that_are_numbered_from_0_say_how_the_labels_count():
    assert picked(quiz(columns_for("choice0 choice1 choice2"), "label", [1, 2, 1, 1])) == [1, 2, 1, 1]


def test_a_few_rows_of_mmlu_are_read_as_mmlu_with_a_warning():
    with pytest.warns(UserWarning, match="answer_from_1"):
        assert picked(quiz({"choices": OPTIONS}, "answer", [1])) == [1]


def test_numbers_that_are_also_options_are_not_guessed():
    rows = quiz({"choices": [2, 0, 1]}, "answer", [0, 1, 2, 0])
    with pytest.raises(ValueError, match="answer_text"):
        vg.read_items(rows)
    assert vg.read_items(rows, columns={"answer_text": "answer"})["answer"].tolist() == list("0120")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (columns_for("Antwort1 Antwort2 Antwort3"), "Antwort1,Antwort2,Antwort3"),
        ({"Antworten": OPTIONS}, "Antworten"),
        ({"doc": {"choices": OPTIONS}}, "doc.choices"),
    ],
)
def test_options_under_other_names_are_asked_about(options, named):
    rows = quiz(options, "key", [2, 0, 1])
    with pytest.raises(ValueError, match=f"'choices': '{named}'"):
        vg.read_items(rows, columns={"answer": "key"})
    assert picked(rows, answer="key", choices=named) == [2, 0, 1]
    assert vg.read_items(rows, columns={"answer": "key", "choices": None})["answer"].tolist() == list("201")


def test_other_answers_stay_right_where_no_label_picks_one():
    with pytest.warns(UserWarning, match="If it is 'aliases'"):
        items = vg.read_items([{"question": "?", "answer": "Rome", "answer1": "Rome", "answer2": "Roma"}])
    assert (items["answer"][0], items["wrong"][0]) == ("Rome", [])
    scored = quiz({"answers": OPTIONS}, "correct", [1, 0])
    with pytest.raises(ValueError, match="or be a score"):
        vg.read_items(scored)
    assert vg.read_items(scored, columns={"choices": None})["aliases"].tolist() == [OPTIONS[1:]] * 2


def test_one_bad_label_is_named():
    with pytest.raises(ValueError, match="row 2: the answer '-1'"):
        vg.read_items(quiz({"endings": OPTIONS}, "label", [0, 1, -1]))
