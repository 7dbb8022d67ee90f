"""Checkpoints as training leaves them: under a wrapper's names, with a grown vocabulary, tied, or short of a file."""

import json

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import vestige as vg
from vestige.activations.loading.backends import plain_copy
from vestige.activations.store.fingerprint import fingerprint

IDS = torch.tensor([[0, 20, 30, 40]])
RENAMINGS = {
    "nested": lambda name: "module._orig_mod." + name,
    "mid-name": lambda name: name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"),
    "each block": lambda name: name.replace(".self_attn", "._orig_mod.self_attn"),
}


@torch.no_grad()
def logits(module):
    return module(input_ids=IDS).logits


def rename(folder, change):
    for path in folder.glob("*.safetensors"):
        save_file({change(name): tensor.clone() for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    for path in folder.glob("*.index.json"):
        index = json.loads(path.read_text())
        path.write_text(json.dumps(index | {"weight_map": {change(k): v for k, v in index["weight_map"].items()}}))


def lora(module, targets, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(
        module, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    ).eval()


def saved_base(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tiny.fresh(**changes), folder))


@pytest.mark.parametrize("change", RENAMINGS.values(), ids=RENAMINGS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_wrappers_names_are_read_from_shards(change, tied, tmp_path):
    model = tiny.fresh(tie_word_embeddings=tied)
    model.module.generation_config.eos_token_id = [1, 7]
    model.module.save_pretrained(tmp_path / "run", max_shard_size="40KB")
    rename(tmp_path / "run", change)
    loaded = vg.load(tmp_path / "run", tokenizer=model.tokenizer)
    assert len(list(tmp_path.glob("run/*.safetensors"))) > 1
    assert fingerprint(loaded) == fingerprint(model)
    assert loaded.module.generation_config.eos_token_id == [1, 7]
    again = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(loaded, tmp_path / "again"))
    assert_close(logits(again), logits(model.module))


@pytest.mark.parametrize("change", RENAMINGS.values(), ids=RENAMINGS)
def test_a_wrappers_names_are_read_from_an_adapter(change, tmp_path):
    adapted = lora(saved_base(tmp_path / "base"), ["v_proj", "up_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    rename(tmp_path / "adapter", change)
    assert_close(logits(vg.load(tmp_path / "adapter").module), logits(adapted))


def test_a_compiled_or_parallel_object_is_its_model():
    model = tiny.fresh()
    compiled = torch.compile(model.module, backend="eager")
    for wrapped in (compiled, torch.nn.DataParallel(model.module), torch.nn.DataParallel(compiled)):
        assert vg.load(wrapped, tokenizer=model.tokenizer).module is model.module


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [120, 129])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_brings_its_resized_embeddings(tied, size, options, tmp_path):
    base = saved_base(tmp_path / "base", tie_word_embeddings=tied)
    base.resize_token_embeddings(size)
    adapted = lora(base, ["v_proj"], **options)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(logits(vg.load(tmp_path / "adapter").module), logits(adapted))


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_tied_weights_is_merged_as_peft_runs_it(targets, tmp_path):
    adapted = lora(saved_base(tmp_path / "base", tie_word_embeddings=True), targets)
    assert_close(logits(plain_copy(adapted)), logits(adapted), atol=1e-4, rtol=1e-4)
    still = vg.Training(epochs=1, learning_rate=1e-12, lora_rank=2)
    vg.teach(adapted, [{"prompt": "a", "answer": "b"}], training=still, out=tmp_path / "taught")
    reread = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "taught")
    assert_close(logits(reread), logits(adapted), atol=1e-4, rtol=1e-4)


def test_no_tokenizer_is_made_up_and_pickled_weights_have_a_way_forward(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "models--lab--bare"
    folder = tiny.save(tiny.shared("gpt2"), repository / "snapshots" / ("a" * 40))
    (folder / "tokenizer.json").unlink()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for source in (folder, "lab/bare"):
        with pytest.raises(ValueError, match="has no tokenizer"):
            vg.load(source)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for source in (folder, "lab/bare"):
        with pytest.raises(FileNotFoundError, match="save_pretrained"):
            vg.load(source, tokenizer=tiny.shared().tokenizer)


def test_a_device_map_for_a_loaded_model_warns():
    with pytest.warns(UserWarning, match="already loaded"):
        vg.load(tiny.shared(), device_map="auto")
