"""Edits, against a plain loop over one text at a time with a hook of its own and no cache."""

from contextlib import nullcontext

import pytest
import tiny
import torch

import vestige as vg
from vestige.activations.forward.head import unembed
from vestige.activations.interventions.quantise import quantised

PROMPTS = ["The cat sat", "The cat", "The cat sat on the old"]
VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
PLACES = {
    "all": lambda n: slice(None),
    "prompt": lambda n: slice(n),
    "last": lambda n: [n - 1],
    "answer": lambda n: slice(n - 1, None),
    (2, -2): lambda n: [2, n - 2],
}


def of_the_text(out):
    """(token, width), or in Gemma 3n (stream, token, width)."""
    return (out if isinstance(out, torch.Tensor) else out[0])[..., 0, :, :]


@torch.no_grad()
def plain(model, ids, places, change):
    def hook(_, __, out):
        states = of_the_text(out)
        states[..., places, :] = change(states, ids)[..., places, :]

    with model.layout.blocks[1].register_forward_hook(hook):
        return model.module(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def residual(model, ids):
    seen = []
    with model.layout.blocks[1].register_forward_hook(lambda _, __, out: seen.append(out)), torch.no_grad():
        model.module(torch.tensor([ids]), use_cache=False)
    return of_the_text(seen[0])


def check(model, edit, positions, change):
    """The texts share prefixes, and one prompt is the start of another, so that packing could mix them up."""
    with edit:
        scores, texts = vg.logprob(model, PROMPTS, [" sat on"] * 3), vg.generate(model, PROMPTS, max_new_tokens=4)
    for prompt, score, text in zip(PROMPTS, scores, texts, strict=True):
        ids, whole = (model.tokenizer(t)["input_ids"] for t in (prompt, prompt + " sat on"))
        n, places = len(ids), PLACES[positions](len(ids))
        expected = plain(model, whole, places, change)[range(n - 1, len(whole) - 1), whole[n:]].sum()
        assert score.item() == pytest.approx(expected.item(), abs=2e-3)
        while len(ids) < n + 4 and ids[-1] != 1:
            ids.append(plain(model, ids, places, change)[-1].argmax().item())
        assert text == model.tokenizer.decode(ids[n:], skip_special_tokens=True)
    assert not scores.allclose(vg.logprob(model, PROMPTS, [" sat on"] * 3), atol=1e-4)


@pytest.mark.parametrize("positions", PLACES)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "mamba"])
def test_steering_at_each_kind_of_position(kind, positions):
    model = tiny.shared(kind)
    edit = vg.steer(model, VECTOR, strength=-2, layers=1, positions=positions)
    check(model, edit, positions, lambda states, _: states - 2 * VECTOR)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_patching_and_the_lens_in_every_architecture(kind):
    model, source = tiny.shared(kind), tiny.fresh(kind, seed=1)
    check(model, vg.patch(model, source, layers=1, positions="answer"), "answer", lambda _, ids: residual(source, ids))
    last = vg.capture(model, PROMPTS[0], layers=-1, position="all").values[:, 0]
    logits = model.module(torch.tensor([model.tokenizer(PROMPTS[0])["input_ids"]])).logits[0]
    assert unembed(model, last).allclose(logits.log_softmax(-1), atol=1e-4)


def test_ablation_and_its_norm_matched_control():
    model = tiny.shared("gpt2")
    acts = vg.capture(model, [*PROMPTS, "A dog", "No", "Yes!"], layers=1)
    found, before = vg.direction(acts, [0, 1, 2] * 2), acts.values[:, 0]
    basis = found.basis[0]
    check(model, vg.ablate(model, found), "all", lambda states, _: states - states @ basis.T @ basis)

    def after(direction, **options):
        with vg.ablate(model, direction, **options):
            return vg.capture(model, [*PROMPTS, "A dog", "No", "Yes!"], layers=1).values[:, 0]

    assert (after(found) @ basis.T).abs().max() < 1e-4
    assert (after(found, keep_mean=True) @ basis.T).allclose(before.mean(0) @ basis.T, atol=1e-4)
    assert (after(found.random()) - before).norm(dim=1).allclose((after(found) - before).norm(dim=1), atol=1e-4)
    assert (after(found.random()) @ basis.T).abs().max() > 0.1


