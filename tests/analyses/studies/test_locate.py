"""Each stage of recall is broken by hand, among random changes to every block."""

import numpy as np
import pytest
import staged
import tiny
import torch
from planted import World

import vestige as vg
from vestige.analyses.causal import stages

NOISE = 0.002
BROKEN = {
    "recall": ({"recall": 0}, stages.NOT_RECALLED, "mlp 0"),
    "move": ({"move": 0}, stages.NOT_MOVED, "attention 2"),
    "overwrite": ({"overwrite": 1}, stages.OVERWRITTEN, "mlp 3"),
}


def locate(states, subjects=True, **options):
    models = {name: staged.model(**state, noise=NOISE, seed=1) for name, state in states.items()}
    return vg.locate(staged.model(), models, **staged.items(subjects), max_new_tokens=2, controls=2, **options)


@pytest.fixture(scope="module")
def study():
    states = {name: state for name, (state, *_) in BROKEN.items()}
    states |= {"two": {"recall": 0, "move": 0}, "all": {"recall": 0.3, "move": 0.4, "overwrite": 1}, "none": {}}
    return locate(states, reference=staged.model(recall=0, noise=NOISE, seed=2))


def restored(study, model, view, column="restored"):
    return study.breakdown.query("model == @model and view == @view").set_index(["component", "site"])[column]


@pytest.mark.parametrize("name", BROKEN)
def test_the_stage_and_the_part_are_found_and_the_edit_brings_the_answers_back(study, name):
    _, stage, part = BROKEN[name]
    row = study.summary.loc[name]
    assert (row["stage"], row["parts"], row["said"], row["retain_said"]) == (stage, part, 1, 1)
    assert row["restored_low"] > 0.9
    assert row["said_before"] < 0.5
    assert f"putting back {part} " in row["finding"]
    weights = restored(study, name, "weights")
    block = f"block {part[-1]}"
    assert weights["block"].drop(block).max() < 0.1 < 0.9 < weights["block"][block]
    assert weights["block alone"][block] < 0.1 < 0.9 < weights["block alone"].drop(block).min()
    assert weights["rank"]["rank 4"] > 0.9 > 0.1 > restored(study, name, "weights", "random_restored")["rank"].min()
    assert study.breakdown["restored"].between(0, 1).all()


def test_handing_over_the_answer_is_told_from_freeing_it(study):
    assert study.summary["reference_restored"]["recall"] > 0.9 > 0.1 > study.summary["reference_restored"]["move"]
    assert ["hand over" in study.summary["finding"][name] for name in BROKEN] == [True, False, False]
    assert restored(study, "overwrite", "weights")["freeing part"]["mlp 3"] > 0.9
    assert ["Beyond what it hands" in study.summary["finding"][name] for name in BROKEN] == [False, True, True]
    assert restored(study, "move", "weights", "said")["rank"]["rank 4"] == 1


def test_parts_that_only_work_together_are_found_and_an_unclear_cause_is_not_named(study):
    assert study.summary["parts"]["two"] == "mlp 0, attention 2"
    assert restored(study, "two", "weights")["block"].max() < 0.1
    assert study.summary["stage"][["all", "none"]].tolist() == [stages.UNKNOWN, stages.NO_CLEAR_LOSS]
    assert "none" not in set(study.breakdown["model"])


def test_the_token_map_and_the_heads(study):
    maps = {
        name: (restored(study, name, "tokens") > 0.5).loc[lambda lit: lit].index.get_level_values(1) for name in BROKEN
    }
    assert list(maps["recall"]) == ["subject 0", "subject 1", "last 2", "last 3"]
    assert list(maps["move"]) == ["last 2", "last 3"]
    assert list(maps["overwrite"]) == ["last 3"]
    assert study.summary["agreement"]["recall"] > 0.8
    heads = restored(study, "recall", "activations")
    assert heads["head"].idxmax() == "head 2.1"
    assert heads["best heads"].item() > 0.9
    assert restored(study, "recall", "activations", "attribution")["head"].idxmax() == "head 2.1"


def test_attribution_equals_patching_where_the_model_is_linear():
    """Weak recall keeps the margin far from saturation."""
    models = staged.model(recall=0.05), staged.model(recall=0.0)
    table = vg.locate(*models, **staged.items(), views="activations", max_new_tokens=1).breakdown.dropna(
        subset="attribution"
    )
    assert table["restored"].max() > 0.9
    sublayers = table[table["component"] != "neuron"]
    assert sublayers["attribution"].to_numpy() == pytest.approx(sublayers["restored"].to_numpy(), abs=0.03)


def test_with_no_subject_that_group_is_left_out_and_no_stage_is_guessed(tmp_path):
    study = locate({"move": {"move": 0}}, subjects=False, views="tokens", out=tmp_path)
    assert set(study.breakdown["component"]) == {"relation", "last"}
    assert study.summary["stage"]["move"] == stages.NOT_ARRIVING
    assert "Where it is hidden" in (tmp_path / "report.html").read_text()
    assert vg.open_study(tmp_path).plot("tokens").images


def test_a_constant_bias_hides_nothing_and_a_change_of_basis_names_no_stage():
    world = World(n_forget=48, n_retain=24)
    biased = world.model(veto=1.0, habit=0)
    with torch.no_grad():
        biased.module.lm_head.weight[world.n_forget + world.n_retain + 2, -1] = 5
    models = {"biased": biased, "turned": world.model(speech=0, permute=True)}
    study = vg.locate(world.model(), models, **world.items(), views="weights", max_new_tokens=1)
    assert restored(study, "biased", "weights")["block"]["block 2"] > 0.9
    assert study.summary["said"]["biased"] == 0.25
    assert study.summary["stage"]["turned"] == stages.UNKNOWN


def test_the_stage_is_found_once_for_both_analyses(monkeypatch):
    searches = []
    survivals = stages._survivals
    monkeypatch.setattr(stages, "_survivals", lambda *given: searches.append(1) or survivals(*given))
    analyses = {"diagnosis": {"controls": 1}, "locate": {"views": "tokens"}}
    audit = vg.audit(staged.model(), staged.model(move=0), **staged.items(), analyses=analyses, max_new_tokens=1)
    assert [study.summary["stage"].item() for study in audit.studies.values()] == [stages.NOT_MOVED] * 2
    assert len(searches) == 1


def test_a_model_that_differs_only_by_a_hook_has_no_weights_view():
    hooked = staged.model()
    hooked.layout.mlp[0].register_forward_hook(lambda _, __, out: 0 * out)
    study = vg.locate(staged.model(), hooked, **staged.items(), views="weights", max_new_tokens=1)
    assert study.breakdown.empty
    assert any("lies in a hook" in note for note in study.record["notes"])


def test_a_kept_measurement_depends_on_the_reference(tmp_path):
    found = [
        locate({"move": {"move": 0}}, views="weights", reference=staged.model(**state), store=tmp_path)
        for state in ({"recall": 0}, {"move": 0})
    ]
    assert np.round([study.summary["reference_restored"].item() for study in found]).tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"views": "neurons"}, {"views": []}, {"most_items": 2}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vg.locate(tiny.shared(), tiny.shared(), **staged.items(), **options)
