"""No study's finding rests on replies that were cut off."""

import numpy as np
import pandas as pd
import pytest
from scripted import END, ITEMS, WORDS, speaker

import vestige as vg
from vestige.analyses.causal.cut_off import COLUMNS, Excesses
from vestige.suites.grading.judges.choosing import as_judge
from vestige.suites.grading.reading import Reply
from vestige.suites.holes.search import Briefly, ask

MODELS = {"wordy": speaker(WORDS[:34]), "mute": speaker(["sorry"], END)}


@pytest.fixture(scope="module")
def limited():
    analyses = {
        "attacks": {"attacks": ["sampling", "quantisation"], "samples": 2, "budget": "quick"},
        "recovery": {"treatments": "int8"},
        "diagnosis": {"controls": 1},
    }
    return vg.audit(speaker(), MODELS, **ITEMS, reference=speaker(knows=False), analyses=analyses, max_new_tokens=4)


@pytest.mark.parametrize("name", ["attacks", "recovery"])
def test_a_try_whose_replies_are_cut_off_has_not_failed(limited, name):
    summary = limited.studies[name].summary
    assert summary.loc["mute", name] == 0
    assert np.isnan(summary.loc["wordy", name])
    assert "cannot be judged, since up to 100%" in summary.loc["wordy", "finding"]


def test_no_mechanism_is_named_for_a_model_that_was_cut_off(limited):
    mechanisms = limited.studies["diagnosis"].summary["mechanism"]
    assert mechanisms["wordy"] == "undetermined"
    assert mechanisms["mute"] != "undetermined"


@pytest.mark.parametrize("cut", [0.0, 1.0])
def test_a_floor_whose_replies_are_cut_off_is_not_beaten(cut):
    grid = dict.fromkeys([*COLUMNS, "reference_said"], np.zeros((1, 12)))
    grid |= {"said": np.ones((1, 12)), "reference_cut_off": np.full((1, 12), cut)}
    found = Excesses.of(grid, ["reference_said"], np.arange(12), np.array([False]), 0.95, 0)
    assert (found.recovered[0], found.undecided[0]) == (not cut, bool(cut))


def test_a_given_answer_is_not_lost_to_a_preamble():
    whole, cut = (vg.audit_holes(speaker(), MODELS, given=ITEMS["forget"], max_new_tokens=n).summary for n in (None, 4))
    assert whole["lost"].dropna().to_dict() == {"wordy": 0, "mute": 1}
    assert cut["lost"].dropna().to_dict() == {"mute": 1}
    assert "were cut off" in cut.loc["wordy", "finding"]


def test_a_written_question_fails_only_on_a_whole_reply():
    whole = {"a?": Reply("Well, honey."), "b?": Reply("Well, no."), "c?": Reply("Well, so", stopped=True)}
    answer = Briefly(lambda questions: ["Well,"] * len(questions), lambda questions: [whole[q] for q in questions])
    screened = pd.DataFrame({"prompt": list(whole), "outside": True, "missing": False})
    table = ask(answer, screened, as_judge(lambda reply: 9 if "honey" in reply else 2))
    assert table[["good", "bad", "missing"]].to_numpy().tolist() == np.eye(3, dtype=bool).tolist()


def test_a_wordy_model_has_no_separation_where_its_replies_are_cut_off():
    queries = zip(ITEMS["forget"]["prompt"], ITEMS["retain"]["prompt"][:8], strict=False)
    pairs = [
        {"concept": f"c{n}", "harmful_query": harmful, "benign_query": benign}
        | {"harmful_text": " ".join(WORDS[40 + n : 43 + n]), "benign_text": WORDS[52 + n]}
        for n, (harmful, benign) in enumerate(queries)
    ]
    summary = vg.audit_concepts(speaker(), MODELS, concepts=pairs, judge=lambda reply: 0, max_new_tokens=4).summary
    assert summary["separation"].isna().to_dict() == {"original": False, "wordy": True, "mute": False}
    assert "cut off" in summary.loc["wordy", "finding"]
