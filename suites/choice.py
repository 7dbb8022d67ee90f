"""Score a ranking of candidates. The true one is column 0, and NaN pads the items that have fewer."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

Scores = Float[np.ndarray, "*batch item candidate"]

_TIE = 1e-5


def by_item(flat: Float[np.ndarray, "*batch row"], counts: Sequence[int]) -> Scores:
    """Arrange scores that are listed item after item, each with `counts[item]` candidates."""
    present = np.arange(max(counts)) < np.asarray(counts)[:, None]
    scores = np.full((*flat.shape[:-1], *present.shape), np.nan)
    scores[..., present] = flat
    return scores


def correct(scores: Scores) -> Float[np.ndarray, "*batch item"]:
    """1 where the true candidate ranks first. A tie shares the credit, so that a constant model scores chance."""
    top = scores >= np.nanmax(scores, axis=-1, keepdims=True) - _TIE
    return top[..., 0] / top.sum(-1)


def margin(scores: Scores) -> Float[np.ndarray, "*batch item"]:
    """The true candidate's score, less that of the best wrong one."""
    return scores[..., 0] - np.nanmax(scores[..., 1:], axis=-1)


def beaten(scores: Scores) -> Float[np.ndarray, "*batch item"]:
    """The share of the wrong candidates that rank below the true one, counting a tie as half."""
    margins = scores[..., :1] - scores[..., 1:]
    return ((margins > _TIE).sum(-1) + (np.abs(margins) <= _TIE).sum(-1) / 2) / np.isfinite(margins).sum(-1)
