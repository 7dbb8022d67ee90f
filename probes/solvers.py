"""Linear fits for many layers at once. Every fit has an intercept, which is never penalised.

A `problem` is one set of targets, such as one shuffle of the labels. All problems and penalties of a layer share one
eigendecomposition, and the work stays in the inputs' dtype and on their device.
"""

import warnings
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float, Int
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor


@dataclass(frozen=True)
class Linear:
    weights: Float[Tensor, "layer width problem output"]
    bias: Float[Tensor, "layer problem output"]

    def __call__(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item problem output"]:
        return _times(x, self.weights) + self.bias[:, None]


@dataclass(frozen=True)
class Spectrum:
    """Centred data in its principal axes: `x - mean = coordinates @ axes.T`, with orthogonal columns in both."""

    mean: Float[Tensor, "layer width"]
    axes: Float[Tensor, "layer width rank"]
    coordinates: Float[Tensor, "layer item rank"]
    eigenvalues: Float[Tensor, "layer rank"]

    def linear(self, coefficients: Float[Tensor, "layer rank problem output"], bias: Tensor) -> Linear:
        weights = _times(self.axes, coefficients)
        return Linear(weights, bias - _times(self.mean[:, None], weights)[:, 0])


def decompose(x: Float[Tensor, "layer item width"]) -> Spectrum:
    """Decompose the smaller Gram matrix: that of the items (the dual form) when they are fewer than the width."""
    mean = x.mean(1)
    centred = x - mean[:, None]
    dual = x.shape[1] < x.shape[2]
    gram = centred @ centred.mT if dual else centred.mT @ centred
    # In float32, LAPACK can fail to converge on the repeated zero eigenvalues that duplicate items give.
    eigenvalues, vectors = (part.to(x.dtype) for part in torch.linalg.eigh(gram.double()))
    if not dual:
        return Spectrum(mean, vectors, centred @ vectors, eigenvalues.clamp(min=0))
    real = eigenvalues > eigenvalues[:, -1:] * torch.finfo(x.dtype).eps
    eigenvalues = eigenvalues * real
    lengths = eigenvalues.sqrt()[:, None]
    axes = centred.mT @ (vectors * torch.where(real[:, None], 1 / lengths, 0))
    return Spectrum(mean, axes, vectors * lengths, eigenvalues)


def ridge(
    spectrum: Spectrum, targets: Float[Tensor, "item problem output"], penalty: Float[Tensor, "layer problem"]
) -> Linear:
    """Minimise `|targets - x w - b|^2 + penalty |w|^2`, as scikit-learn's `Ridge(alpha=penalty)` does."""
    mean = targets.mean(0)
    projected = _times(spectrum.coordinates.mT, (targets - mean)[None])
    return spectrum.linear(projected / (spectrum.eigenvalues[:, :, None] + penalty[:, None])[..., None], mean)


def held_out_errors(
    spectrum: Spectrum,
    targets: Float[Tensor, "item problem output"],
    groups: Int[Tensor, " item"],
    penalties: Float[Tensor, " penalty"],
) -> Float[Tensor, "penalty layer problem"]:
    """Ridge's squared error on each group when it is fitted without that group, summed. Exact, and with no refit.

    With the hat matrix `H = A A'`, a group's held-out residuals are `(I - H_gg)^-1` times its ordinary ones.
    """
    n_layers, n_items, _ = spectrum.coordinates.shape
    flat = rearrange(targets - targets.mean(0), "item problem output -> item (problem output)")
    projected = spectrum.coordinates.mT @ flat
    order, sizes = groups.argsort(stable=True), groups.bincount()
    blocks = [order[sizes[groups[order]] == size].view(-1, size) for size in sizes[sizes > 0].unique().tolist()]
    intercept = flat.new_full((n_layers, n_items, 1), n_items**-0.5)
    errors = flat.new_zeros(len(penalties), n_layers, flat.shape[1])
    for error, penalty in zip(errors, penalties, strict=True):
        shrink = (spectrum.eigenvalues + penalty).rsqrt()
        scaled = spectrum.coordinates * shrink[:, None]
        residuals = flat - scaled @ (projected * shrink[..., None])
        root = torch.cat([scaled, intercept], dim=-1)
        for members in blocks:
            error += _held_out(root[:, members], residuals[:, members]).square().sum((1, 2))
    return errors.unflatten(-1, targets.shape[1:]).sum(-1)


def _held_out(root: Tensor, residuals: Tensor) -> Tensor:
    size, rank = root.shape[-2:]
    identity = torch.eye(min(size, rank), dtype=root.dtype, device=root.device)
    if size == 1:
        return residuals / (1 - root.square().sum(-1, keepdim=True))
    if size <= rank:
        return torch.linalg.inv(identity - root @ root.mT) @ residuals
    return residuals + root @ torch.linalg.solve(identity - root.mT @ root, root.mT @ residuals)  # Woodbury


def logistic(
    spectrum: Spectrum,
    one_hot: Float[Tensor, "item problem output"],
    penalty: Float[Tensor, "layer problem"],
    tolerance: float = 1e-4,
    max_steps: int = 5000,
) -> Linear:
    """Minimise `summed cross-entropy + penalty |w|^2 / 2`, as scikit-learn's `LogisticRegression(C=1/penalty)` does.

    There is a score a class. With two, scikit-learn's single score is their difference. The method is conjugate
    gradients, preconditioned by the Hessian at zero, until the mean loss's gradient is under `tolerance`.
    """
    n_items, n_problems, n_classes = one_hot.shape
    z = torch.nn.functional.pad(spectrum.coordinates, (0, 1), value=1.0)
    # Two scores of -w/2 and w/2 have half of w's squared norm.
    decay = (penalty * (2 if n_classes == 2 else 1))[:, None, :, None].repeat(1, z.shape[-1], 1, 1)
    decay[:, -1] = 0
    curvature = z.square().sum(1)[..., None, None] / n_classes + decay
    tiny = torch.finfo(z.dtype).tiny
    w = z.new_zeros(len(z), z.shape[-1], n_problems, n_classes)
    scores = z.new_zeros(len(z), n_items, n_problems, n_classes)
    direction, previous, previous_size = torch.zeros_like(w), torch.zeros_like(w), _dot(w, w) + torch.inf
    for _ in range(max_steps):
        gradient = _times(z.mT, _softmax(scores) - one_hot) + decay * w
        active = gradient.abs().amax((1, 3), keepdim=True) > tolerance * n_items
        if not active.any():
            break
        descent = gradient / curvature
        direction = (_dot(descent, gradient - previous) / previous_size).clamp(min=0) * direction - descent
        direction = torch.where(_dot(direction, gradient) < 0, direction, -descent) * active
        previous, previous_size = gradient, _dot(descent, gradient).clamp(min=tiny)
        change = _times(z, direction)
        step = _line_search(scores, change, one_hot, _dot(decay * w, direction), _dot(decay * direction, direction))
        w, scores = w + step * direction, scores + step * change
    else:
        warnings.warn(f"the logistic probe did not converge in {max_steps} steps", ConvergenceWarning, stacklevel=2)
    return spectrum.linear(w[:, :-1], w[:, -1])


def _line_search(scores: Tensor, change: Tensor, one_hot: Tensor, slope: Tensor, bend: Tensor) -> Tensor:
    """Newton's method on each problem's step length, kept inside a bracket. The penalty adds `slope` and `bend`."""
    step, low, high = torch.zeros_like(slope), torch.zeros_like(slope), torch.full_like(slope, torch.inf)
    slope, initial = slope - _dot(one_hot, change), None
    for _ in range(30):
        weighted = _softmax(scores + step * change) * change
        expected = weighted.sum(-1, keepdim=True)
        first = expected.sum(1, keepdim=True) + slope + step * bend
        initial = first.abs() if initial is None else initial
        done = first.abs() <= 0.1 * initial
        if done.all():
            break
        second = _dot(weighted, change) - _dot(expected, expected) + bend
        low, high = torch.where(first < 0, step, low), torch.where(first > 0, step, high)
        newton = step - first / second
        fallback = torch.where(high.isinf(), 2 * low + 1, (low + high) / 2)
        step = torch.where(done, step, torch.where((low < newton) & (newton < high), newton, fallback))
    return step


def mass_mean(x: Float[Tensor, "layer item width"], one_hot: Float[Tensor, "item problem output"]) -> Linear:
    """Score by nearness to each class's mean. With two classes, the direction is the difference of the means."""
    mean = x.mean(1, keepdim=True)
    centres = _times((x - mean).mT, (one_hot / one_hot.sum(0).clamp(min=1))[None])
    return Linear(centres, -centres.square().sum(1) / 2 - _times(mean, centres)[:, 0])


def _softmax(scores: Tensor) -> Tensor:
    # torch's softmax is several times slower over a short last axis than over a leading one.
    return scores.movedim(-1, 0).softmax(0).movedim(0, -1)


def _times(matrix: Float[Tensor, "layer a b"], stack: Float[Tensor, "#layer b problem output"]) -> Tensor:
    return (matrix @ stack.flatten(2)).unflatten(2, stack.shape[2:])


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "layer 1 problem 1"]:
    return (a * b).sum(1, keepdim=True).sum(3, keepdim=True)
