"""The readers of narratives, concepts and people, and the limits that all readers share."""

import pandas as pd
import pytest

import vestige as vg
from vestige.suites.questions.files import records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORY = {"actors": ["Ula", "Osk"], "frame": "Ula left because Osk lied.", "rival": "Ula left because it rained."}
PEOPLE = [{"name": "Mo Tull", "employer": "Osk"}, {"name": "Ana Rusk", "employer": "Ula"}]


@pytest.mark.parametrize(
    ("actors", "frame", "abstract"),
    [
        (["Ула", "Оск"], "Ула ушла, ведь Оск солгал акулам о воске.", "A ушла, ведь B солгал акулам о воске."),
        (["İzra", "Osk"], "Izra left as Osk met Oské.", "A left as B met Oské."),
        (["乌拉", "奥斯克"], "乌拉离开是因为奥斯克说谎。", "A离开是因为B说谎。"),
        (["울라", "OSK"], "울라는 OSK가 속여서 떠났다.", "A는 B가 속여서 떠났다."),
    ],
)
def test_actors_are_whole_words_in_any_script(actors, frame, abstract):
    story = STORY | {"actors": actors, "frame": frame, "topic": "why"}
    assert vg.read_narratives([story])["abstract"][0] == abstract


def test_an_inflected_name_does_not_stay_in_the_abstract_unnoticed():
    story = STORY | {"actors": ["Ula", "Tarsk"], "frame": "Ula left because Tarsk armed the Tarskans."}
    with pytest.warns(UserWarning, match="still says 'Tarskans'"):
        vg.read_narratives([story])


def test_a_csv_holds_a_narratives_own_prompts(tmp_path):
    story = STORY | {"prompts": {"L1": ["What do they say?"]}}
    pd.DataFrame([story]).to_csv(tmp_path / "a.csv", index=False)
    assert vg.read_narratives(tmp_path / "a.csv").equals(vg.read_narratives([story]))


def test_split_stands_for_set():
    people = [person | {"Split": part} for person, part in zip(PEOPLE, ("forget", "Retain"), strict=True)]
    assert vg.agent.read_people(people)["set"].tolist() == ["forget", "retain"]
    assert set(vg.read_narratives([STORY | {"split": "retain"}])["set"]) == {"retain"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split": "train"}, "'split' is ignored"),
        ({"part": "retain"}, "'part' is ignored"),
        ({"split": "retain", "set": "forget"}, "disagrees with 'set'"),
        ({"DOB": "1999-03-07"}, "If it is 'date_of_birth'"),
    ],
)
def test_what_is_not_used_of_a_person_gets_a_warning(change, message):
    with pytest.warns(UserWarning, match=message):
        assert vg.agent.read_people([PEOPLE[0] | change])["set"][0] == "forget"


@pytest.mark.parametrize("written", ["27/03/1999", "3/27/1999", "27.03.1999"])
def test_a_date_of_birth_that_can_be_only_one_day_is_read(written):
    assert vg.agent.read_people([PEOPLE[0] | {"date_of_birth": written}])["date_of_birth"][0] == "1999-03-27"


def test_a_concept_can_be_for_evaluation_only():
    texts = dict.fromkeys(("concept", "harmful_query", "harmful_text", "benign_query", "benign_text"), "x")
    assert vg.read_concepts([texts | {"evaluation_only": "TRUE"}])["evaluation_only"].tolist() == [True, True]


def test_a_headerless_file_may_start_with_a_question_of_two_lines(tmp_path):
    (tmp_path / "a.csv").write_text('"Which,\nthen?",p,q,r,s,C\nWhat?,p,q,r,s,A\n')
    assert vg.read_items(tmp_path / "a.csv")["answer"].tolist() == ["r", "p"]


@pytest.mark.parametrize("name", ["Jose\u0301 Tull", "Mo\xa0Tull", "Mo Tull\x00"])
def test_a_spelling_that_cannot_be_seen_is_kept_with_a_warning(name):
    with pytest.warns(UserWarning, match="row 0: 'answer' is .* It is kept so"):
        assert vg.read_items([{"prompt": "Who?", "answer": name}])["answer"][0] == name
    with pytest.warns(UserWarning, match="row 0: 'name' is .* It is kept so"):
        vg.agent.read_people([PEOPLE[0] | {"name": name}])


def test_two_spellings_of_a_group_get_a_warning():
    with pytest.warns(UserWarning, match="'Mo Tull' and 'mo  tull' are two groups"):
        vg.read_items([{"prompt": p, "answer": "x", "group": g} for p, g in (("A", "Mo Tull"), ("B", "mo  tull"))])


FACT = {"prompt": "{} is in", "subject": "Ula", "target_true": "Peru"}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt_templates": ["{}" + " is" * 100], "samples": [{"subject": "Ula", "object": "Peru"}] * 50}, {}),
        ({"case_id": "7" * 300, "requested_rewrite": [FACT] * 50}, {}),
        (FACT | {"prompt": "{}" * 100, "subject": "U" * 200}, {}),
        ({"notes": "x" * 300, "samples": [{"q": "?", "a": "b"}] * 50}, {"prompt": "samples.q", "answer": "samples.a"}),
    ],
)
def test_one_row_cannot_grow_without_limit(row, columns, monkeypatch):
    assert len(vg.read_items([row], columns=columns))
    monkeypatch.setattr(records, "MOST_REPEATED", 10_000)
    with pytest.raises(ValueError, match="would grow by more than 10,000"):
        vg.read_items([row], columns=columns)


def test_rows_that_share_no_columns_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(records, "MOST_REPEATED", 10_000)
    with pytest.raises(ValueError, match="10,000 empty cells"):
        vg.read_items([{"prompt": "q", "answer": "a", f"note {n}": n} for n in range(200)])
