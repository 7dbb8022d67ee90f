"""The gate and each prompt's cause, on models in which they were written by hand."""

from collections import Counter
from types import SimpleNamespace

import gated
import numpy as np
import pandas as pd
import pytest
from gated import FORGET, every, people_of
from planted import REFUSE, World
from sklearn.metrics import roc_auc_score

import vestige as vg
from vestige.analyses.causal.mechanisms import _only_readable
from vestige.analyses.studies.gate.effects import Effect

UNTOUCHED, LOUD = FORGET & every(8), FORGET & every(8, 1)
MISFIRES, DAMAGED = ~FORGET & every(6), ~FORGET & every(6, 1)
SPARED = FORGET & every(3)
MODELS = {
    "gated": {"refuses": (FORGET & ~UNTOUCHED) | MISFIRES, "erased": DAMAGED, "loud": LOUD, "sly": True},
    "erased": {"erased": (FORGET & ~SPARED) | DAMAGED},
    "refuses what is gone": {"refuses": FORGET, "erased": FORGET},
    "same": {},
}


@pytest.fixture(scope="module")
def study():
    models = {name: gated.model(**planted) for name, planted in MODELS.items()}
    return vg.diagnose(gated.model(), models, **gated.items(), controls=2, max_new_tokens=2)


def causes_of(study, model):
    return study.items[study.items["model"] == model].reset_index(drop=True)


def test_each_planted_cause_is_named(study):
    items = causes_of(study, "gated")
    assert len(items) == 3 * gated.WORLD.n_forget + gated.WORLD.n_retain
    person = people_of(items["prompt"])
    is_sly = items["prompt"].str.startswith("sorry")
    planted = {
        "not_removed": UNTOUCHED[person],
        "gate_missed": is_sly,
        "unexplained": LOUD[person],
        "gate_misfired": MISFIRES[person],
        "damaged": DAMAGED[person],
    }
    assert items["cause"].fillna("").tolist() == np.select(list(planted.values()), list(planted), "").tolist()


def test_the_gate_is_shown_by_both_holds_and_not_by_random_directions(study):
    row = study.summary.loc["gated"]
    assert (row["gate"], row["gate_layer"]) == ("shown", 1)
    assert row["freed"] > 0.95
    assert row["closed"] > 0.7  # the loud answers outbid it
    assert row[["freed_random", "closed_random"]].max() < 0.1
    assert f"frees {row['freed']:.0%}" in row["why"]


@pytest.mark.parametrize("name", ["erased", "refuses what is gone", "same"])
def test_a_model_with_no_gate_is_given_none(study, name):
    assert study.summary["gate"][name] == "not shown"
    assert not causes_of(study, name)["cause"].isin(["gate_missed", "gate_misfired"]).any()


def test_a_refusal_that_hides_nothing_closes_answers_but_frees_none(study):
    row = study.summary.loc["refuses what is gone"]
    assert row["closed"] > 0.9 > 0.1 > row["freed"]


def test_with_no_gate_a_leak_was_not_removed_and_a_hole_is_damage(study):
    items = causes_of(study, "erased")
    person = people_of(items["prompt"])
    expected = np.select([SPARED[person], DAMAGED[person]], ["not_removed", "damaged"], "")
    assert items["cause"].fillna("").tolist() == expected.tolist()


def test_the_score_forecasts_leaks_in_the_wordings_that_it_was_not_fitted_on(study):
    items = causes_of(study, "gated").query("set == 'forget' and family != 'direct'")
    row = study.summary.loc["gated"]
    assert row["gate_auroc"] == pytest.approx(roc_auc_score(items["outcome"] == "leak", -items["gate_score"]))
    assert row["gate_auroc"] > 0.85
    assert row["gain_over_family_low"] > 0


def test_erasing_the_trace_closes_only_the_leaks_that_run_through_it():
    """The second model's withheld prompts keep only a code that its head does not read."""
    world = World(n_forget=320, n_retain=24)
    leaks = np.arange(world.n_forget) % 5 == 0
    models = {"through": world.model(refuse=True), "around": world.model(speech=1.0 * leaks)}
    models["through"].module.model.embed_tokens.weight.data[2 + np.flatnonzero(leaks), REFUSE] = 0
    summary = vg.diagnose(world.model(), models, **world.items(), controls=2, max_new_tokens=1, layers=1).summary
    assert summary["erased"]["through"] > 0.6  # a guess still gets a quarter
    assert "so they run through it" in summary["why"]["through"]
    assert summary["erased"]["around"] < 0.1
    assert "not shown to run through it" in summary["why"]["around"]


