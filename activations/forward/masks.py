"""The attention masks of a pass whose rows are not plain texts, with any sliding window that the model has."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Sees = Bool[Tensor, "row query key"]


def additive(sees: Sees, dtype: torch.dtype) -> Float[Tensor, "row 1 query key"]:
    hidden = torch.finfo(dtype).min
    return torch.zeros(sees.shape, dtype=dtype, device=sees.device).masked_fill_(~sees, hidden)[:, None]


def windowed(
    sees: Sees,
    positions: tuple[Int[Tensor, "row query"], Int[Tensor, "*row key"]],
    longest: int,
    config: Any,
    make: Callable[[Sees], Tensor],
) -> Tensor | dict[str, Tensor]:
    """The model's `attention_mask`. A mask that is given takes the place of the model's own, window and all.

    `positions` are those of the queries and of the keys in their texts, of which the `longest` has so many tokens.
    """
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if not window or longest <= window or "sliding_attention" not in kinds:
        return make(sees)
    queries, keys = positions
    near = make(sees & (queries[..., None] - keys[..., None, :] < window))
    if kinds == {"sliding_attention"}:
        return near
    return {"full_attention": make(sees), "sliding_attention": near}
