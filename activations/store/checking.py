"""Check a sample of a store's results against the live model: which to take, and how close is the same."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LEAST_SAMPLE = 8
_ONE_IN = 16
# What another packing of the same texts may change, as a share of a state's length.
_ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.01}
_FULL_ROUNDING = 1e-3  # in float32, Pythia's states differ by over 1e-4
_LOGIT_SIZE = 8.0  # a log-probability near 0 still carries the rounding of its logits


def sample(lengths: Sequence[int]) -> list[int]:
    """Some places among entries of these lengths: the longest, and one in each of several equal stretches.

    So any long run of entries is met, such as the forget set, and no regular pattern is always missed.
    """
    stretches = np.array_split(np.arange(len(lengths)), min(len(lengths), LEAST_SAMPLE + len(lengths) // _ONE_IN))
    random = np.random.default_rng(0)
    return sorted({int(np.argmax(lengths)), *(int(random.choice(stretch)) for stretch in stretches)})


def is_coarse(precision: torch.dtype) -> bool:
    """Whether a model's rounding alone often changes its replies from one batch to another."""
    return precision in _ROUNDING


def agree(stored: Tensor, live: Tensor, precision: torch.dtype, are_states: bool) -> bool:
    """Whether rows are the same but for the rounding of a model in that `precision`. Tokens must be equal."""
    if stored.shape != live.shape:
        return False
    if not stored.is_floating_point():
        return torch.equal(stored, live)
    stored = stored.double().reshape(len(stored), -1)
    live = live.double().reshape(len(live), -1)
    size = live.norm(dim=1) + (0.0 if are_states else _LOGIT_SIZE)
    tolerance = _ROUNDING.get(precision, _FULL_ROUNDING) * size
    return bool(((stored - live).norm(dim=1) <= tolerance).all())
