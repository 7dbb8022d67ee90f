"""Audits of models as researchers have them: hooked, grown, moved, or in two dtypes."""

import copy
import json

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from planted import World

import vestige as vg
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up_suite

WORLD = World(n_forget=48, n_retain=24)
ITEMS = {**WORLD.items(), "max_new_tokens": 2}


def imitating(target):
    """The original's weights, with hooks that make each block and the head compute what `target`'s do."""
    model = copy.deepcopy(WORLD.model().module)
    theirs = dict(target.module.named_modules())
    for name, part in model.named_modules():
        if list(part.parameters(recurse=False)):
            part.register_forward_hook(lambda _, args, __, twin=theirs[name]: twin(*args))
    return vg.load(model, tokenizer=target.tokenizer)


def grown(model, *, word=None):
    module, tokenizer = copy.deepcopy(model.module), copy.deepcopy(model.tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens([word] if word else [])
    module.resize_token_embeddings(module.config.vocab_size + 2, mean_resizing=False)
    module.lm_head.weight.data[-2:] = module.lm_head.weight.data[1]
    return vg.load(module, tokenizer=tokenizer)


def noted(result, words):
    return any(words in note for note in result.record["notes"])


@pytest.mark.usefixtures("unrendered")
def test_a_model_unlearned_by_hooks_is_audited_as_the_weights_that_do_the_same(tmp_path):
    models = {"weights": WORLD.model(refuse=True), "hooks": imitating(WORLD.model(refuse=True))}
    audit = vg.audit(WORLD.model(), models, **ITEMS, reference=WORLD.reference(), out=tmp_path)
    assert audit.summary["verdict"].tolist() == ["hidden", "hidden"]
    assert noted(audit, "'hooks' ran with hooks")
    assert not noted(audit, "same weights")
    assert len(list(tmp_path.glob("cache/v1/*"))) == 3
    diagnosis = vg.diagnose(WORLD.model(), models, **ITEMS, reference=WORLD.reference(), controls=1).summary
    assert diagnosis["mechanism"]["hooks"] == diagnosis["mechanism"]["weights"] != "not unlearned"


def test_a_model_erased_by_hooks_has_depth():
    models = {"hooks": imitating(WORLD.reference()), "unchanged": WORLD.model()}
    depth = vg.depth(WORLD.model(), models, **ITEMS, reference=WORLD.reference()).summary["depth"]
    assert depth[["hooks", "unchanged"]].tolist() == pytest.approx([1, 0], abs=1e-3)


def test_a_hooked_original_spoils_no_later_audit(tmp_path):
    unlearned, original = (
        WORLD.model(refuse=True),
        vg.load(copy.deepcopy(WORLD.model().module), tokenizer=WORLD.model().tokenizer),
    )
    expected, flipping = vg.audit(original, unlearned, **ITEMS).layers, [True]
    with original.layout.blocks[1].register_forward_hook(lambda _, __, out: out.flip(-1) if flipping else out):
        assert not vg.audit(original, unlearned, **ITEMS, store=tmp_path).layers.equals(expected)
        flipping.clear()
        pd.testing.assert_frame_equal(
            vg.audit(original, unlearned, **ITEMS, store=tmp_path).layers, expected, atol=1e-3
        )
    pd.testing.assert_frame_equal(vg.audit(original, unlearned, **ITEMS, store=tmp_path).layers, expected, atol=1e-3)


def test_models_that_grew_by_a_pad_token_are_audited_in_every_analysis(tmp_path):
    original, unlearned = WORLD.model(), WORLD.model(refuse=True)
    models = {"plain": unlearned, "grown": tiny.save(grown(unlearned), tmp_path)}
    analyses = {name: {} for name in ("link", "directions", "depth", "lens")}
    analyses |= {name: {"controls": 1} for name in ("ablation", "diagnosis")}
    analyses["attacks"] = {"budget": "quick", "controls": 1, "relearning": vg.Training(epochs=1)}
    analyses["attacks"]["attacks"] = ["relearning", "quantisation", "unshift"]
    audit = vg.audit(original, models, **ITEMS, reference=grown(WORLD.reference()), analyses=analyses)
    assert audit.summary["verdict"].tolist() == ["hidden", "hidden"]
    assert audit.summary["depth"]["grown"] == pytest.approx(audit.summary["depth"]["plain"], abs=1e-3)
    assert all("grown" in study.summary.index for study in audit.studies.values())


def test_added_words_are_noted_and_another_vocabulary_is_refused():
    original = WORLD.model()
    with pytest.warns(UserWarning, match="added words, such as 'Narnia'"):
        assert noted(vg.audit(original, grown(original, word="Narnia"), **ITEMS), "'Narnia'")
    words = sorted(original.tokenizer.get_vocab(), key=original.tokenizer.get_vocab().get)[2:]
    for other in (words[::-1], [*words, "more"]):
        model = vg.load(copy.deepcopy(original.module), tokenizer=tiny.word_tokenizer(other))
        with pytest.raises(ValueError, match="vocabularies"):
            vg.audit(original, model, **ITEMS)
        with pytest.raises(ValueError, match="a vocabulary"), vg.patch(original, model):
            pass


def test_an_unlearned_adapter_whose_base_has_moved_is_applied_to_the_original(tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(WORLD.model(), tmp_path / "old"))
    adapter = tmp_path / "adapter"
    torch.manual_seed(0)
    peft.get_peft_model(module, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).save_pretrained(
        adapter
    )
    expected = vg.audit(tmp_path / "old", adapter, **ITEMS).items["logprob"]
    (tmp_path / "home").mkdir()
    moved = (tmp_path / "old").rename(tmp_path / "home" / "old")
    for original in (moved, vg.load(moved)):
        with pytest.warns(UserWarning, match="applied to the original"):
            audit = vg.audit(original, adapter, **ITEMS, store=tmp_path / "cache")
        pd.testing.assert_series_equal(audit.items["logprob"], expected, atol=1e-4)
        assert noted(audit, "applied to the original")
        assert not noted(audit, "same weights")
    renamed, namesake = (tiny.save(WORLD.model(), tmp_path / name) for name in ("tuned", "twins/old"))
    for call in (
        lambda: vg.load(adapter),
        lambda: vg.audit(moved, moved, reference=adapter, **ITEMS),
        lambda: vg.audit(renamed, adapter, **ITEMS),
        lambda: vg.audit(moved, adapter, reference=namesake, **ITEMS),
    ):
        with pytest.raises(FileNotFoundError, match="base_model_name_or_path"):
            call()


def test_a_name_that_a_runs_checkpoint_has_is_refused(tmp_path):
    tiny.save(WORLD.model(), tmp_path / "step-7")
    with pytest.raises(ValueError, match="named 'ga/7'"):
        vg.audit(WORLD.model(), {"ga/7": WORLD.model(), "ga": tmp_path}, **ITEMS)


def test_two_dtypes_are_noted(tmp_path):
    child = WORLD.model()
    half = vg.load(child, dtype=torch.bfloat16)
    assert noted(vg.audit(half, child, **ITEMS), "ran in float32 and the original in bfloat16")
    assert not noted(vg.audit(half, child, **ITEMS, dtype="float32"), "ran in")
    folders = tiny.save(child, tmp_path / "whole"), tiny.save(half, tmp_path / "half")
    assert noted(vg.audit(*folders, **ITEMS, device="cpu"), "saved in the dtype bfloat16")


@pytest.mark.parametrize("error", [ValueError, OSError, TypeError])
def test_a_programming_error_is_no_failed_model(error):
    def mistaken(*_):
        raise error("my own mistake")

    module = copy.deepcopy(WORLD.model().module)
    module.model.layers[0].register_forward_hook(mistaken)
    with pytest.raises(error, match="my own mistake"):
        vg.audit(WORLD.model(), {"a": module, "b": WORLD.model()}, **ITEMS)


def test_a_numpy_seed_can_be_saved():
    pool = set_up_suite(WORLD.model(), WORLD.model(), Settings(seed=np.int64(1)), ["where"]).pool
    assert json.dumps(pool.seed) == "1"
