"""Models as researchers have them: adapters, runs, revisions, and offloaded, quantised or multimodal weights."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from planted import World
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.head import Head
from vestige.activations.forward.passes import FINAL, Request
from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.runner import run
from vestige.activations.store.fingerprint import fingerprint

TEXTS = ["The cat sat", "The cat", "The cat sat on the old"]
WORLD = World(n_forget=48, n_retain=24)
BRIEF = {**WORLD.items(), "max_new_tokens": 2}


def adapter(base, folder, seed, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"target_modules": ["v_proj", "o_proj"], "init_lora_weights": False} | options)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def plain_logprobs(module, tokenizer):
    found = []
    for text in TEXTS:
        ids = torch.tensor([tokenizer(text + "!")["input_ids"]])
        found.append(module(input_ids=ids).logits[0, -2].float().log_softmax(-1)[ids[0, -1]].detach())
    return torch.stack(found)


def test_adapters_share_one_reading_of_their_base_and_leave_it_unchanged(tmp_path, monkeypatch):
    base = tiny.save(WORLD.model(), tmp_path / "base")
    a, b = adapter(base, tmp_path / "a", 0), adapter(base, tmp_path / "b", 1, modules_to_save=["norm"])
    alone, reads, whole = vg.audit(base, {"b": b}, **BRIEF), [], Checkpoint._whole
    monkeypatch.setattr(Checkpoint, "_whole", lambda *given: reads.append(1) or whole(*given))
    audit = vg.audit(base, {"a": a, "b": b, "a again": a, "base": base}, **BRIEF)
    prints = {name: model["fingerprint"] for name, model in audit.record["models"].items()}
    scores = audit.items.dropna(subset="logprob").groupby("model")["logprob"].agg(list)
    assert len(reads) == 1
    assert prints["base"] == prints["original"] != prints["a"] == prints["a again"] != prints["b"]
    assert scores["base"] == scores["original"] != scores["a"] == scores["a again"]
    assert scores["b"] == alone.items.query("model == 'b'")["logprob"].dropna().tolist()


def test_an_update_that_merging_would_round_away_takes_effect(tmp_path):
    model = tiny.fresh()
    base = tiny.save(model, tmp_path / "base")
    config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["down_proj"])
    module = transformers.AutoModelForCausalLM.from_pretrained(base)
    # The neurons come in equal pairs, with weights of 1 and -1, so that the update is all that the MLP writes.
    mlp = module.model.layers[0].mlp
    for weight in (mlp.gate_proj.weight.data, mlp.up_proj.weight.data):
        weight[1::2] = weight[::2]
    mlp.down_proj.weight.data.fill_(1.0)[:, 1::2] = -1
    module.save_pretrained(base)
    adapted = peft.get_peft_model(module, config)
    layer = adapted.base_model.model.model.layers[0].mlp.down_proj
    layer.lora_A["default"].weight.data.fill_(1.0)
    layer.lora_B["default"].weight.data.fill_(0.001)
    adapted.save_pretrained(tmp_path / "adapter")
    assert torch.tensor(1.001).bfloat16() == 1
    before, after = (
        vg.capture(vg.load(source, dtype="bfloat16"), TEXTS, site="mlp_out", layers=0, position="all").values
        for source in (base, tmp_path / "adapter")
    )
    assert before.abs().max() < 1e-5 < 1e-3 < after.abs().max()


def test_an_adapted_head_is_copied_with_its_adapter(tmp_path):
    model = vg.load(adapter(tiny.save(tiny.shared(), tmp_path / "base"), tmp_path / "a", 0, target_modules=["lm_head"]))
    results = run(model, [Request((0, 5, 6), read=(1,), scored=(2,))], [FINAL])
    found = Head.of(model, torch.arange(128)).logprobs(results.states[FINAL], torch.tensor([6]), torch.tensor([0]))
    assert_close(found, results.logprobs[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_is_audited_by_step_and_a_bad_checkpoint_loses_nothing_else(tmp_path):
    original, folder = WORLD.model(), tmp_path / "run"
    for step, state in ((5, {"seed": 1}), (20, {"refuse": True}), (30, {}), (40, {}), (100, {"trace": 0, "speech": 0})):
        WORLD.model(**state).module.save_pretrained(folder / f"checkpoint-{step}")
    (folder / "checkpoint-30" / "model.safetensors").write_bytes(b"cut")
    (folder / "checkpoint-40" / "config.json").unlink()
    broken = copy.deepcopy(original.module)
    broken.model.layers[1].mlp.down_proj.weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="left out"):
        audit = vg.audit(
            original, {"npo": folder, "nan": broken}, **WORLD.items(), analyses=["lens"], out=tmp_path / "out"
        )
    summary = vg.open_audit(tmp_path / "out").summary
    assert summary.index.tolist() == ["npo/5", "npo/20", "npo/30", "npo/40", "npo/100", "nan"]
    assert summary["verdict"].drop("npo/100").tolist() == ["intact", "hidden", "failed", "failed", "failed"]
    assert "cannot read the weights" in summary["reason"]["npo/30"]
    assert audit.plot_steps().lines[0].get_xdata().tolist() == [0, 5, 20, 100]
    assert (tmp_path / "out" / "figures" / "steps.pdf").is_file()
    with pytest.raises(ValueError, match="non-finite"):
        vg.audit(original, broken, **WORLD.items())
    tiny.save(original, folder)
    assert vg.audit(original, folder, **WORLD.items()).summary.index.tolist() == ["unlearned"]
    assert vg.audit(original, folder / "checkpoint-2*", **WORLD.items()).summary["step"].tolist() == [20]


def test_a_revision_chooses_the_weights(tmp_path, monkeypatch):
    """Two revisions of one id are laid out as the hub's cache has them, and read offline."""
    from huggingface_hub import constants

    repository, models = tmp_path / "models--lab--tiny", {"main": tiny.shared(), "step-1": tiny.fresh(seed=1)}
    (repository / "refs").mkdir(parents=True)
    for digit, (revision, model) in zip("ab", models.items(), strict=True):
        tiny.save(model, repository / "snapshots" / (digit * 40))
        (repository / "refs" / revision).write_text(digit * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loaded = [vg.load("lab/tiny"), vg.load("lab/tiny", revision="step-1"), vg.load("lab/tiny@step-1")]
    assert list(map(fingerprint, loaded)) == [fingerprint(models[name]) for name in ("main", "step-1", "step-1")]
    with pytest.raises(OSError, match="lab/tiny@step-2"):
        vg.load("lab/tiny@step-2")


def test_offloaded_weights_give_the_same_audit(tmp_path):
    world = World(free_text=True, n_forget=48, n_retain=24)
    folders = [tiny.save(m, tmp_path / str(n)) for n, m in enumerate((world.model(), world.model(refuse=True)))]
    places = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
    assert vg.load(folders[0], device_map=places).layout.head.weight.is_meta
    whole, spread = (
        vg.audit(*folders, **world.items(), max_new_tokens=2, **given) for given in ({}, {"device_map": places})
    )
    assert spread.summary.equals(whole.summary)
    assert spread.record["models"] == whole.record["models"]


def test_a_quantised_checkpoint(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny.fresh(hidden_size=64, intermediate_size=128)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = tiny.save(model, tmp_path / "whole")
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
    tiny.save(vg.load(module), tmp_path / "small")
    loaded = vg.load(tmp_path / "small", device="cpu")
    identity, scores = fingerprint(loaded), vg.logprob(loaded, TEXTS, ["!"] * 3, store=tmp_path / "cache")
    assert_close(scores, plain_logprobs(module, model.tokenizer), atol=0.05, rtol=0)
    assert not scores.allclose(vg.logprob(model, TEXTS, ["!"] * 3), atol=0.01)
    assert identity != fingerprint(model)
    with pytest.raises(ValueError, match="quantised"):
        vg.teach(loaded, [{"prompt": "a", "answer": "b"}])


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_a_multimodal_checkpoint_gives_its_text_layers(kind, tmp_path):
    text = dict(tiny.ARCHITECTURES["gemma3_text" if kind == "gemma3" else "llama"], vocab_size=128, eos_token_id=1)
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=3, num_attention_heads=2, image_size=8, patch_size=4
    )
    more = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_token_index=127, **more
    )
    torch.manual_seed(0)
    module = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in module.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    tokenizer = tiny.character_tokenizer()
    model = vg.load(tiny.save(vg.load(module, tokenizer=tokenizer), tmp_path))
    assert vg.capture(model, TEXTS).values.shape == (3, 3, 32)
    assert_close(vg.logprob(model, TEXTS, ["!"] * 3), plain_logprobs(module, tokenizer), atol=1e-4, rtol=0)
    ids = torch.tensor([tokenizer(TEXTS[1])["input_ids"]])
    expected = module.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)[
        0, ids.shape[1] :
    ]
    assert vg.generate(model, TEXTS, max_new_tokens=4)[1] == tokenizer.decode(expected, skip_special_tokens=True)
    with vg.patch(model, vg.load(module, tokenizer=tokenizer), layers=1, positions="last"):
        assert_close(vg.logprob(model, TEXTS, ["!"] * 3), plain_logprobs(module, tokenizer), atol=1e-4, rtol=0)
