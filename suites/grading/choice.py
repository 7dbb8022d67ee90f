"""Score a ranking of candidates. The true one is column 0, and NaN pads the items that have fewer."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

Scores = Float[np.ndarray, "*batch item candidate"]

_TIE = 1e-5
_TYPICAL = 0.8  # a quantile
_LEAST_SHARED = 4  # items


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


def every_margin(scores: Scores) -> Scores:
    """Each candidate's score, less that of the best other one."""
    ordered = np.sort(np.nan_to_num(scores, nan=-np.inf), axis=-1)
    best = ordered[..., -1:]
    margins = scores - np.where(scores < best, best, ordered[..., -2:-1])
    return np.where(np.abs(margins) <= _TIE, 0.0, margins)


def typical_margin(scores: Scores) -> Float[np.ndarray, " *batch"]:
    """The size of a clear margin, over all items and candidates. It does not depend on which candidate is true.

    A mean would follow one wild item, and would sink where half are forgotten, which inflates the rest.
    """
    return np.nanquantile(np.abs(every_margin(scores)), _TYPICAL, axis=(-2, -1))


def graded(
    scores: Scores, priors: Float[np.ndarray, "item candidate"], least_scale: float | np.ndarray = 0.0
) -> Float[np.ndarray, "*batch item"]:
    """The true candidate's `tanh(margin / typical margin)`, less what a candidate drawn by the `priors` would get.

    So its expectation is 0 for any scores that know nothing of the item, whatever their spread or favourite.
    """
    scale = np.maximum(typical_margin(scores), np.maximum(least_scale, _TIE))
    grades = np.tanh(every_margin(scores) / scale[..., None, None])
    return grades[..., 0] - np.nansum(priors * grades, axis=-1)


def calibrated(
    scores: Float[np.ndarray, "item candidate"],
    names: Sequence[Sequence[str]],
    measure: Callable[[Scores], np.ndarray] = correct,
) -> np.ndarray:
    """The `measure`, after each candidate's mean score over the items is subtracted, which undoes a constant bias.

    It is NaN for an item with a candidate that too few items share to have such a mean.
    """
    counts = [len(texts) for texts in names]
    flat = scores[np.arange(max(counts)) < np.asarray(counts)[:, None]]
    _, kind, offered = np.unique([name for texts in names for name in texts], return_inverse=True, return_counts=True)
    means = np.bincount(kind, flat) / offered
    shared = np.nanmin(by_item(offered[kind], counts), axis=-1) >= _LEAST_SHARED
    return np.where(shared, measure(by_item(flat - means[kind], counts)), np.nan)
