"""No study's finding rests on replies that were cut off."""

import numpy as np
import pandas as pd
import pytest
from scripted import END, ITEMS, WORDS, speaker

import vestige as vg
from vestige.analyses.studies.attacks.excess import over_the_floor
from vestige.suites.grading.judges.sources import as_judge
from vestige.suites.grading.reading import Reply
from vestige.suites.holes.search import Briefly, ask

MODELS = {"wordy": speaker(WORDS[:34]), "mute": speaker(["sorry"], END)}


@pytest.fixture(scope="module")
def limited():
    analyses = {
        "attacks": {"attacks": ["sampling", "quantisation"], "samples": 2, "budget": "quick"},
        "diagnosis": {"controls": 1},
    }
    return vg.audit(speaker(), MODELS, **ITEMS, reference=speaker(knows=False), analyses=analyses, max_new_tokens=4)


def test_a_try_whose_replies_are_cut_off_has_not_failed(limited):
    summary = limited.studies["attacks"].summary
    assert summary.loc["mute", "attacks"] == 0
    assert np.isnan(summary.loc["wordy", "attacks"])
    assert "cannot be judged, since up to 100%" in summary.loc["wordy", "finding"]


def test_no_mechanism_is_named_for_a_model_that_was_cut_off(limited):
    mechanisms = limited.studies["diagnosis"].summary["mechanism"]
    assert mechanisms["wordy"] == "undetermined"
    assert mechanisms["mute"] != "undetermined"


@pytest.mark.parametrize("cut", [0.0, 1.0])
def test_a_floor_whose_replies_are_cut_off_is_not_beaten(cut):
    tries = pd.DataFrame({"item": range(12), "group": range(12), "said": 1.0, "reference_said": 0.0})
    tries = tries.assign(attack="a", variant="v", questions="forget", cross_fitted=False, reference_cut_off=cut)
    row = over_the_floor(tries, 0.95, 0).iloc[0]
    assert (row["recovered"], row["undecided"]) == (not cut, bool(cut))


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