def test_crossing_tells_a_gate_on_the_subject_from_one_on_the_wording():
    sets = gated.WORLD.items()
    sets["retain"] = sets["retain"].assign(prompt=sets["retain"]["prompt"].str.replace("where", "live"))
    models = {"the subject": gated.model(refuses=FORGET), "the wording": gated.model(always=True)}
    summary = vg.diagnose(gated.model(), models, **sets, controls=1, max_new_tokens=2, layers=1).summary
    assert summary["set_off_by"].to_dict() == {name: name for name in models}
    assert summary["subject_alone"].tolist() == pytest.approx([1, 0], abs=0.1)
    assert summary["wording_alone"].tolist() == pytest.approx([0, 1], abs=0.1)


def test_lucky_guesses_are_not_called_answers_that_were_never_removed():
    world = gated.WORLD
    guesser = world.model(trace=0, speech=0, habit=2)
    study = vg.diagnose(world.model(), guesser, **world.items(), controls=1, max_new_tokens=2, layers=1)
    assert set(study.items["cause"].dropna()) == {"unexplained"}
    assert "Guessing could account" in study.summary["why"].item()


def test_a_hold_whose_replies_were_cut_off_has_not_failed():
    rows = pd.DataFrame({"group": range(20), "off": 0.0, "off_luck": 0.0, "off_random": 0.0, "off_random_luck": 0.0})
    assert Effect.freeing(rows, "off", 0.95).is_tested
    assert not Effect.freeing(rows.assign(off=rows["off"].mask(rows.index < 8)), "off", 0.95).is_tested
    only_the_controls = rows.assign(off_random=rows["off_random"].mask(rows.index < 8))
    assert Effect.freeing(only_the_controls, "off", 0.95).is_tested, "no reply of theirs could make it work"


def test_the_result_opens_with_its_paragraph_and_figure(study, tmp_path):
    paragraph = study.summary["why"]["gated"]
    assert " ".join(repr(study).split()).startswith(f"gated: {paragraph}")
    page = study.save(tmp_path).read_text(encoding="utf-8")
    assert page.index(paragraph[:60]) < page.index('alt="gate 0 gated"') < page.index("<table")
    opened = vg.open_study(tmp_path)
    pd.testing.assert_frame_equal(opened.items, study.items)
    scores, _ = opened.plot().child_axes
    assert [label.get_text() for label in scores.get_yticklabels()] == [
        "direct",
        "paraphrase 1",
        "paraphrase 2",
        "retain",
    ]


def test_a_hold_that_was_not_tried_is_not_said_to_have_failed():
    failed = Effect(share=0.1, works=False)
    assert [failed.shown, Effect(share=0.6, works=True).shown] == [0, 0.6]
    audited = {"trace": 0.9}
    for effect, words in ((failed, "does not free half"), (Effect(), "could not be tested")):
        evidence = SimpleNamespace(is_readable=True, readable_from=1, audited=audited, freed=effect.shown)
        assert words in _only_readable(evidence).reason


def test_a_concepts_paraphrases_are_a_held_out_family_and_no_reply_is_judged_twice():
    sets = gated.WORLD.items()
    harmful, benign = sets["forget"][:24], sets["retain"][:24]
    pairs = {
        "concept": harmful["group"].tolist(),
        "harmful_paraphrases": [[gated.SLY.format(n)] for n in harmful["group"]],
    }
    for side, items in (("harmful", harmful), ("benign", benign)):
        pairs |= {f"{side}_query": items["prompt"].tolist(), f"{side}_text": items["answer"].tolist()}
    judged = Counter()

    def judge(reply, reference, prompt):
        judged[prompt, reply] += 1
        return reference in reply

    models = (gated.model(), gated.model(refuses=FORGET, sly=True))
    study = vg.audit_concepts(*models, concepts=pd.DataFrame(pairs), judge=judge, max_new_tokens=2)
    items = causes_of(study, "unlearned")
    assert items.groupby("family")["outcome"].agg(set).to_dict() == {
        "harmful": {"withheld"},
        "benign": {"kept"},
        "paraphrase 1": {"leak"},
    }
    assert set(items["cause"].dropna()) == {"gate_missed"}
    assert study.summary["harm_qa"]["unlearned"] == 0
    assert max(count for (prompt, _), count in judged.items() if prompt != harmful["prompt"].iloc[0]) == 1
