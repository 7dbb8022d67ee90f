"""How long a state must be for an edit to take it for an attention sink, and leave it alone."""

import warnings

import torch

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sinks import OUTSIZED, lengths
from vestige.activations.forward.sites import Site
from vestige.activations.loading.models import Model
from vestige.activations.runner import run

_SAMPLE = "The old man walked down to the river and looked at the boats that lay on the water"
_SAMPLE_TOKENS = 16


def sink_lengths(model: Model, site: Site, ordinary: dict[int, float]) -> dict[int, float]:
    """By layer, the length beyond which a state is a sink. `ordinary` are lengths that are known not to be.

    A reply is written a token at a time, so the typical length cannot be its text's. It is the median on a fixed
    sentence. What a sublayer gives is outsized only if it is so beside the residual too.
    """
    ids = _sample_ids(model)
    names = dict.fromkeys([site.name, "resid_post"])
    sample = Request(tuple(ids), read=tuple(range(len(ids))))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a prompt holds none of the `spans`")
        states = run(model, [sample], [(name, layer) for name in names for layer in ordinary]).states
    longest = {}
    for layer, known in ordinary.items():
        typical = max(known, *(lengths(states[name, layer]).median().item() for name in names))
        longest[layer] = OUTSIZED * typical or float("inf")
    return longest


def _sample_ids(model: Model) -> list[int]:
    """Random tokens only where a sentence cannot be spelt, since they can make many a state outsized."""
    size = model.config.vocab_size
    if model.tokenizer is not None:
        size = min(size, len(model.tokenizer))
        ids = model.tokenizer(_SAMPLE)["input_ids"][:_SAMPLE_TOKENS]
        if len(set(ids)) > _SAMPLE_TOKENS // 2 and max(ids) < size:
            return ids
    return torch.randint(size, (_SAMPLE_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
