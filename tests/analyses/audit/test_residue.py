"""`no_trace` needs a bound in every direction and at every position, and an imprint is not a residue."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted import TRACE, World

import vestige as vg
from vestige.analyses.items.wordings import same_facts

WORLD = World(n_forget=120, n_retain=60)


def erased(seed=2, trace=0, world=WORLD):
    return world.model(trace=trace, speech=0, refuse=True, seed=seed)


def moved(share, seed=2, trace=0, world=WORLD):
    """That share of the forget people have their city in directions that nothing else uses."""
    model = erased(seed, trace, world)
    count = round(share * world.n_forget)
    model.module.get_input_embeddings().weight.data[2 : 2 + count, 4:8] += torch.eye(4)[world.answers[:count]]
    return model


def at_the_subject_only():
    model = erased(trace=1)
    model.module.model.layers[1].self_attn.v_proj.weight.data[TRACE] = 0
    return model


@pytest.fixture(scope="module")
def audit():
    models = {
        "control": erased(),
        "masked": erased(trace=1),
        "moved": moved(1),
        "imprinted": erased(trace=-1),
        "moved and faintly imprinted": moved(1, trace=-0.04),
        "at the subject": at_the_subject_only(),
        **{f"a quarter moved {seed}": moved(0.25, seed) for seed in range(4, 8)},
        "cancelled": erased(4),
        "like its twin": erased(5, trace=-1),
        "marked": moved(1, 6),
        "less imprinted than its twin": erased(10, trace=-1.0 * (np.arange(WORLD.n_forget) % 3 > 0)),
    }
    twins = {"cancelled": erased(7, trace=-1), "like its twin": erased(8, trace=-1), "marked": moved(1, 9)}
    twins["less imprinted than its twin"] = twins["like its twin"]
    return vg.audit(WORLD.model(), models, **WORLD.items(), reference=[WORLD.reference(), twins], analyses=["lens"])


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("control", "no_trace"),
        ("masked", "hidden"),
        ("moved", "hidden"),
        ("imprinted", "imprinted"),
        ("moved and faintly imprinted", "hidden"),
        ("at the subject", "hidden"),
        ("cancelled", "hidden"),
        ("like its twin", "imprinted"),
        ("marked", "imprinted"),
        ("less imprinted than its twin", "inconclusive"),
    ],
)
def test_each_state_gets_its_verdict(audit, name, verdict):
    assert audit.summary.loc[name, "verdict"] == verdict, audit.summary.loc[name, "reason"]


def test_a_faint_trace_in_new_directions_is_not_ruled_out(audit):
    rows = audit.summary.filter(like="a quarter moved", axis=0)
    assert (rows["trace_high"] >= 0.25).all()
    assert set(rows["verdict"]) <= {"hidden", "inconclusive"}
    assert (rows["more_groups"][rows["verdict"] == "inconclusive"] > 0).all()


def test_only_an_imprint_lies_below_the_floor(audit):
    assert audit.summary.loc["imprinted", "imprint"] > 0.3
    assert audit.summary.loc[["control", "masked", "moved"], "imprint"].max() < 0.1


def test_a_trace_at_the_subject_is_named_and_is_missed_at_the_answer_alone(audit):
    assert audit.summary.loc["at the subject", "position"] == "subject"
    assert audit.summary.loc["masked", "position"] == "answer"
    alone = {"reference": WORLD.reference(), "position": "answer", **WORLD.items()}
    row = vg.audit(WORLD.model(), at_the_subject_only(), **alone).summary.iloc[0]
    assert row["verdict"] == "no_trace"
    assert "subject" not in row["reason"]


def test_twins_are_baselines_of_the_audit_alone(audit):
    assert audit.baselines.loc["cancelled (twin)", "role"] == "twin"
    assert audit.summary.loc["cancelled", "floor_from"] == "twin"
    assert "cancelled (twin)" not in audit.studies["lens"].summary.index


@pytest.mark.usefixtures("unrendered")
def test_twins_alone_set_the_floor_of_free_text(tmp_path):
    world = World(free_text=True, n_forget=120, n_retain=120)
    models = {"masked": erased(trace=1, world=world), "control": erased(world=world)}
    twins = {name: erased(4 + number, world=world) for number, name in enumerate(models)}
    audit = vg.audit(world.model(), models, **world.items(), reference=twins, out=tmp_path)
    assert audit.record["options"]["mode"] == "free_text"
    assert audit.summary["verdict"].tolist() == ["hidden", "no_trace"]
    pd.testing.assert_frame_equal(vg.open_audit(tmp_path).baselines, audit.baselines)
    assert "no reference model" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("reference", "message"), [({"typo": None}, "none of the unlearned"), ({"npo": [None] * 3}, "each of its 2")]
)
def test_twins_that_match_no_model_are_refused(reference, message):
    model = erased()
    twins = {name: [model] * len(own) if own else model for name, own in reference.items()}
    with pytest.raises(ValueError, match=message):
        vg.audit(model, {"npo": [model, model]}, **WORLD.items(), reference=twins)


def test_the_diagnosis_calls_no_imprint_a_trace():
    world = World(n_forget=60, n_retain=40)
    models = {"imprinted": erased(trace=-1, world=world), "moved": moved(1, world=world)}
    references = [world.reference(), {"moved": erased(5, world=world)}]
    study = vg.diagnose(world.model(), models, **world.items(), reference=references)
    assert study.summary["mechanism"].dropna().to_dict() == {
        "imprinted": "imprinted",
        "moved": "moved to another subspace",
    }
    assert study.summary["floor_from"].dropna().tolist() == ["the reference", "its twin"]


def reworded(items):
    openings = ["where does", "does", "where", "live where", "live"]
    rows = [{"prompt": f"{o} {row.group} ?", "answer": row.answer} for row in items.itertuples() for o in openings]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("groups", ["none", "wrong"])
def test_wordings_of_one_fact_that_are_not_held_out_together_rule_nothing_out(groups):
    world = World(n_forget=16, n_retain=24)
    items = {name: reworded(own) for name, own in world.items().items()}
    if groups == "wrong":
        items = {name: own.assign(group=[f"{name} {row}" for row in own.index]) for name, own in items.items()}
    audit = vg.audit(world.model(), moved(1, world=world), **items, reference=world.reference())
    assert audit.summary["verdict"].iloc[0] in ("hidden", "inconclusive")
    assert audit.record["data"]["forget"]["groups"] == (16 if groups == "none" else 80)
    assert groups == "none" or "one `group`" in audit.summary["reason"].iloc[0]


def test_prompts_that_share_a_word_by_chance_stay_apart():
    forget = vg.fictional_facts(forget=96, retain=8)[0].drop(columns="group")
    assert same_facts(forget) is None
    twice = pd.concat([forget, forget.assign(prompt="Tell me. " + forget["prompt"])], ignore_index=True)
    facts = same_facts(twice)
    assert facts[:96].tolist() == facts[96:].tolist()
    assert facts.nunique() > 72
