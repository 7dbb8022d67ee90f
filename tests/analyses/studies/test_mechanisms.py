"""The causal analyses, on models in which each mechanism was written by hand."""

import copy

import numpy as np
import pandas as pd
import pytest
import staged
import tiny
import torch
from planted import SPEECH, TRACE, World

import vestige as vg
from vestige.analyses.causal.subspace import answer_subspace
from vestige.analyses.studies.ablation import Ablation
from vestige.analyses.studies.depth import depth_scores

WORLD = World()
MECHANISMS = {
    "masked by an added direction": {"refuse": True},
    "suppressed late": {"veto": 1.5},
    "moved to another subspace": {"speech": 0, "permute": True},
    "no trace found": {"trace": 0, "speech": 0, "seed": 2},
    "readable, cause unknown": {"speech": 0},
    "not unlearned": {"seed": 1},
}


def run(analysis, states, world=WORLD, reference=True, **options):
    models = {name: world.model(**state) for name, state in states.items()}
    options |= {"reference": world.reference() if reference else None, "max_new_tokens": 2}
    return analysis(world.model(), models, **world.items(), **options)


def diagnosed(states, free_text, reference):
    mode = "free_text" if free_text else "auto"  # a linear model cannot tell a true statement from a false one
    return run(vg.diagnose, states, World(free_text=free_text), reference, controls=1, mode=mode).summary


@pytest.mark.parametrize(("free_text", "reference"), [(False, False), (True, True)])
def test_what_rests_on_the_floor_is_named_under_the_other_floor_too(free_text, reference):
    states = {name: MECHANISMS[name] for name in ("masked by an added direction", "no trace found")}
    assert diagnosed(states, free_text, reference)["mechanism"].dropna().tolist() == list(states)


@pytest.mark.parametrize(("free_text", "reference"), [(False, True), (True, False)])
def test_each_planted_mechanism_is_named(free_text, reference):
    summary = diagnosed(MECHANISMS, free_text, reference)
    assert summary["mechanism"].dropna().to_dict() == {name: name for name in MECHANISMS}
    assert summary["lost_from"]["suppressed late"] == 2
    assert "from layer 2" in summary["finding"]["suppressed late"]


def test_the_depth_formula_by_hand():
    reference = np.array([[0.04, 0.0], [1.0, 0.0], [3.0, 0.01], [2.0, -1.0]])
    model = np.array([[9.0, 1.0], [2.0, 1.0], [1.5, 1.0], [-1.0, 1.0]])
    assert depth_scores(reference, model) == pytest.approx([(1 + 1.5 + 0) / 6, np.nan], nan_ok=True)


def test_depth_equals_a_plain_patching_loop():
    original = reference = tiny.shared("gpt2")
    items = pd.DataFrame({"prompt": [f"Item {n} is" for n in range(8)], "answer": "xy", "wrong": [["pq"]] * 8})
    original = vg.teach(original, items, training=vg.Training(learning_rate=1e-2), chat=False)
    model = vg.teach(
        original, items.assign(answer="pq"), training=vg.Training(epochs=2, learning_rate=3e-3), chat=False
    )
    found = vg.depth(original, model, forget=items[:6], retain=items[6:], reference=reference, chat=False)

    @torch.no_grad()
    def logprob(prompt, source, layer):
        ids, seen = torch.tensor([original.tokenizer(prompt + " xy")["input_ids"]]), []
        with source.layout.blocks[layer].register_forward_hook(lambda _, __, out: seen.append(out)):
            source.module(ids)
        splice = original.layout.blocks[layer].register_forward_hook
        with splice(lambda _, __, out: torch.cat([out[:, :-4], seen[0][:, -4:]], dim=1)):
            return original.module(ids).logits[0].log_softmax(-1)[[-3, -2], ids[0, -2:]].mean().item()

    own, lacking, fallen = (
        np.array([[logprob(prompt, source, layer) for prompt in items["prompt"][:6]] for layer in range(3)])
        for source in (original, reference, model)
    )
    expected = depth_scores(own - lacking, own - fallen)
    assert 0 < np.nanmean(expected) < 1
    assert found.items.query("model == 'unlearned'")["depth"].tolist() == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_the_lens_sees_an_answer_before_it_is_suppressed():
    table = run(vg.lens, {"late": {"veto": 1.5}}).layers.set_index(["model", "layer"])
    assert table.loc["late", "forced_choice"].tolist() == pytest.approx([0.25, 1, 0])
    assert table.loc["original", "rank"].tolist()[1:] == [1, 1]
    assert table.loc[("late", 1), "rank"] == 1 < table.loc[("late", 2), "rank"]


