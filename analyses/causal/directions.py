"""Concept directions: fit, compare, save, and read them as tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.head import unembed
from vestige.activations.loading.models import Source, load
from vestige.analyses.causal.direction_file import read_fields, write_fields
from vestige.probes import directions
from vestige.probes.fitting import chunks, encode, held_out_folds
from vestige.probes.inputs import layered, release, site_of, solving_device, without_sinks

_MOST_RANK = 8


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A direction, or a subspace, at each of `layers`. Make one with `vestige.direction` or `vestige.shift`.

    Attributes
    ----------
    basis
        Orthonormal axes. They are zero at a layer where the classes do not differ.
    readers
        They give a state's coordinates along those axes. They differ from `basis` for LEACE, and in a random control.
    centre
        The mean state, to which ablating with `keep_mean` returns.
    norms
        The distance between the classes' means, which is a natural strength to steer by.
    halves
        The bases from two disjoint halves of the data.
    layers
        The model's layers that it was fitted at, or None for a plain array.
    method
        That of `vestige.direction`, or "shift".
    site
        Where the activations were captured.
    """

    basis: Float[Tensor, "layer rank width"]
    readers: Float[Tensor, "layer rank width"]
    centre: Float[Tensor, "layer width"]
    norms: Float[Tensor, " layer"]
    halves: Float[Tensor, "2 layer rank width"]
    layers: tuple[int, ...] | None
    method: str
    site: str = "resid_post"

    @property
    def vectors(self) -> Float[Tensor, "layer width"]:
        """Unit vectors that point toward the higher label. Of a subspace, its first axis."""
        return self.basis[:, 0]

    @property
    def _names(self) -> list[int]:
        return list(self.layers or range(len(self.basis)))

    def __repr__(self) -> str:
        layers, rank, width = self.basis.shape
        return f"Direction({self.method}, rank {rank}, {layers} layers x {width}, {self.site})"

    def random(self, seed: int = 0) -> "Direction":
        """A control: it steers as far, and ablates as much of each state, but along random axes.

        Parameters
        ----------
        seed
            Seeds the axes.

        Returns
        -------
        Direction
        """
        noise = torch.randn(self.basis.mT.shape, generator=torch.Generator().manual_seed(seed))
        return replace(self, basis=torch.linalg.qr(noise).Q.mT * self.basis.any(-1, keepdim=True))

    def compare(self, other: "Direction") -> pd.DataFrame:
        """Set another direction beside this one, layer by layer.

        Two fits on the same items share those items' noise. So judge by `overlap`, the mean squared cosine between a
        half of this one and the other half of `other`, against `halves_overlap`, that between this one's own halves.

        Parameters
        ----------
        other
            A direction with the same layers and width.

        Returns
        -------
        DataFrame
            A row for each layer, with those two, the `cosine` of the first axes, the smallest and largest principal
            angles in degrees, and the `norm_kept` by `other`.
        """
        if self._names != other._names or self.basis.shape[-1] != other.basis.shape[-1]:
            raise ValueError(f"{self!r} and {other!r} must have the same layers and width")
        angles = directions.principal_cosines(self.basis, other.basis).arccos().rad2deg().numpy()
        across = sum(directions.overlap(self.halves[half], other.halves[1 - half]) for half in (0, 1)) / 2
        columns = {
            "cosine": np.where(np.isnan(angles[:, 0]), np.nan, (self.vectors * other.vectors).sum(-1)),
            "smallest_angle": np.fmin.reduce(angles, axis=1),
            "largest_angle": np.fmax.reduce(angles, axis=1),
            "norm_kept": (other.norms / self.norms).masked_fill(~self.vectors.any(-1), np.nan),
            "overlap": across,
            "halves_overlap": directions.overlap(self.halves[0], self.halves[1]),
        }
        return pd.DataFrame({"layer": self._names} | {name: np.asarray(v, float) for name, v in columns.items()})

    def tokens(self, model: Source, count: int = 10) -> pd.DataFrame:
        """Read the first axis as tokens, by the logit lens, which misses all that later blocks would make of it.

        Parameters
        ----------
        model
            The model whose final norm and head decode it.
        count
            The number of tokens in each list.

        Returns
        -------
        DataFrame
            A row for each layer, with the tokens that it most `promotes` and `demotes`.
        """
        model = load(model)
        step = self.vectors * self.norms[:, None] / 2
        gain = (unembed(model, self.centre + step) - unembed(model, self.centre - step))[:, : len(model.tokenizer)]

        def top(values: Tensor) -> list[list[str]]:
            best = values.topk(min(count, values.shape[1])).indices.tolist()
            return [
                [model.tokenizer.decode([token]) for token in row] if moved.any() else []
                for row, moved in zip(best, step, strict=True)
            ]

        return pd.DataFrame({"layer": self._names, "promotes": top(gain), "demotes": top(-gain)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which `vestige.open_direction` reads.

        Parameters
        ----------
        path
            The file. If one is there, it is replaced only if it holds a direction.
        """
        write_fields(path, vars(self))


def open_direction(path: str | os.PathLike[str]) -> Direction:
    """Open what `Direction.save` wrote.

    Parameters
    ----------
    path
        The safetensors file.

    Returns
    -------
    Direction

    Examples
    --------
    >>> refusal.save("refusal.safetensors")
    >>> vg.open_direction("refusal.safetensors")
    Direction(shift, rank 1, 1 layers x 64, resid_post)
    """
    return Direction(**read_fields(path))


def direction(
    acts: Any,
    labels: Any,
    *,
    method: directions.Method = "mean_difference",
    groups: Any = None,
    rank: int | None = None,
    layers: Sequence[int] | None = None,
    seed: int = 0,
) -> Direction:
    """Fit a direction, or a subspace, that tells the labels apart at each layer.

    Any two sets of texts have a direction between them. Only an intervention shows that the model uses it.

    Parameters
    ----------
    acts
        Activations, as for `sweep`. Rows that are attention sinks are left out.
    labels
        A class for each row.
    method
        "mean_difference", "logistic", "leace", or "pca", the uncentred principal axis of pairs' differences. Pairs are
        matched in order, within `groups` if there are any.
    groups
        A group for each row. The two halves of the data hold whole groups.
    rank
        With k classes it is k - 1, by default at most 8, except for LEACE, which needs them all to erase the concept.
    layers
        Names the layers of a plain array.
    seed
        Seeds the split into halves.

    Returns
    -------
    Direction

    References
    ----------
    LEACE is that of the package concept-erasure.

    Examples
    --------
    >>> vg.direction([[0.0, 1.0], [3.0, 1.0]], ["a", "b"]).vectors.abs()
    tensor([[1., 0.]])
    """
    if method not in directions.METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(directions.METHODS)}")
    if not hasattr(labels, "__len__"):
        labels = list(labels)
    x, names = layered(acts, len(labels))
    y = encode(labels, x.shape[1], "labels")
    most = int(y.max())
    if most < 1:
        raise ValueError("the labels hold only one class")
    highest_rank = x.shape[2] if method == "pca" else most
    if rank is not None and not 1 <= rank <= highest_rank:
        raise ValueError(f"rank {rank} is out of range for {most + 1} classes of width {x.shape[2]}")
    named = _named(x, names, layers)
    if rank is None:
        rank = most if method == "leace" else min(most, _MOST_RANK)
    if groups is None:
        # An item's place within its class: pairs then share a group, and each half gets its share of every class.
        groups = pd.Series(y.numpy()).groupby(y.numpy()).cumcount()
    group = encode(groups, len(y), "groups")
    kept = without_sinks(acts, x, y)
    if method == "pca":
        kept = _whole_pairs(kept, y, group)
    if len(y[kept].unique()) < 2:
        raise ValueError("apart from attention sinks, the labels hold only one class")
    return replace(_fitted(acts, x, y, group, kept, method, rank, seed), layers=named)


def _named(x: Tensor, captured: list[int] | None, given: Sequence[int] | None) -> tuple[int, ...] | None:
    if given is not None and len(given) != len(x):
        raise ValueError(f"{len(given)} layers named for activations with {len(x)}")
    layers = captured if given is None else given
    return tuple(layers) if layers else None


def _whole_pairs(kept: Tensor, y: Tensor, group: Tensor) -> Tensor:
    """An item whose partner is left out goes too."""
    table = pd.DataFrame({"kept": kept.numpy(), "label": y.numpy(), "group": group.numpy()})
    table["place"] = table.groupby(["group", "label"]).cumcount()
    return torch.tensor(table.groupby(["group", "place"])["kept"].transform("all").to_numpy())


def _fitted(
    acts: Any, x: Tensor, y: Tensor, group: Tensor, kept: Tensor, method: directions.Method, rank: int, seed: int
) -> Direction:
    """On the rows that are `kept`, and on each half of their groups."""
    place = solving_device(acts, x)

    def fit(rows: Tensor) -> directions.Subspace:
        classes = y[rows].unique(return_inverse=True)[1]
        parts = []
        for chunk in chunks(len(x), x[0].numel()):
            fitted = directions.fit(x[chunk, rows].to(place), classes.to(place), group[rows].to(place), method, rank)
            parts.append([part.cpu() for part in vars(fitted).values()])
            release(acts)
        return directions.Subspace(*map(torch.cat, zip(*parts, strict=True)))

    whole = fit(kept)
    halves = torch.zeros(2, *whole.basis.shape)
    folds = held_out_folds(group, 2, seed) if group.max() else []
    least_groups = 2 if method == "logistic" else 1
    for half, fold in enumerate(folds):
        rows = fold & kept
        if len(y[rows].unique()) > 1 and len(group[rows].unique()) >= least_groups:
            halves[half] = fit(rows).basis
    return Direction(**vars(whole), halves=halves, layers=None, method=method, site=site_of(acts))


def shift(before: Any, after: Any, *, groups: Any = None, layers: Sequence[int] | None = None) -> Direction:
    """The mean change between two models' activations on the same texts, with its length in `norms`.

    It holds all that changed on those texts, whether or not that hides anything.

    Parameters
    ----------
    before, after
        The two models' activations, as for `sweep`. Rows that are attention sinks in `before` are left out of both.
    groups
        A group for each text. The two halves of the data hold whole groups.
    layers
        Names the layers of plain arrays.

    Returns
    -------
    Direction
        Its `centre` is the mean of `before`, to which ablating with `keep_mean` returns.

    Examples
    --------
    >>> added = vg.shift(vg.capture(original, forget["prompt"]), vg.capture(unlearned, forget["prompt"]))
    >>> added.tokens(unlearned, 1)["promotes"][2]
    ['sorry']
    """
    old, names = layered(before)
    new, other_names = layered(after)
    if old.shape != new.shape or names != other_names:
        raise ValueError("`before` and `after` must be of the same texts and layers")
    n_items = old.shape[1]
    named = _named(old, names, layers)
    both = torch.cat([old, new], dim=1)
    is_after = torch.arange(2).repeat_interleave(n_items)
    kept = without_sinks(before, old, is_after[:n_items])
    paired = encode(range(n_items) if groups is None else groups, n_items, "groups").repeat(2)
    fitted = _fitted(both, both, is_after, paired, kept.repeat(2), "mean_difference", rank=1, seed=0)
    centre = old[:, kept].mean(1).float().cpu()
    return replace(fitted, centre=centre, layers=named, method="shift", site=site_of(before))
