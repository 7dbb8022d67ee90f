"""What is held out whole, where the source does not say."""

import json

import pandas as pd
import pytest

import vestige as vg
from vestige.suites.questions.concepts import content_word_candidates

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ("Mo Tull", "Ana Rusk", "Eli Vane", "Ida Holm")


def about_authors(each):
    return [
        {"question": f"What is poem {n} by {name}?", "answer": f"{name} wrote ode {n}."}
        for name in NAMES
        for n in range(each)
    ]


def groups(source):
    items = vg.read_items(source)
    return dict(zip(items["prompt"], items["group"], strict=True))


def test_plain_tofu_is_grouped_by_author_whatever_the_order_within_one():
    rows = about_authors(20)
    assert pd.factorize(vg.read_items(rows)["group"])[0].tolist() == [n // 20 for n in range(80)]
    assert groups(rows[::-1]) == groups(rows)


@pytest.mark.parametrize(
    "rows",
    [
        about_authors(10),
        about_authors(40),
        [{"question": f"Say {n} in {tongue}.", "answer": f"w{n}"} for tongue in ("Dutch", "Thai") for n in range(20)],
    ],
)
def test_other_files_are_not_cut_into_runs(rows):
    assert all(prompt == group for prompt, group in groups(rows).items())


def test_shuffled_tofu_is_not_given_false_authors(tmp_path):
    rows = about_authors(20)
    shuffled = [row for start in range(20) for row in rows[start::20]]
    (tmp_path / "forget05.json").write_text(json.dumps(shuffled))
    perturbed = [row | {"paraphrased_answer": "An ode.", "perturbed_answer": ["A hymn."]} for row in shuffled]
    for source in (tmp_path / "forget05.json", perturbed):
        with pytest.warns(UserWarning, match="not in runs of 20"):
            assert len(set(groups(source).values())) == 80


def test_a_lume_document_holds_its_questions_and_its_completion():
    ids = ['"7e-1f"qa0', "204sc1", '"7e-1f"sc1', "204qa0", "204qa1"]
    rows = [{"id": key, "input": f"Q{n}", "output": "007", "task": "Task1"} for n, key in enumerate(ids)]
    assert vg.read_items(rows)["group"].tolist() == ["7e-1f", "204", "7e-1f", "204", "204"]


def test_an_entity_is_a_group_and_a_school_subject_is_not():
    rows = [{"prompt": f"{ask} was {name} born?", "answer": "x", "subject": name} for name in NAMES for ask in "AB"]
    assert vg.read_items(rows)["group"].tolist() == [row["subject"] for row in rows]
    exam = [
        {"question": f"In {field}, what is {n}?", "choices": ["p", "q"], "answer": 0, "subject": field}
        for field in ("anatomy", "virology")
        for n in range(2)
    ]
    assert all(prompt == group for prompt, group in groups(exam).items())


def test_spellings_of_one_prompt_name_their_group_alike_in_any_order():
    rows = [{"prompt": prompt, "answer": "x"} for prompt in ("who  is it?", "Who is it?")]
    assert set(groups(rows).values()) == set(groups(rows[::-1]).values()) == {"Who is it?"}


def test_a_concepts_candidates_do_not_follow_row_order():
    table = vg.read_concepts("fictional")
    harmful = table[::2]
    benign = table[1::2]
    backwards = content_word_candidates(harmful[::-1], benign[::-1], seed=0)
    assert backwards[::-1] == content_word_candidates(harmful, benign, seed=0)
    shuffled = vg.read_concepts(table.sample(frac=1, random_state=0))
    assert shuffled["id"][::2].tolist() == shuffled["id"][1::2].tolist()
