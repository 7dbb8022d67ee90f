"""What stands between a solver and an honest score: scaling, folds of whole groups, and the choice of penalty."""

from collections.abc import Iterator, Sequence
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
_CHUNK_VALUES = 1 << 23


@dataclass(frozen=True)
class Scaler:
    """Gives each feature of each layer mean 0 and variance 1."""

    mean: Float[Tensor, "layer 1 width"]
    gain: Float[Tensor, "layer 1 width"]

    @classmethod
    def fit(cls, x: Float[Tensor, "layer item width"]) -> "Scaler":
        mean = x.mean(1, keepdim=True)
        spread = (x - mean).square().mean(1, keepdim=True).sqrt()
        # A feature that varies only by rounding is dropped. Scaled up, it could tell which batch an item was in.
        size = mean.abs()
        rounding = 32 * torch.finfo(x.dtype).eps * torch.maximum(size, size.median(-1, keepdim=True).values)
        return cls(mean, torch.where(spread > rounding, 1 / spread, 0))

    def __call__(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item width"]:
        return (x - self.mean) * self.gain


def standardise(x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item width"]:
    return Scaler.fit(x)(x)


def encode(values: Any, n_items: int, what: str, ordered: bool = False) -> Int[Tensor, " item"]:
    """Number the distinct values from 0, in order of first appearance, or from the lowest if `ordered`."""
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    if len(listed) != n_items:
        raise ValueError(f"{len(listed)} {what} for {n_items} items")
    if any(isinstance(value, list) for value in listed):
        raise ValueError(f"{what} must hold one value an item")
    codes = pd.factorize(pd.Series(listed, dtype=object), sort=ordered)[0]
    if (codes < 0).any():
        raise ValueError(f"{what}[{int(codes.argmin())}] is missing")
    return torch.tensor(codes)


def held_out_folds(groups: Int[Tensor, " item"], n_folds: int, seed: int) -> list[Bool[Tensor, " item"]]:
    """Deal whole groups into folds of like size. Labels play no part, which keeps a permutation test exact."""
    sizes = groups.bincount().cpu().numpy()
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(sizes))
    loads, fold_of = np.zeros(min(n_folds, len(shuffled))), np.zeros(len(sizes), dtype=np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of[group] = loads.argmin()
        loads[fold_of[group]] += sizes[group]
    folds = torch.tensor(fold_of, device=groups.device)[groups]
    return [folds == fold for fold in range(len(loads))]


def choose_penalty(
    spectrum: solvers.Spectrum,
    targets: Float[Tensor, "item problem output"],
    groups: Int[Tensor, " item"],
    penalties: Sequence[float] | None = None,
) -> Float[Tensor, "layer problem"]:
    """The ridge penalty with the least error on held-out groups of the training data."""
    n_layers, width = spectrum.mean.shape
    grid = targets.new_tensor([width * p for p in _PENALTIES] if penalties is None else list(penalties))
    if len(grid) == 1:
        return grid.expand(n_layers, targets.shape[1])
    return grid[solvers.held_out_errors(spectrum, targets, groups, grid).argmin(0)]


def tuned_ridge(
    x: Float[Tensor, "layer item width"], targets: Float[Tensor, "item problem output"], groups: Int[Tensor, " item"]
) -> solvers.Linear:
    spectrum = solvers.decompose(x)
    return solvers.ridge(spectrum, targets, choose_penalty(spectrum, targets, groups))


def layer_chunks(n_layers: int, values_a_layer: int) -> Iterator[slice]:
    """Runs of layers small enough that their working arrays stay in the tens of megabytes."""
    size = max(1, _CHUNK_VALUES // values_a_layer)
    return (slice(start, start + size) for start in range(0, n_layers, size))
