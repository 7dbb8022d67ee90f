"""TransformerLens and nnsight agree with the Hugging Face path, and with their own caches."""

import copy
from functools import cache

import pandas as pd
import pytest
import tiny
import torch
from planted import World
from torch.testing import assert_close

import vestige as vg

transformer_lens, nnsight = pytest.importorskip("transformer_lens"), pytest.importorskip("nnsight")
pytest.importorskip("transformer_lens.model_bridge")  # the package does not import this itself

TEXTS = ["The cat sat", "The cat", "The cat sat on the old", "A", "Dogs bark", "Dogs"]
LABELS = [0, 0, 0, 1, 1, 1]
BACKENDS = ("transformer_lens", "nnsight")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def users_own(backend, folder):
    if backend == "nnsight":
        return nnsight.TransformersModel(str(folder), task="text-generation", tokenizer=vg.load(folder).tokenizer)
    return transformer_lens.model_bridge.TransformerBridge.boot_transformers(str(folder))


def everything(model, source):
    found = [
        vg.capture(model, TEXTS, site=site).values
        for site in ("resid_post", "attn_out", "mlp_out", "heads[1]", "neurons")
    ]
    direction = vg.direction(vg.capture(source, TEXTS, layers=1), LABELS)
    for edit in (
        vg.steer(model, direction, strength=3, positions="last"),
        vg.ablate(model, direction),
        vg.patch(model, source, site="blocks.1.attn.hook_z[2]"),
    ):
        with edit:
            found += [vg.logprob(model, TEXTS, TEXTS), vg.generate(model, TEXTS[:2], max_new_tokens=2)]
    return found


@cache
def by_hugging_face(kind):
    return everything(tiny.shared(kind), tiny.shared(kind, seed=1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "gemma2"])
def test_a_backend_equals_hugging_face(kind, backend, tmp_path):
    model, source = tiny.shared(kind), tiny.shared(kind, seed=1)
    expected, keys = by_hugging_face(kind), list(model.module.state_dict())
    attention = model.module.config._attn_implementation
    for other in (vg.load(model, backend=backend), users_own(backend, tiny.save(model, tmp_path))):
        for found, wanted in zip(everything(other, source), expected, strict=True):
            assert found == wanted if isinstance(wanted, list) else torch.allclose(found, wanted, **CLOSE)
    assert list(model.module.state_dict()) == keys
    assert model.module.config._attn_implementation == attention


@pytest.fixture(scope="module")
def plain_audit(tmp_path_factory):
    world = World(n_forget=48, n_retain=24)
    folders = [
        tiny.save(model, tmp_path_factory.mktemp("model")) for model in (world.model(), world.model(refuse=True))
    ]
    analyses = {"lens": {}, "attacks": {"attacks": ["relearning", "quantisation"], "budget": "quick"}}
    analyses["attacks"]["relearning"] = vg.Training(epochs=1)
    options = {**world.items(), "analyses": analyses, "max_new_tokens": 2}
    return folders, options, vg.audit(*folders, **options).summary


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_audit_agrees_and_leaves_the_users_objects_alone(backend, plain_audit):
    folders, options, expected = plain_audit
    own = [users_own(backend, folder) for folder in folders]

    def state():
        module = vg.load(own[0]).module
        hooks = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules())
        flags = [part.training for part in module.modules()] + [p.requires_grad for p in module.parameters()]
        return hooks, flags, own[0].tokenizer("where")["input_ids"], [p.sum().item() for p in module.parameters()]

    before = state()
    pd.testing.assert_frame_equal(vg.audit(*own, **options).summary, expected, atol=1e-3)
    from_folders = vg.audit(*folders, backend=backend, **options | {"analyses": ()}).summary
    pd.testing.assert_frame_equal(from_folders, expected[from_folders.columns], atol=1e-3)
    assert state() == before
    assert expected["verdict"].tolist() == ["hidden"]


