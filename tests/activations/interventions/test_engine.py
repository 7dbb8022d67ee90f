"""Edits that are scored together, against each one in a run of its own."""

from contextlib import nullcontext
from functools import partial

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.engine import scored_variants, under_each
from vestige.activations.interventions.texts import Texts
from vestige.activations.interventions.variants import Patch, Variant
from vestige.activations.runner import run
from vestige.activations.text.tokens import Pair
from vestige.analyses.causal.elsewhere import logprobs_given

# The prompts end at different tokens of a shared prefix, so an edit at "answer" must keep them apart.
REQUESTS = [Request((0, 5, 6, 7 + n % 3, 9, 10 + n), scored=(4, 5), prompt=3 + n % 2) for n in range(7)]
VECTOR = torch.linspace(-1, 1, 32)


def assert_as_alone(model, edits):
    for edit, together in zip(edits, under_each(model, REQUESTS, edits), strict=True):
        with edit():
            assert_close(together, torch.cat(run(model, REQUESTS, packing=False).logprobs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "gemma2", "bloom"])
def test_each_edit_scores_as_it_does_alone(kind):
    model = tiny.shared(kind)
    source = tiny.shared(kind, 1)
    edits = [partial(vg.patch, model, source, layers=layer, positions="answer") for layer in (1, 2, 0)]
    edits += [partial(vg.patch, model, source, layers=[1, 2], site=site) for site in ("attn_out", "neurons")]
    edits += [partial(vg.steer, model, VECTOR, layers=[1, 2], site=site) for site in ("resid_post", "resid_pre")]
    edits += [partial(vg.ablate, model, VECTOR, layers=2, positions="last"), nullcontext]
    assert_as_alone(model, edits)
    assert not any("forward" in vars(block) for block in (*model.layout.blocks, *source.layout.blocks))


def test_a_callers_own_edits_hold_in_the_model_and_in_the_source():
    model = tiny.shared()
    source = tiny.shared("llama", 1)
    edits = [partial(vg.patch, model, source, layers=layer) for layer in (1, 2)]
    variants = [Variant([Patch(Site("resid_post"), layer)]) for layer in (1, 2)]
    unsteered = under_each(model, REQUESTS, edits)
    with vg.steer(source, VECTOR, layers=0, positions="last"), vg.steer(model, VECTOR, layers=2, site="mlp_out"):
        assert_as_alone(model, edits)
        steered = under_each(model, REQUESTS, edits)
        assert_close(scored_variants(model, source, Texts.plain(REQUESTS), variants), steered, atol=1e-4, rtol=0)
    assert not steered.allclose(unsteered, atol=1e-2)


def test_given_states_are_patched_into_a_model_with_a_users_hook():
    model = tiny.fresh()
    pairs = [Pair((3, 4, 7, 8), 2), Pair((3, 4, 7), 2)]
    given = torch.stack([VECTOR, -VECTOR, 2 * VECTOR])
    plain = logprobs_given(model, pairs, {1: given})[0]
    with model.layout.blocks[0].register_forward_hook(lambda *_: None):
        assert_close(logprobs_given(model, pairs, {1: given})[0], plain, atol=1e-4, rtol=0)


def test_blocks_before_a_patch_run_once(monkeypatch):
    model = tiny.shared()
    source = tiny.shared("llama", 1)
    calls = []
    linear = torch.nn.functional.linear

    def counted(states, weight, bias):
        calls.append(id(weight))
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counted)
    under_each(model, REQUESTS, [partial(vg.patch, model, source, layers=layer) for layer in range(3)])
    counts = [calls.count(id(mlp.down_proj.weight)) for one in (model, source) for mlp in one.layout.mlp]
    assert counts == [1, 2, 3, 1, 1, 1]
