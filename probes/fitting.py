"""What stands between a solver and an honest score: scaling, folds of whole groups, and the choice of penalty."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vestige.probes import solvers

FOLDS = 5
# Multiples of the width, which is a standardised item's squared length.
_PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)
_MOST_OUTPUTS = 128
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Scaler:
    """Gives each feature of each layer mean 0 and variance 1."""

    mean: Float[Tensor, "layer 1 width"]
    gain: Float[Tensor, "layer 1 width"]

    @classmethod
    def fit(cls, x: Float[Tensor, "layer item width"]) -> "Scaler":
        mean = x.mean(1, keepdim=True)
        return cls._of(mean, (x - mean).square_().mean(1, keepdim=True).sqrt())

    @classmethod
    def fit_blocks(cls, blocks: Callable[[], Iterable[Float[Tensor, "layer item width"]]]) -> "Scaler":
        """As `fit`, on items that are read a block at a time."""
        sums, counts = zip(*((x.sum(1, keepdim=True), x.shape[1]) for x in blocks()), strict=True)
        mean = torch.stack(sums).sum(0) / sum(counts)
        squares = torch.stack([(x - mean).square_().sum(1, keepdim=True) for x in blocks()]).sum(0)
        return cls._of(mean, (squares / sum(counts)).sqrt())

    @classmethod
    def _of(cls, mean: Tensor, spread: Tensor) -> "Scaler":
        # A feature that varies only by rounding is dropped. Scaled up, it could tell which batch an item was in.
        size = mean.abs()
        rounding = 32 * torch.finfo(mean.dtype).eps * torch.maximum(size, size.median(-1, keepdim=True).values)
        return cls(mean, torch.where(spread > rounding, 1 / spread, 0))

    def __call__(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item width"]:
        return (x - self.mean).mul_(self.gain)


def standardise(x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item width"]:
    return Scaler.fit(x)(x)


def centred(x: Float[Tensor, "item width"]) -> Float[Tensor, "item width"]:
    """A feature that varies only by rounding is 0."""
    scaler = Scaler.fit(x[None])
    return (x - scaler.mean[0]) * (scaler.gain[0] > 0)


def as_list(values: Any) -> list[Any]:
    """An array's entries become Python's own numbers and texts."""
    return values.tolist() if hasattr(values, "tolist") else list(values)


def encode(values: Any, n_items: int, what: str) -> Int[Tensor, " item"]:
    """Number the distinct values from the lowest, so that folds and resamples do not follow the order of the rows."""
    listed = as_list(values)
    if len(listed) != n_items:
        raise ValueError(f"{len(listed)} {what} for {n_items} items")
    if any(isinstance(value, list) for value in listed):
        raise ValueError(f"{what} must hold one value an item")
    codes, distinct = pd.factorize(pd.Series(listed, dtype=object))
    if (codes < 0).any():
        raise ValueError(f"{what}[{int(codes.argmin())}] is missing")
    try:
        order = sorted(range(len(distinct)), key=lambda code: distinct[code])
    except TypeError:  # values of several types, or of one that has no order
        order = sorted(range(len(distinct)), key=lambda code: repr(distinct[code]))
    return torch.tensor(np.argsort(order)[codes])


def held_out_folds(groups: Int[Tensor, " item"], n_folds: int, seed: int) -> list[Bool[Tensor, " item"]]:
    """Deal whole groups into folds of like size. Labels play no part, which keeps a permutation test exact."""
    sizes = groups.bincount().cpu().numpy()
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(sizes))
    loads = np.zeros(min(n_folds, len(shuffled)))
    fold_of = np.zeros(len(sizes), dtype=np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of[group] = loads.argmin()
        loads[fold_of[group]] += sizes[group]
    folds = torch.tensor(fold_of, device=groups.device)[groups]
    return [folds == fold for fold in range(len(loads))]


def penalty_grid(like: Tensor, width: int, penalties: Sequence[float] | None = None) -> Float[Tensor, " penalty"]:
    """The `penalties` or else the usual ones for this width, in the dtype and on the device of `like`."""
    if penalties is None:
        penalties = [width * multiple for multiple in _PENALTIES]
    return like.new_tensor(list(penalties))


def choose_penalty(
    spectrum: solvers.Spectrum,
    targets: Float[Tensor, "item problem output"],
    groups: Int[Tensor, " item"],
    penalties: Sequence[float] | None = None,
) -> Float[Tensor, "layer problem"]:
    """The ridge penalty with the least error on held-out groups of the training data."""
    n_layers, width = spectrum.mean.shape
    grid = penalty_grid(targets, width, penalties)
    if len(grid) == 1:
        return grid.expand(n_layers, targets.shape[1])
    if targets.shape[2] > _MOST_OUTPUTS:
        # Random sums of the outputs have nearly the same summed error, at a cost that does not grow with the classes.
        mixing = torch.randn(targets.shape[2], _MOST_OUTPUTS, generator=torch.Generator().manual_seed(0))
        targets = targets @ mixing.to(targets)
    return grid[solvers.held_out_errors(spectrum, targets, groups, grid).argmin(0)]


def tuned_ridge(
    x: Float[Tensor, "layer item width"], targets: Float[Tensor, "item problem output"], groups: Int[Tensor, " item"]
) -> solvers.Linear:
    spectrum = solvers.decompose(x)
    return solvers.ridge(spectrum, targets, choose_penalty(spectrum, targets, groups))


def chunks(count: int, values_each: int) -> list[slice]:
    """Runs of layers, or of problems, small enough that their working arrays stay in the tens of megabytes."""
    size = max(1, _CHUNK_VALUES // values_each)
    return [slice(start, start + size) for start in range(0, count, size)]
