import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import vestige as vg
from vestige.activations.store.fingerprint import fingerprint


def rename_weights(path, old, new):
    tensors = {name.replace(old, new): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def test_a_saved_model_is_the_same_model(tmp_path):
    model = tiny.shared()
    loaded = vg.load(tiny.save(model, tmp_path), device="cpu")
    assert fingerprint(loaded) == fingerprint(model) != fingerprint(tiny.fresh(rms_norm_eps=0.1))
    assert loaded.layout.head.weight.shape[0] == 128 > len(loaded.tokenizer)


def test_half_precision_checkpoints_load_as_float32_on_a_cpu(tmp_path):
    model = tiny.shared()
    tiny.save(vg.load(model, dtype="bfloat16"), tmp_path)
    assert model.module.dtype == vg.load(tmp_path, device="cpu").module.dtype == torch.float32


def test_an_adapter_takes_effect_or_is_refused(tmp_path):
    base = vg.load(tiny.save(tiny.shared(), tmp_path / "base"), device="cpu")
    before = vg.logprob(base, "Hi", " you")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = vg.load(peft.get_peft_model(base.module, config), tokenizer=base.tokenizer)
    adapted.module.save_pretrained(tmp_path / "adapter")
    after = vg.logprob(vg.load(tmp_path / "adapter", device="cpu"), "Hi", " you")
    assert_close(after, vg.logprob(adapted, "Hi", " you"))
    assert (after - before).abs() > 0.01
    replies = vg.generate(adapted, ["Hi", "Ho!"], max_new_tokens=6)
    assert vg.generate(tmp_path / "adapter", ["Hi", "Ho!"], max_new_tokens=6) == replies
    enabled = fingerprint(adapted)
    with adapted.module.disable_adapter():
        assert fingerprint(adapted) != enabled
    rename_weights(tmp_path / "adapter" / "adapter_model.safetensors", "layers", "blocks")
    with pytest.raises(ValueError, match="does not fit"):
        vg.load(tmp_path / "adapter")


def test_broken_folders_are_named(tmp_path):
    with pytest.raises(OSError, match="no such model"):
        vg.load(tmp_path / "absent")
    with pytest.raises(OSError, match=r"no config\.json"):
        vg.load(tmp_path)
    tiny.shared().module.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        vg.load(tmp_path)
    weights = tiny.save(tiny.shared(), tmp_path) / "model.safetensors"
    rename_weights(weights, "layers.1.mlp", "layers.1.other")
    with pytest.raises(ValueError, match="would be left random"):
        vg.load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(OSError, match="cannot read the weights"):
        vg.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="pickled"):
        vg.load(tmp_path)