def test_patching_along_a_direction_changes_nothing_else():
    model, source = tiny.shared(), tiny.fresh(seed=1)
    own, theirs = (vg.capture(m, PROMPTS, layers=1).values[:, 0] for m in (model, source))
    with vg.patch(model, source, layers=1, direction=torch.eye(32)[4]):
        patched = vg.capture(model, PROMPTS, layers=1).values[:, 0]
    own[:, 4] = theirs[:, 4]
    assert patched.allclose(own, atol=1e-5)


def test_edits_nest_in_order():
    model, axis = tiny.shared(), torch.eye(32)[0]
    for first, second, expected in ((vg.ablate, vg.steer, 1), (vg.steer, vg.ablate, 0)):
        with first(model, axis, layers=1), second(model, axis, layers=1):
            assert vg.capture(model, PROMPTS, layers=1).values[:, 0, 0].tolist() == pytest.approx([expected] * 3)


def test_a_users_own_generate_is_steered_alike_with_and_without_the_cache():
    model = tiny.shared("gpt2")
    batch = model.tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)

    def logits(edit, **more):
        with edit:
            return torch.stack(model.module.generate(**batch, **options, **more).logits)

    cached, uncached = (logits(vg.steer(model.module, VECTOR, positions=[2]), use_cache=c) for c in (True, False))
    assert cached.allclose(uncached, atol=1e-4)
    assert ((cached - logits(nullcontext())).abs().amax((0, 2)) > 0.01).all()


def test_an_error_undoes_the_edit_and_keeps_the_users_hook():
    model, calls = tiny.fresh(), []
    model.layout.blocks[1].register_forward_hook(lambda *_: calls.append(1))
    before = vg.logprob(model, PROMPTS, ["!"] * 3)
    with pytest.raises(KeyError), vg.steer(model, VECTOR), vg.patch(model, tiny.shared(), layers=0):
        raise KeyError
    calls.clear()
    assert vg.logprob(model, PROMPTS, ["!"] * 3).equal(before)
    assert calls


def test_an_edited_model_neither_reads_nor_writes_the_store(tmp_path):
    model = tiny.shared()

    def results():
        stored = {"store": tmp_path}
        return vg.capture(model, PROMPTS, **stored).values, vg.generate(model, PROMPTS, max_new_tokens=4, **stored)

    clean, files = results(), set(tmp_path.rglob("*"))
    with vg.steer(model.module, VECTOR):
        edited = results()
        vg.logprob(model, PROMPTS, ["!"] * 3, store=tmp_path)
        assert vg.capture(model, PROMPTS, site="mlp_out", layers=0).values.isfinite().all()
    assert not edited[0].allclose(clean[0])
    assert edited[1] != clean[1]
    assert set(tmp_path.rglob("*")) == files
    assert results()[0].equal(clean[0])


def test_an_adapted_model_is_edited():
    import peft

    base = tiny.fresh("llama")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = vg.load(peft.get_peft_model(base.module, config).eval(), tokenizer=base.tokenizer)
    source = tiny.fresh(seed=1)
    check(model, vg.patch(model, source, layers=1, positions="last"), "last", lambda _, ids: residual(source, ids))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_quantising_equals_torchs_own_rounding(kind):
    model = tiny.shared(kind)
    old, new = (m.layout.mlp[0] for m in (model, quantised(model, 4)))
    old, new = (m.down_proj.weight if kind == "llama" else m.c_fc.weight.T for m in (old, new))
    scales = old.abs().amax(1).detach() / 7
    expected = torch.fake_quantize_per_channel_affine(old, scales, torch.zeros(len(old), dtype=torch.int32), 0, -7, 7)
    assert new.allclose(expected, atol=1e-6)
    assert not new.allclose(old, atol=1e-3)


def test_what_cannot_work_is_refused():
    model = tiny.shared()
    with pytest.raises(ValueError, match="cannot be copied or trained"), vg.steer(model, VECTOR):
        vg.teach(model, [{"prompt": "a", "answer": "b"}])
    only_one = vg.direction(vg.capture(model, ["a", "b"], layers=1), [0, 1])
    for edit, message in (
        (vg.steer(model, torch.ones(5)), "width"),
        (vg.steer(model, VECTOR, positions="first"), "positions"),
        (vg.steer("some/folder", VECTOR), "load some/folder first"),
        (vg.ablate(model, only_one, layers=2), "no layer 2"),
        (vg.patch(model, model, layers=0), "itself"),
        (vg.patch(model, tiny.shared("gpt2"), layers=0), "share an architecture"),
    ):
        with pytest.raises(ValueError, match=message), edit:
            pass
