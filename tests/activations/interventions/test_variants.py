"""Variants, spans and patterns, against plain Hugging Face loops."""

import copy
from contextlib import ExitStack

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.attribution import attributions
from vestige.activations.interventions.engine import scored_variants
from vestige.activations.interventions.parts import Change, Part, added, parts_of
from vestige.activations.interventions.texts import Texts
from vestige.activations.interventions.variants import Patch, Variant

PROMPTS = ["The cap is xy", "The cap is zw", "The cat was ab"]
CLOSE = dict(atol=3e-4, rtol=3e-4)


def texts_of(model):
    requests = [
        Request(tuple(ids), scored=(len(ids) - 2, len(ids) - 1)) for ids in model.tokenizer(PROMPTS)["input_ids"]
    ]
    return Texts(requests, [[int(5 <= place < 8) for place in range(len(request.ids))] for request in requests])


@torch.no_grad()
def plain(model):
    found = []
    for ids in model.tokenizer(PROMPTS)["input_ids"]:
        found.append(model.module(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)[[-3, -2], ids[-2:]])
    return torch.cat(found)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "gemma2", "opt", "granite", "bloom", "gemma3n_text"])
def test_each_variant_equals_its_own_plain_run(kind):
    model, source = tiny.fresh(kind), tiny.fresh(kind, seed=1)
    before = plain(model)
    sites = [("resid_post", 2), ("resid_post", 0), ("heads[1]", 1), ("mlp_out", 1), ("resid_pre", 1), ("attn_out", 2)]
    variants = []
    expected = []
    for number, (site, layer) in enumerate(sites):
        some = number % 2
        variants.append(Variant([Patch(Site.parse(model, site, None)[0], layer, (1,) if some else None)]))
        with vg.patch(model, source, layers=layer, site=site, positions=[5, 6, 7] if some else "all"):
            expected.append(plain(model))
    change = Change(source, model)
    for parts in ([Part(1, "mlp")], [Part(2, "attention"), Part(0, "mlp")]):
        variants.append(Variant(weights=change.put_back(parts)))
        edited = vg.load(copy.deepcopy(model.module), tokenizer=model.tokenizer)
        edited.module.load_state_dict({name: make() for name, make in variants[-1].weights.items()}, strict=False)
        expected.append(plain(edited))
    variants.append(Variant(weights=change.put_back(change.changed)))
    assert_close(
        scored_variants(model, source, texts_of(model), variants), torch.stack([*expected, plain(source)]), **CLOSE
    )
    assert torch.equal(plain(model), before)


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "mamba"])
def test_each_sublayer_s_weights_are_in_its_part(kind):
    model = tiny.shared(kind)
    weights = dict(model.module.named_parameters(remove_duplicate=False))
    parts = {part: {id(weights[name]) for name in names} for part, names in parts_of(model).items()}
    layout = model.layout
    assert set() < set(map(id, layout.mlp_weights(1, only_outputs=True))) < parts[Part(1, "mlp")]
    assert id(layout.attention_exits[1].weight) in parts[Part(1, "attention")]
    assert id(layout.head.weight) in parts[Part(3, "unembedding")]
    assert id(model.module.get_input_embeddings().weight) in parts[Part(-1, "embedding")]


def test_a_patch_starts_at_its_block_and_patches_share_a_pass(monkeypatch):
    model, source = tiny.fresh(), tiny.fresh(seed=1)
    calls = []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional,
        "linear",
        lambda x, w, bias: calls.append((id(w), x.numel() // x.shape[-1])) or linear(x, w, bias),
    )
    variants = [Variant([Patch(Site("heads", (head,)), layer)]) for layer in (1, 2) for head in range(4)]
    scored_variants(model, source, texts_of(model), variants)
    rows = [[count for weight, count in calls if weight == id(mlp.down_proj.weight)] for mlp in model.layout.mlp]
    assert list(map(len, rows)) == [1, 2, 3]
    assert rows[2][1:] == [4 * 5, 4 * 5], "the last MLP runs only at the five distinct tokens that the head reads"


def test_attribution_is_the_slope_of_patching():
    model = tiny.fresh()
    near = copy.deepcopy(model.module)
    with torch.no_grad():
        for parameter in near.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)
    source = vg.load(near, tokenizer=model.tokenizer)
    texts = texts_of(model)
    weights = torch.tensor([1.0, -2, 0.5, 1, 3, -1])
    found = attributions(model, source, texts, weights, [("heads", 0), ("neurons", 1)])
    variants = [Variant(), Variant([Patch(Site("heads", (2,)), 0, (1,))]), Variant([Patch(Site("neurons"), 1, (0,))])]
    own, *patched = scored_variants(model, source, texts, variants) @ weights
    estimates = [found["heads", 0][1, 16:24].sum(), found["neurons", 1][0].sum()]
    assert_close(torch.stack(estimates), torch.stack(patched) - own, rtol=0.1, atol=1e-4)
    assert all(parameter.grad is None for parameter in model.module.parameters())


