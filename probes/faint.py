"""Do states go with their targets in any direction, and how large a trace could that test have missed?

A probe must first learn its directions, so it misses a trace that few items hold. This test learns none. It asks
whether items of different groups that have like targets also have like states. Its power is measured by planting: a
share of the groups get the original's states, and the other groups' targets get random signs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

States = Float[Tensor, "item width"]
Pairs = Float[Tensor, "item item"]

# A direction counts most if it holds about this share of the variance, so that neither loud nor faint ones drown it.
_BANDS = (0.002, 0.03, 1.0)
_KERNELS = [(axes, band) for axes in ("features", "principal") for band in _BANDS]
_SHARES = (0.0, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0)
_TRIAL_SHARE = 0.25
_FLIPS = 1000
_TRIALS = 3  # choices of the planted groups, to choose a layer and a kernel
_DRAWS = 16  # the same, for the bound
_FLIPS_A_DRAW = 16


@dataclass(frozen=True)
class FaintTest:
    """All states are centred. `alike` has the products of the items' centred targets, and 0 within a group."""

    original: Float[Tensor, "layer item width"]
    alike: Pairs
    groups: Int[Tensor, " item"]
    seed: int

    @classmethod
    def of(cls, original: Tensor, targets: Float[Tensor, "item output"], groups: Tensor, seed: int) -> "FaintTest":
        numbered = groups.unique(return_inverse=True)[1]
        alike = (targets @ targets.T).float() * (numbered[:, None] != numbered)
        return cls(torch.stack([_unit(layer) for layer in original]), alike, numbered, seed)

    def flipped(self, states: Float[Tensor, "layer item width"]) -> Float[np.ndarray, " flip"]:
        """The largest z over layers and kernels: first as it is, and then with whole groups' signs flipped."""
        signs = self._signs(_FLIPS, torch.Generator().manual_seed(self.seed))
        signs[0] = 1
        return torch.cat([self._z(_unit(layer), signs) for layer in states]).amax(0).numpy()

    def bound(self, states: Float[Tensor, "layer item width"], confidence: float) -> float:
        """The least share of the groups that, if planted, would give a higher z than these states do.

        It would do so with this `confidence`, at the layer and with the kernel that find a planted trace best.
        """
        layers = [_unit(layer) for layer in states]
        trial = max(2, round(_TRIAL_SHARE * self._n_groups))
        power = torch.stack([self._planted(x, layer, trial, _TRIALS).mean(1) for layer, x in enumerate(layers)])
        layer, kernel = divmod(int(power.argmax()), len(_KERNELS))
        x = layers[layer]
        observed = self._z(x, torch.ones(1, len(x)), kernel).item()
        tried = []
        for count in sorted({round(share * self._n_groups) for share in _SHARES}):
            low = self._planted(x, layer, count, _DRAWS, kernel).quantile(1 - confidence).item()
            tried.append((low, count / self._n_groups))
            if low > observed:
                lows, shares = np.array(tried[-2:]).T
                return float(np.interp(observed, lows, shares))
        return 1.0

    @cached_property
    def _n_groups(self) -> int:
        return int(self.groups.max()) + 1

    def _signs(self, count: int, generator: torch.Generator) -> Float[Tensor, "flip item"]:
        return (torch.randint(2, (count, self._n_groups), generator=generator) * 2.0 - 1)[:, self.groups]

    def _planted(
        self, x: States, layer: int, count: int, draws: int, kernel: int | None = None
    ) -> Float[Tensor, "kernel draw"]:
        """The z when `count` groups have the original's states, and the others' signs are flipped at random."""
        generator = torch.Generator().manual_seed(self.seed + draws)
        by_draw = []
        for _ in range(draws):
            kept = (torch.randperm(self._n_groups, generator=generator) < count)[self.groups]
            signs = self._signs(_FLIPS_A_DRAW, generator).masked_fill(kept, 1.0)
            by_draw.append(self._z(torch.where(kept[:, None], self.original[layer], x), signs, kernel))
        return torch.cat(by_draw, dim=1)

    def _z(self, x: States, signs: Tensor, kernel: int | None = None) -> Float[Tensor, "kernel flip"]:
        """The sum over pairs of their likeness in states times that in targets, over its spread under no trace."""
        by_kernel = []
        kernels = _KERNELS if kernel is None else [_KERNELS[kernel]]
        for likeness in _likeness(x, kernels):
            products = likeness * self.alike
            spread = (2 * products.square().sum()).sqrt().clamp(min=1e-20)
            by_kernel.append(((signs @ products) * signs).sum(1) / spread)
        return torch.stack(by_kernel)


def p_value(flipped: Float[np.ndarray, "test flip"]) -> float:
    """Of the largest z in several tests with the same groups and seed."""
    largest = flipped.max(0)
    return float((largest >= largest[0] - 1e-6).mean())


def _unit(x: States) -> States:
    """With a mean squared length of 1."""
    x = x.float().cpu()
    return x / x.square().sum(1).mean().sqrt().clamp(min=1e-20)


def _likeness(x: States, kernels: list[tuple[str, float]]) -> Iterator[Pairs]:
    coordinates = {"features": x}
    if any(axes == "principal" for axes, _ in kernels):
        coordinates["principal"] = _principal(x)
    for axes, band in kernels:
        weighted = coordinates[axes] / (coordinates[axes].square().mean(0) + band)
        yield weighted @ weighted.T


def _principal(x: States) -> States:
    if x.shape[1] <= len(x):
        return x @ torch.linalg.eigh((x.T @ x).double()).eigenvectors.float()
    variances, coordinates = torch.linalg.eigh((x @ x.T).double())
    return (coordinates * variances.clamp(min=0).sqrt()).float()
