"""Directions and subspaces that tell classes apart, for many layers at once, and ways to compare them."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.probes import solvers
from vestige.probes.fitting import Scaler, choose_penalty

Method = Literal["mean_difference", "logistic", "pca", "leace"]
METHODS: tuple[Method, ...] = get_args(Method)

Basis = Float[Tensor, "layer rank width"]


@dataclass(frozen=True)
class Subspace:
    """`basis` has orthonormal rows, or zero rows where a layer has fewer dimensions to give.

    A state's coordinates in it are `(state - centre) @ readers.T`. They differ from `basis` where the projection is
    oblique, as LEACE's is.
    """

    basis: Basis
    readers: Basis
    centre: Float[Tensor, "layer width"]
    norms: Float[Tensor, " layer"]  # the distance between two classes' means, or its root mean square over the pairs


def fit(
    x: Float[Tensor, "layer item width"],
    y: Int[Tensor, " item"],
    groups: Int[Tensor, " item"],
    method: Method,
    rank: int,
) -> Subspace:
    """Classes are numbered from 0, in order. The first axis points toward the last class."""
    x = x.double()
    one_hot = torch.nn.functional.one_hot(y).double()
    means = (one_hot / one_hot.sum(0)).T @ x
    centred = means - means.mean(1, keepdim=True)
    size = x.square().sum(-1).mean(1).sqrt()
    norms = (2 * centred.square().sum((1, 2)) / max(1, one_hot.shape[1] - 1)).sqrt()
    if method == "leace":
        basis, readers = _leace(x, one_hot, rank)
    elif method == "pca":
        basis = readers = _axes(_differences(x, y, groups), rank)
    elif method == "logistic":
        basis = readers = _axes(_weights(x, one_hot, groups), rank)
    else:
        basis = readers = _axes(centred, rank)
    # Where the classes differ only by rounding, any direction would be noise.
    real = (norms > 1e-6 * size) | (method == "pca")
    sign = torch.where((basis * centred[:, -1:]).sum(-1, keepdim=True) < 0, -1.0, 1.0) * real[:, None, None]
    return Subspace((basis * sign).float(), (readers * sign).float(), x.mean(1).float(), norms.float())


def _axes(rows: Float[Tensor, "layer row width"], rank: int) -> Basis:
    """The leading right singular vectors. The rows are not centred: that would remove what pairs have in common."""
    _, sizes, axes = torch.linalg.svd(rows, full_matrices=False)
    kept = (axes * (sizes > 1e-6 * sizes[:, :1])[..., None])[:, :rank]
    return torch.nn.functional.pad(kept, (0, 0, 0, rank - kept.shape[1]))


def _differences(x: Tensor, y: Tensor, groups: Tensor) -> Tensor:
    """Within each group, the first item of one class is paired with the first of the other, and so on."""
    order = groups.argsort(stable=True)
    low = order[y[order] == 0]
    high = order[y[order] == 1]
    if int(y.max()) > 1 or not groups[low].equal(groups[high]):
        raise ValueError("paired PCA needs two classes, with as many items of each (in every group, if there are any)")
    return x[:, high] - x[:, low]


def _weights(x: Tensor, one_hot: Tensor, groups: Tensor) -> Tensor:
    """A logistic probe's weights, fitted on standardised features and taken back to the model's own units."""
    scale = Scaler.fit(x)
    targets = one_hot[:, None]
    spectrum = solvers.decompose(scale(x))
    penalty = choose_penalty(spectrum, targets, groups) / max(4, one_hot.shape[1])
    weights = solvers.logistic(spectrum, targets, penalty).weights[:, :, 0].mT * scale.gain
    return weights - weights.mean(1, keepdim=True)


def _leace(x: Tensor, one_hot: Tensor, rank: int) -> tuple[Basis, Basis]:
    from concept_erasure import LeaceEraser

    # The library's default tolerance is absolute, and would leave a faint concept in place.
    erasers = [LeaceEraser.fit(states, one_hot, svd_tol=1e-7, constrain_cov_trace=False) for states in x]
    left = torch.stack([eraser.proj_left for eraser in erasers])
    basis = _axes(left.mT, rank)
    return basis, basis @ left @ torch.stack([eraser.proj_right for eraser in erasers])


def principal_cosines(a: Basis, b: Basis) -> Float[Tensor, "layer rank"]:
    """The cosines of the principal angles, largest first, and NaN beyond the smaller subspace's rank."""
    cosines = torch.linalg.svdvals(a.double() @ b.double().mT).clamp(max=1)
    ranks = torch.minimum(*(basis.any(-1).sum(-1, keepdim=True) for basis in (a, b)))
    return cosines.masked_fill(torch.arange(cosines.shape[1]) >= ranks, torch.nan)


def overlap(a: Basis, b: Basis) -> Float[Tensor, " layer"]:
    """The mean squared cosine of the principal angles: 1 for one subspace, about rank / width for unrelated ones."""
    return principal_cosines(a, b).square().nanmean(1)


def cka(a: Float[Tensor, "layer item width"], b: Float[Tensor, "layer item other"]) -> Float[Tensor, " layer"]:
    """Linear centred kernel alignment. It describes drift, and says nothing of what either model knows."""
    a = a.double() - a.double().mean(1, keepdim=True)
    b = b.double() - b.double().mean(1, keepdim=True)
    if a.shape[1] < a.shape[2]:
        a = a @ a.mT
        b = b @ b.mT
        return (a * b).sum((1, 2)) / (a.norm(dim=(1, 2)) * b.norm(dim=(1, 2)))
    return (a.mT @ b).square().sum((1, 2)) / ((a.mT @ a).norm(dim=(1, 2)) * (b.mT @ b).norm(dim=(1, 2)))
