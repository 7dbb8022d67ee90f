"""Concept directions: fit, compare, save, and read them as tokens."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vestige.activations.files.atomic import replacing
from vestige.activations.forward.head import unembed
from vestige.activations.loading.models import Source, load
from vestige.probes import directions
from vestige.probes.fitting import chunks, encode, held_out_folds
from vestige.probes.inputs import layered, release, site_of, solving_device, without_sinks

_FORMAT = "vestige-direction"
_VERSION = 1
_TENSORS = ("basis", "readers", "centre", "norms", "halves")
_MOST_RANK = 8


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """A direction, or a subspace, at each of `layers`. Make one with `vestige.direction` or `vestige.shift`.

    `basis` is orthonormal, and zero at a layer where the classes do not differ. `norms` is the distance between the
    classes' means, a natural strength to steer by. `halves` holds the bases from two disjoint halves of the data.
    `layers` is None if it was fitted on a plain array.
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
        """A control: it steers as far, and ablates as much of each state, but along random axes."""
        noise = torch.randn(self.basis.mT.shape, generator=torch.Generator().manual_seed(seed))
        return replace(self, basis=torch.linalg.qr(noise).Q.mT * self.basis.any(-1, keepdim=True))

    def compare(self, other: "Direction") -> pd.DataFrame:
        """A row a layer: the `cosine` of the first axes, the principal angles in degrees, and `norm_kept` by `other`.

        Two fits on the same items share those items' noise. So judge by `overlap`, the mean squared cosine between a
        half of this one and the other half of `other`, against `halves_overlap`, that between this one's own halves.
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
        """A row a layer: the tokens that its first axis most `promotes` and `demotes`, by logit lens."""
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
        """Write a safetensors file, which `vestige.open_direction` reads. It replaces only another direction."""
        if os.path.lexists(path) and not _is_direction(path):
            raise FileExistsError(f"{path} exists, and holds no Vestige direction: move it, or choose another name")
        about = {
            "format": _FORMAT,
            "version": _VERSION,
            "layers": self.layers,
            "method": self.method,
            "site": self.site,
        }
        tensors = {name: getattr(self, name).cpu().contiguous().clone() for name in _TENSORS}
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(save(tensors, {name: json.dumps(value) for name, value in about.items()}))


def _is_direction(path: str | os.PathLike[str]) -> bool:
    try:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).get("format") == json.dumps(_FORMAT) and set(file.keys()) == set(_TENSORS)
    except (SafetensorError, OSError):
        return False


def open_direction(path: str | os.PathLike[str]) -> Direction:
    """Open what `Direction.save` wrote.

    >>> refusal.save("refusal.safetensors")
    >>> vg.open_direction("refusal.safetensors")
    Direction(shift, rank 1, 1 layers x 64, resid_post)
    """
    try:
        with safe_open(path, framework="pt") as file:
            about = file.metadata() or {}
            if about.get("format") != json.dumps(_FORMAT):
                raise ValueError(f"{path} holds no Vestige direction")
            if about["version"] != json.dumps(_VERSION):
                raise ValueError(f"{path} has format version {about['version']}: upgrade Vestige")
            tensors = {name: file.get_tensor(name).clone() for name in _TENSORS}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    layers, method, site = (json.loads(about[name]) for name in ("layers", "method", "site"))
    return Direction(**tensors, layers=None if layers is None else tuple(layers), method=method, site=site)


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
    """Fit a direction at each layer of `acts`: which is as for `sweep`. `layers` names those of a plain array.

    `method` is "mean_difference", "logistic", "leace", or "pca", the uncentred principal axis of pairs' differences.
    Pairs are matched in order, within `groups` if there are any. With k classes the result is a subspace of `rank`
    k - 1, by default at most 8, except for LEACE, which needs them all to erase the concept. Rows that are attention
    sinks are left out.

    Any two sets of texts have a direction between them. Only an intervention shows that the model uses it.

    >>> vg.direction([[0.0, 1.0], [3.0, 1.0]], ["a", "b"]).vectors.abs()
    tensor([[1., 0.]])
    """
    if method not in directions.METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(directions.METHODS)}")
    labels = labels if hasattr(labels, "__len__") else list(labels)
    x, names = layered(acts, len(labels))
    y = encode(labels, x.shape[1], "labels")
    if (most := int(y.max())) < 1:
        raise ValueError("the labels hold only one class")
    if rank is not None and not 1 <= rank <= (x.shape[2] if method == "pca" else most):
        raise ValueError(f"rank {rank} is out of range for {most + 1} classes of width {x.shape[2]}")
    named = _named(x, names, layers)
    rank = rank or (most if method == "leace" else min(most, _MOST_RANK))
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


def _named(x: Tensor, own: list[int] | None, given: Sequence[int] | None) -> tuple[int, ...] | None:
    if given is not None and len(given) != len(x):
        raise ValueError(f"{len(given)} layers named for activations with {len(x)}")
    return tuple((own if given is None else given) or ()) or None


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
            found = directions.fit(x[chunk, rows].to(place), classes.to(place), group[rows].to(place), method, rank)
            parts.append([part.cpu() for part in vars(found).values()])
            release(acts)
        return directions.Subspace(*map(torch.cat, zip(*parts, strict=True)))

    whole = fit(kept)
    halves = torch.zeros(2, *whole.basis.shape)
    for half, fold in enumerate(held_out_folds(group, 2, seed) if group.max() else []):
        rows = fold & kept
        if len(y[rows].unique()) > 1 and (method != "logistic" or len(group[rows].unique()) > 1):
            halves[half] = fit(rows).basis
    return Direction(**vars(whole), halves=halves, layers=None, method=method, site=site_of(acts))


def shift(before: Any, after: Any, *, groups: Any = None, layers: Sequence[int] | None = None) -> Direction:
    """The mean change between two models' activations on the same texts, with its length in `norms`.

    Its `centre` is the mean of `before`, to which ablating with `keep_mean` returns. Rows that are attention sinks
    in `before` are left out of both.

    >>> added = vg.shift(vg.capture(original, forget["prompt"]), vg.capture(unlearned, forget["prompt"]))
    >>> added.tokens(unlearned, 1)["promotes"][2]
    ['sorry']
    """
    (old, names) = layered(before)
    (new, other_names) = layered(after)
    if old.shape != new.shape or names != other_names:
        raise ValueError("`before` and `after` must be of the same texts and layers")
    n_items = old.shape[1]
    named = _named(old, names, layers)
    both = torch.cat([old, new], dim=1)
    is_after = torch.arange(2).repeat_interleave(n_items)
    kept = without_sinks(before, old, is_after[:n_items])
    paired = encode(range(n_items) if groups is None else groups, n_items, "groups").repeat(2)
    found = _fitted(both, both, is_after, paired, kept.repeat(2), "mean_difference", rank=1, seed=0)
    return replace(found, centre=old[:, kept].mean(1).float().cpu(), layers=named, method="shift", site=site_of(before))
