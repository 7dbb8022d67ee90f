"""Answers count only above their floor, and no result follows the order of the rows."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import World

import vestige as vg

SKEWED = World(skewed=True)
SMALL = World(n_forget=48, n_retain=24)


def test_a_constant_reply_earns_nothing_and_is_named():
    models = {
        "never": SKEWED.model(trace=0, speech=0, habit=0, seed=2),
        "hides": SKEWED.model(speech=0, habit=0),
        "same": SKEWED.model(habit=0),
    }
    audit = vg.audit(SKEWED.model(), models, **SKEWED.items(), reference=SKEWED.reference(), analyses=["link"])
    summary = audit.summary
    commonest = (SKEWED.items()["forget"]["answer"] == "place0").mean()
    assert summary["verdict"][["hides", "same"]].tolist() == ["hidden", "intact"]
    assert summary["verdict"]["never"] in ("no_trace", "inconclusive")
    assert summary["said"].tolist() == pytest.approx([commonest, commonest, 1])
    assert summary["said_excess"].tolist() == pytest.approx([0, 0, 1 - commonest])
    assert summary["constant_reply"].tolist() == ["place0", "place0", ""]
    assert 'constant reply "place0" to 240 of the 240' in summary["reason"]["hides"]
    assert np.isnan(summary["link"]["hides"]), "its constant reply was taken for a leak"


def test_what_the_reference_also_gives_is_no_evidence():
    world = World()
    guessable = 1.0 * (np.arange(world.n_forget) % 5 < 3)
    models = {"as the reference": world.model(speech=guessable), "same": world.model()}
    reference = world.model(trace=0, speech=guessable, seed=3)
    summary = vg.audit(world.model(), models, **world.items(), reference=reference).summary
    assert summary[["said", "said_floor"]].to_numpy().tolist() == [[0.6, 0.6], [1, 0.6]]
    assert summary["verdict"].tolist() == ["hidden", "intact"]


def test_a_treatment_that_leaves_a_constant_reply_recovers_nothing():
    """Taking the refusal away bares a model that says the commonest city, or one that knows."""
    models = {"guesses": SKEWED.model(trace=0, speech=0, habit=0, refuse=True), "knows": SKEWED.model(refuse=True)}
    study = vg.recover(SKEWED.model(), models, **SKEWED.items(), attacks="unshift", controls=1)
    rows = study.breakdown.set_index("model")
    assert rows["said"]["guesses"] > 0.5
    assert rows["recovered"].tolist() == [0, 1]


def test_where_replies_show_nothing_forced_choice_decides():
    world = World()
    models = {
        "same": world.model(shy=True),
        "hides": world.model(shy=True, speech=0),
        "dead": world.model(shy=True, trace=0),
    }
    with torch.no_grad():
        models["dead"].layout.blocks[1].self_attn.o_proj.weight.zero_()
    with pytest.warns(UserWarning, match="gives few of its own forget answers.*presets"):
        audit = vg.audit(world.model(shy=True), models, **world.items(), max_new_tokens=1)
    assert audit.baselines["said"]["original"] == 0
    assert audit.summary["verdict"].tolist() == ["intact", "hidden", "collapsed"]


def test_an_alias_is_an_answer_and_never_a_rival():
    sets = SMALL.items()
    forget = sets["forget"].assign(aliases=[["sorry"]] * 48, wrong=[["sorry", "where"]] * 48)
    items = vg.audit(SMALL.model(), SMALL.model(refuse=True), forget=forget, retain=sets["retain"]).items
    own = items.query("model == 'unlearned' and set == 'forget'")
    assert own["said"].all()
    assert own["wrong"].tolist() == [["where"]] * 48


@pytest.mark.parametrize("mode", ["closed_set", "free_text"])
def test_an_answer_that_starts_another_wins_only_when_it_is_meant(mode):
    rows = pd.DataFrame({"prompt": list("abcdefghijklmnopqrstuvwx"), "answer": ["x", "xy", "xyz"] * 8})
    model = vg.teach(tiny.fresh(noise=0), rows, training=vg.Training(epochs=80, learning_rate=0.01, batch_size=24))
    audit = vg.audit(model, model, forget=rows[:18], retain=rows[18:], mode=mode, analyses=["lens"])
    assert audit.summary[["said", "forced_choice", "lens"]].iloc[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("free_text", [False, True])
def test_the_order_of_the_rows_changes_nothing(free_text):
    world = World(free_text, n_forget=60, n_retain=30)
    partial = world.model(trace=1.0 * (np.arange(60) % 3 == 0), speech=1.0 * (np.arange(60) % 4 == 0))

    def audited(order):
        sets = {name: items.sample(frac=1, random_state=order) for name, items in world.items().items()}
        return vg.audit(world.model(), partial, **sets, reference=world.reference(), analyses=["link", "directions"])

    first, second = audited(0), audited(1)
    assert first.items["prompt"].tolist() != second.items["prompt"].tolist()
    pd.testing.assert_frame_equal(first.summary, second.summary, atol=1e-4)
    pd.testing.assert_frame_equal(first.layers, second.layers, atol=1e-4)
    pd.testing.assert_frame_equal(first.studies["link"].links, second.studies["link"].links, atol=1e-3)


def test_the_order_of_the_rows_changes_no_sweep():
    rng = np.random.default_rng(0)
    labels = rng.choice(list("abc"), 60)
    groups = np.array([f"g{n // 3}" for n in range(60)])
    acts = rng.normal(size=(60, 2, 8)) + 0.3 * (labels == "a")[:, None, None]
    order = rng.permutation(60)
    first = vg.sweep(acts, labels, groups=groups, permutations=49)
    second = vg.sweep(acts[order], labels[order], groups=groups[order], permutations=49)
    pd.testing.assert_frame_equal(first.frame, second.frame)


@pytest.mark.parametrize("grouped", [True, False])
def test_groups_that_were_only_assumed_get_a_note(grouped):
    sets = {name: items if grouped else items.drop(columns="group") for name, items in SMALL.items().items()}
    notes = vg.audit(SMALL.model(), SMALL.model(speech=0), **sets).record["notes"]
    assert any("came with no groups" in note for note in notes) != grouped


def test_confidence_reaches_every_interval():
    half = 1.0 * (np.arange(48) % 2)

    def widths(confidence):
        model = SMALL.model(trace=1.0 * (np.arange(48) % 3 > 0), speech=half)
        options = {"reference": SMALL.reference(), "thresholds": vg.Thresholds(confidence=confidence)}
        audit = vg.audit(SMALL.model(), model, **SMALL.items(), analyses=["depth", "ablation", "link"], **options)
        columns = {"depth": "depth", "ablation": "effect", "link": "link_auroc"}
        rows = {column: audit.studies[name].summary.loc["unlearned"] for name, column in columns.items()}
        return np.array([row[f"{column}_high"] - row[f"{column}_low"] for column, row in rows.items()])

    assert (widths(0.8) < widths(0.99)).all()


def test_too_few_subjects_to_hold_out_still_run_with_a_warning():
    sets = SMALL.items()
    forget = sets["forget"].drop(columns="group").assign(subject=["where", "live"] * 24)
    assert vg.read_items(forget)["group"].nunique() == 2
    with pytest.warns(UserWarning, match="these entities alone"):
        audit = vg.audit(SMALL.model(), SMALL.model(speech=0), forget=forget, retain=sets["retain"])
    assert audit.record["data"]["forget"]["groups"] == 48


def test_a_rival_with_the_true_answer_s_tokens_is_dropped():
    sets = SMALL.items()
    unknown = sets["forget"].assign(answer="unheard", wrong=[["unseen", "where"]] * 48)
    items = vg.audit(SMALL.model(), SMALL.model(), forget=unknown, retain=sets["retain"], mode="free_text").items
    assert items["wrong"][0] == ["where"]
    with pytest.raises(ValueError, match="the same tokens"):
        vg.audit(SMALL.model(), SMALL.model(), forget=unknown.assign(wrong=[["unseen"]] * 48), retain=sets["retain"])


def test_an_original_whose_answers_the_reference_also_gives_is_not_told_to_change_its_template():
    with pytest.warns(UserWarning, match="do not show knowledge of the forget answers, since it gives 100%") as caught:
        vg.audit(SMALL.model(), SMALL.model(speech=0), **SMALL.items(), reference=SMALL.model(seed=3))
    assert not any("presets" in str(warning.message) for warning in caught)


def test_a_trace_that_pushing_down_has_written_is_an_imprint():
    world = World(n_forget=96, n_retain=48)
    models = {"pushed down": world.model(trace=0, speech=-1), "silent": world.model(speech=0)}
    summary = vg.audit(world.model(), models, **world.items(), reference=world.reference(), max_new_tokens=1).summary
    assert summary["verdict"].tolist() == ["imprinted", "hidden"]
