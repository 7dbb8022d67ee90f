from functools import partial

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.passes import Request
from vestige.activations.interventions.reruns import under_each
from vestige.activations.runner import run

REQUESTS = [Request((0, 5, 6, 7 + n % 3, 9, 10 + n), scored=(4, 5)) for n in range(7)]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "gemma2", "bloom"])
def test_each_edit_scores_as_it_does_alone(kind):
    model, source, vector = tiny.shared(kind), tiny.shared(kind, 1), torch.linspace(-1, 1, 32)
    edits = [partial(vg.patch, model, source, layers=layer, positions="answer") for layer in (1, 2, 0)]
    edits += [partial(vg.steer, model, vector, layers=[1, 2], site=site) for site in ("resid_post", "resid_pre")]
    edits.append(partial(vg.ablate, model, vector, layers=2))
    for edit, found in zip(edits, under_each(model, REQUESTS, edits), strict=True):
        with edit():
            assert_close(found, run(model, REQUESTS).logprobs, atol=1e-4, rtol=0)
    assert not any("forward" in vars(block) for block in model.layout.blocks)


def test_blocks_before_a_patch_run_once(monkeypatch):
    model, source, calls = tiny.fresh(), tiny.fresh(seed=1), []
    places = {
        id(mlp.down_proj.weight): (name, layer)
        for name, one in (("model", model), ("source", source))
        for layer, mlp in enumerate(one.layout.mlp)
    }
    linear = torch.nn.functional.linear

    def counted(states, weight, bias):
        calls.append(places.get(id(weight)))
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counted)
    under_each(model, REQUESTS, [partial(vg.patch, model, source, layers=layer) for layer in range(3)])
    assert [calls.count((name, layer)) for name in ("model", "source") for layer in range(3)] == [1, 2, 3, 1, 1, 1]
