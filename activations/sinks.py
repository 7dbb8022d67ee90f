"""Attention sinks: the few tokens whose state is outsized, and says nothing of the text."""

from jaxtyping import Bool, Float
from torch import Tensor

_OUTSIZED = 8.0  # times the median length


def outsized(states: Float[Tensor, "token width"]) -> Bool[Tensor, " token"]:
    lengths = states.detach().float().norm(dim=-1)
    return lengths > _OUTSIZED * lengths.median()