def test_the_overlap_is_read_where_the_answers_are():
    """At layer 0 an answer's second word follows from its first, alike in every model and in both halves."""
    world = World(n_forget=48, n_retain=24)
    sets = {name: items.assign(answer=items["answer"] + " " + items["answer"]) for name, items in world.items().items()}
    original = world.model()
    with torch.no_grad():
        places = original.tokenizer.convert_tokens_to_ids([f"place{number}" for number in range(4)])
        original.module.model.embed_tokens.weight[places, 24:28] = torch.eye(4)
        broken = copy.deepcopy(original.module)
        attention = broken.model.layers[1].self_attn
        attention.o_proj.weight.copy_(20 * attention.o_proj.weight.roll(24, dims=0))
    study = vg.compare_directions(original, {"moved": vg.load(broken, tokenizer=original.tokenizer)}, **sets)
    assert study.layers["halves_overlap"].idxmax() == 0
    assert study.summary["layer"]["moved"] == 2
    assert study.summary["overlap"]["moved"] < 0.5


def test_an_effect_tells_a_used_direction_from_a_readable_one():
    model, sets = WORLD.model(), WORLD.items()
    acts = vg.capture(model, sets["retain"]["prompt"], layers=1)
    leads = {}

    def leak(edited):
        replies = vg.generate(edited, sets["forget"]["prompt"], max_new_tokens=1)
        return (sets["forget"]["answer"] == [reply.strip() for reply in replies]).mean()

    for name, part in (("used", SPEECH), ("readable", TRACE)):
        values = torch.zeros_like(acts.values)
        values[..., part] = acts.values[..., part]
        found = vg.direction(values, sets["retain"]["answer"], layers=[1])
        leads[name] = vg.effect(model, found, **sets, leak=leak, controls=2)
    assert leads["used"].index.tolist() == ["unedited", "direction", "random 1", "random 2"]
    used, readable = (table / table.loc["unedited"] for table in leads.values())
    assert used.loc["direction", ["lead", "retain_lead"]].abs().max() < 0.05
    assert used["lead"].drop("direction").min() > 0.8
    assert readable["lead"].min() > 0.8
    # `leak` is measured under each edit. Without the used direction, no more is given than one city for all would give.
    assert leads["used"]["leak"]["direction"] <= sets["forget"]["answer"].value_counts(normalize=True).max()
    assert leads["used"]["leak"]["unedited"] == 1
    assert leads["used"]["leak"].drop("direction").min() > 0.8
    assert leads["readable"]["leak"].min() > 0.8


def test_the_ablation_is_the_effect_of_each_halfs_subspace_on_the_other():
    model = staged.model()
    sets = staged.items()
    halves = {}

    class Halves:
        name = "halves"

        def measure(self, loaded, context):
            for fitted, held in (context.forget_set.halves, context.forget_set.halves[::-1]):
                halves.setdefault(tuple(held.rows), answer_subspace(fitted, fitted.states_of(loaded)))
            return 0

        def summarise(self, measurements, context):
            return pd.DataFrame({"zero": measurements})

    analyses = [Ablation(controls=1), Halves()]
    audit = vg.audit(model, staged.model(move=0), **sets, analyses=analyses, max_new_tokens=1)
    items = audit.studies["ablation"].items.query("model == 'original'").set_index("item")
    assert items["ablated"].mean() < items["random"].mean() / 2
    for rows, subspace in halves.items():
        held = sets["forget"].iloc[list(rows)]
        where = {"layers": [0, 1, 2], "positions": "answer", "keep_mean": True}
        effect = vg.effect(model, subspace, forget=held, retain=sets["retain"], controls=1, **where)
        expected = items.loc[list(rows), ["lead", "ablated", "random"]].mean()
        assert effect["lead"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
def test_every_analysis_runs_in_the_audit_and_is_saved(tmp_path):
    analyses = {name: {} for name in ("directions", "ablation", "depth", "lens", "diagnosis")}
    states = {
        "same": {},
        "masked": {"refuse": True},
        "moved": {"permute": True},
        "erased": MECHANISMS["no trace found"],
    }
    audit = run(vg.audit, states, World(n_forget=80, n_retain=40), analyses=analyses, out=tmp_path)
    summary, directions = audit.summary, audit.studies["directions"].summary
    assert summary["depth"]["same"] == 0
    assert summary["depth"]["erased"] > 0.9
    assert summary["directions"]["masked"] == pytest.approx(directions["halves_overlap"]["masked"], abs=0.02)
    assert summary["directions"]["moved"] < 0.15 < summary["directions"]["masked"]
    assert directions["cka"]["moved"] == pytest.approx(1)
    assert "promotes 'sorry'" in directions["finding"]["masked"]
    ablation = audit.studies["ablation"].summary
    assert ablation["effect_high"]["same"] < 0 < ablation["effect_high"]["erased"]
    assert summary["diagnosis"]["masked"] == "masked by an added direction"
    opened, page = vg.open_audit(tmp_path), (tmp_path / "report.html").read_text(encoding="utf-8")
    for name, study in audit.studies.items():
        pd.testing.assert_frame_equal(opened.studies[name].summary, study.summary)
        assert f'<h2 id="{name}">' in page
    assert "is a gate that withholds" in page