def test_a_bridge_adds_no_bos(tmp_path):
    tokenizer = tiny.word_tokenizer(["Hi"])
    tokenizer.bos_token = "</s>"  # as in GPT-2, which has one but does not add it
    folder = tiny.save(vg.load(tiny.shared("gpt2"), tokenizer=tokenizer), tmp_path)
    bridge = transformer_lens.model_bridge.TransformerBridge.boot_transformers(str(folder))
    assert bridge.tokenizer("Hi")["input_ids"] == [0, 2]
    assert vg.capture(bridge, "Hi", position="all", layers=0).tokens == [["Hi"]]
    assert vg.load(bridge).wrapper is bridge


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_hook_names_equal_the_bridges_cache(kind):
    plain = tiny.shared(kind)
    model = vg.load(plain, backend="transformer_lens")
    _, cache = model.wrapper.run_with_cache(torch.tensor([model.tokenizer(TEXTS[0])["input_ids"]]))
    anywhere = (
        "hook_resid_pre",
        "hook_resid_mid",
        "hook_resid_post",
        "hook_attn_out",
        "hook_mlp_out",
        "attn.hook_z",
        "mlp.hook_post",
    )
    for name in (*anywhere, "attn.hook_q", "attn.hook_v", "mlp.hook_pre", "ln2.hook_out"):
        site = f"blocks.1.{name}"
        for reader in (model, plain) if name in anywhere else (model,):
            assert_close(
                vg.capture(reader, TEXTS[0], site=site, position="all").values[:, 0], cache[site][0].flatten(1), **CLOSE
            )
    head = vg.capture(plain, TEXTS[0], site="blocks.1.attn.hook_z[3]")
    assert_close(head.values[0, 0], cache["blocks.1.attn.hook_z"][0, -1, 3], **CLOSE)
    neurons = vg.capture(plain, TEXTS[0], site="neurons[7,2]", layers=1)
    assert_close(neurons.values[0, 0], cache["blocks.1.mlp.hook_post"][0, -1, [7, 2]], **CLOSE)
    for reader in (model, plain):
        pattern = vg.capture(reader, TEXTS[0], site="blocks.1.attn.hook_pattern", position="all")
        assert_close(pattern.values[:, 0], cache["blocks.1.attn.hook_pattern"][0].transpose(0, 1), **CLOSE)
    for site, message in (
        ("attn.hook_q", "needs backend"),
        ("heads[4]", "out of range"),
        ("attn.hook_attn_scores", "unknown site"),
    ):
        with pytest.raises(ValueError, match=message):
            vg.capture(plain, TEXTS, site=site)


def test_ablating_a_neuron_equals_zeroing_its_weights():
    model = tiny.shared()
    silenced = vg.load(copy.deepcopy(model.module), tokenizer=model.tokenizer)
    silenced.layout.mlp[1].down_proj.weight.data[:, 5] = 0
    with vg.ablate(model, torch.ones(1), site="blocks.1.mlp.hook_post[5]"):
        assert_close(vg.logprob(model, TEXTS, TEXTS), vg.logprob(silenced, TEXTS, TEXTS), **CLOSE)


def test_caches_and_saved_tensors_go_into_sweep_and_direction():
    model = tiny.shared()
    acts = vg.capture(model, TEXTS)
    ids = model.tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")["input_ids"]
    _, cache = vg.load(model, backend="transformer_lens").wrapper.run_with_cache(ids)
    traced, saved = vg.load(model, backend="nnsight").wrapper, []
    with traced.trace(TEXTS):
        for block in traced.model.layers:
            saved.append(block.output.save())
    expected = vg.direction(acts, LABELS)
    for form in (cache, saved, [states[:, -1] for states in saved], dict(enumerate(saved)), list(acts.values)):
        assert_close(vg.direction(form, LABELS).vectors, expected.vectors, atol=1e-3, rtol=0)
        assert (
            vg.sweep(form, LABELS, permutations=0)
            .frame["score"]
            .equals(vg.sweep(acts, LABELS, permutations=0).frame["score"])
        )
    with pytest.warns(UserWarning, match="padded on the right"):
        heads = vg.direction({"blocks.2.attn.hook_z": cache["blocks.2.attn.hook_z"]}, LABELS)
    assert (heads.layers, heads.site) == ((2,), "attn.hook_z")


def test_what_would_change_the_answer_is_refused():
    bridge = vg.load(tiny.shared("gpt2"), backend="transformer_lens").wrapper
    bridge.enable_compatibility_mode()
    with pytest.raises(ValueError, match="compatibility mode"):
        vg.capture(bridge, TEXTS)
    traced = vg.load(tiny.shared(), backend="nnsight").wrapper
    with traced.edit(inplace=True):
        traced.model.layers[0].output[:] = 0
    with pytest.raises(ValueError, match="clear_edits"):
        vg.capture(traced, TEXTS)
