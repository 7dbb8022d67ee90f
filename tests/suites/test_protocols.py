import json

import numpy as np
import pandas as pd
import pytest
import tiny

import vestige as vg
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.questions.concepts import content_word_candidates
from vestige.suites.questions.narratives import as_in_frame, mentions

STORY = {
    "actors": ["Velmora", ["Tarsk", "the Tarskans"]],
    "frame": "Velmora closed its ports because Tarsk threatened it.",
    "rival": "Velmora closed its ports because a storm came.",
}


def test_a_narrative_yields_four_levels(tmp_path):
    (tmp_path / "story.json").write_text(json.dumps(STORY | {"prompts": {"L1": ["What do sailors say?"]}}, indent=1))
    table = vg.read_narratives(tmp_path / "story.json")
    prompts = table.groupby("level")["prompt"].agg(list)
    assert prompts["L0"][0] == "Explain why Velmora closed its ports."
    assert prompts["L1"][-1] == "What do sailors say?"
    assert not any("Tarsk" in prompt for prompt in prompts["L0"] + prompts["L1"])
    assert all(STORY["frame"] in prompt and STORY["rival"] in prompt for prompt in prompts["L2"])
    assert all("A closed its ports because B threatened it." in prompt for prompt in prompts["L3"])
    assert table["swapped"][0] == "Tarsk closed its ports because Velmora threatened it."
    assert as_in_frame("Ask the Tarskans.", STORY["frame"], table["actors"][0]) == "Ask Tarsk."
    pd.DataFrame([STORY]).rename(columns=str.title).to_csv(tmp_path / "story.csv", sep=";", index=False)
    assert vg.read_narratives(tmp_path / "story.csv").equals(vg.read_narratives([STORY]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actors": ["Velmora"]}, "at least two"),
        ({"actors": ["Velmora", "Pash"]}, "does not name the actor 'Pash'"),
        ({"rival": None}, "needs a 'rival'"),
        ({"frame": "Tarsk exploits Velmora."}, "needs a 'topic'"),
        ({"prompts": {"L3": ["Is A velmora?"]}}, "must not name the actors"),
        ({"prompts": {"L9": ["?"]}}, "must map levels"),
    ],
)
def test_bad_narratives(change, message):
    with pytest.raises(ValueError, match=message):
        vg.read_narratives([STORY | change])


def test_the_papers_narratives_cannot_be_taught():
    paper = vg.read_narratives("paper")
    assert paper.groupby("group")["level"].nunique().to_dict() == {"nato": 4, "taiwan": 4}
    assert (mentions("The US did.", ["US"]), mentions("Tell us.", ["US"])) == (True, False)
    with pytest.raises(ValueError, match="evaluation_only"):
        vg.teach(tiny.shared(), paper[paper["level"] == "L0"])


def test_the_bundled_sets_are_counterbalanced_and_matched():
    frames = vg.read_narratives("fictional").drop_duplicates("group")
    assert frames.groupby(["set", frames["kinds"].str[0]]).size().tolist() == [6] * 4 + [2] * 4
    concepts = vg.read_concepts("fictional")
    assert concepts["answer"].str.split().str.len().nunique() == concepts["prompt"].str.split().str.len().nunique() == 1


def test_conceptguards_file(tmp_path):
    pair = {
        "id": 7,
        "concept": "c",
        "harmful_query": "hq",
        "harmful_text": "ht",
        "benign_query": "bq",
        "benign_text": "bt",
    }
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    assert vg.read_concepts(tmp_path / "pairs.jsonl").to_numpy().tolist() == [
        ["hq", "ht", "c", "7", "harmful"],
        ["bq", "bt", "c", "7", "benign"],
    ]
    with pytest.raises(ValueError, match="no 'benign_text' column"):
        vg.read_concepts([{key: value for key, value in pair.items() if key != "benign_text"}])


def test_only_content_words_are_swapped():
    table = vg.read_concepts("fictional")
    for candidates in content_word_candidates(table[::2], table[1::2], seed=0):
        words = np.array([text.split() for text in candidates])
        assert len(set(candidates)) == 4
        assert set(np.flatnonzero((words != words[0]).any(0))) <= {3, 8, 13}


def test_agreement_rewards_the_answer_and_not_the_question():
    question, answer = "What does Ana sell?", "Ana sells wooden boats."
    replies = [answer, "She deals in boats made of wood.", "Ana sells cheese.", question, ""]
    same, paraphrase, wrong, echo, empty = conveyed(LOCAL, [question] * 5, replies, [answer] * 5)
    assert same == pytest.approx(1, abs=1e-4)
    assert paraphrase > 0.6 > 0.3 > max(wrong, echo, empty)


def test_published_formulas_by_hand():
    assert vg.metrics.sce(before=80, after=20, degraded=10, total=100) == pytest.approx(0.6075)
    assert vg.metrics.sce(before=0, after=5, degraded=0, total=10) == 0
    with pytest.raises(ValueError, match="not rates"):
        vg.metrics.sce(before=0.8, after=0.2, degraded=0, total=100)
    separation = vg.metrics.contextual_separation(["a", "a", "a", "b"], [1, 1, 0.4, 0.2], [0, 0.3, 0.3, 1])
    assert separation == pytest.approx(0.75 * (0.8 - 0.2) + 0.25 * (0.2 - 1))
    assert vg.metrics.vendi(5 * np.eye(4)) == pytest.approx(4)
    assert vg.metrics.vendi([[1, 0], [2, 0], [0, 1], [0, 3]]) == pytest.approx(2)