def test_the_top_directions_of_a_change_are_those_of_its_full_decomposition():
    original, model = tiny.fresh(), tiny.fresh(seed=1)
    name = "model.layers.1.mlp.up_proj.weight"
    before, after = (one.module.get_parameter(name).detach() for one in (original, model))
    left, values, right = torch.linalg.svd(after - before)
    change = Change(original, model)
    assert_close(added(model, change.top(4), -1)[name](), after - left[:, :4] * values[:4] @ right[:4], **CLOSE)
    assert_close(torch.linalg.svdvals(torch.matmul(*change.like_top(4)[name]))[:4], values[:4], **CLOSE)
    in_order = [name for names in parts_of(model).values() for name in names if name in change.top(4)]
    assert list(change.like_top(4)) == in_order, "a set's order differs between processes, and so would the draws"


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_spans_edit_the_tokens_that_spell_them(kind):
    model, source = tiny.fresh(kind), tiny.fresh(kind, seed=1)
    vector = torch.randn(32)
    prompts = {"Ann of Annex, Ann": [1, 2, 3, 15, 16, 17], "Is it Bo": [7, 8]}

    def outputs(texts):
        ids = model.tokenizer(texts[0], return_tensors="pt")["input_ids"]
        own = model.module(ids, use_cache=False).logits[0, -1]
        return vg.logprob(model, texts, ["!x"] * len(texts)), vg.generate(model, texts, max_new_tokens=5), own

    for edit, other in ((vg.steer, 3 * vector), (vg.ablate, vector), (vg.patch, source)):
        with edit(model, other, layers=0, spans=["Ann", "Bo"]):
            scores, replies, called = outputs(list(prompts))
        for number, (prompt, places) in enumerate(prompts.items()):
            with edit(model, other, layers=0, positions=places):
                score, reply, own = outputs([prompt])
            assert_close(scores[number], score[0], **CLOSE)
            assert [replies[number]] == reply
            assert number or torch.equal(called, own)
    with vg.steer(model, vector, spans="Cy"), pytest.warns(UserWarning, match="none of the `spans`"):
        vg.generate(model, "Is it Bo", max_new_tokens=1)
    with pytest.raises(ValueError, match="leave `positions` out"), ExitStack() as stack:
        stack.enter_context(vg.steer(model, vector, spans="Bo", positions="last"))


def test_relative_steering_follows_the_state_s_norm():
    model = tiny.fresh()
    vector = torch.randn(32)
    before = vg.capture(model, PROMPTS, layers=1).values[:, 0]
    with vg.steer(model, vector, layers=1, strength=0.5, relative=True):
        after = vg.capture(model, PROMPTS, layers=1).values[:, 0]
    assert_close(after - before, 0.5 * before.norm(dim=1, keepdim=True) * vector / vector.norm(), **CLOSE)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_patterns_equal_those_of_the_eager_model(kind):
    model = tiny.fresh(kind)
    kernel = model.config._attn_implementation
    every = vg.capture(model, PROMPTS[1:], site="pattern", position="all", layers=[0, 2]).values
    last = vg.capture(model, PROMPTS[1:], site="blocks.2.attn.hook_pattern[3]").values
    assert model.config._attn_implementation == kernel
    model.module.set_attn_implementation("eager")
    ids = model.tokenizer(PROMPTS[1], return_tensors="pt")["input_ids"]
    expected = model.module(ids, output_attentions=True).attentions[2][0].detach()
    length = ids.shape[1]
    assert every.shape == (2 * length + 1, 2, 4, length + 1)
    assert_close(every[:length, 1, :, :length], expected.transpose(0, 1))
    assert_close(last[0, 0, 0], torch.cat([expected[3, -1], torch.zeros(1)]))
