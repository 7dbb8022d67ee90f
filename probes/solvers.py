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

TOLERANCE = 1e-4
_MOST_STEPS = 5000


@dataclass(frozen=True)
class Linear:
    """A fitted map for each layer and problem."""

    weights: Float[Tensor, "layer width problem output"]
    bias: Float[Tensor, "layer problem output"]

    def __call__(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item problem output"]:
        return _times(x, self.weights.to(x.device)) + self.bias[:, None].to(x.device)

    def cpu(self) -> "Linear":
        return Linear(self.weights.cpu(), self.bias.cpu())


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
    eigenvalues, vectors = torch.linalg.eigh(gram.double())
    eigenvalues = eigenvalues.to(x.dtype)
    vectors = vectors.to(x.dtype)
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
    """Ridge's squared error on each group when it is fitted without that group, summed. Exact, and with no refit."""
    flat = rearrange(targets - targets.mean(0), "item problem output -> item (problem output)")
    fit = Projection(spectrum.eigenvalues, spectrum.coordinates.mT @ flat, len(flat))
    return fit.held_out(spectrum.coordinates, flat, groups, penalties).unflatten(-1, targets.shape[1:]).sum(-1)


@dataclass(frozen=True)
class Projection:
    """What ridge needs of its training items, in their principal axes."""

    eigenvalues: Float[Tensor, "layer rank"]
    projected: Float[Tensor, "layer rank target"]
    n_items: int

    def held_out(
        self, coordinates: Float[Tensor, "layer item rank"], centred: Tensor, groups: Tensor, penalties: Tensor
    ) -> Float[Tensor, "penalty layer target"]:
        """The summed errors of some whole groups, given their `centred` targets.

        With the hat matrix `H = A A'`, a group's held-out residuals are `(I - H_gg)^-1` times its ordinary ones.
        """
        errors = centred.new_zeros(len(penalties), len(coordinates), centred.shape[1])
        for members in group_blocks(groups):
            padded = torch.nn.functional.pad(coordinates[:, members], (0, 1), value=1.0)
            targets = centred[members]
            root = torch.empty_like(padded)
            for error, penalty in zip(errors, penalties, strict=True):
                shrink = (self.eigenvalues + penalty).rsqrt()
                with_intercept = torch.nn.functional.pad(shrink, (0, 1), value=self.n_items**-0.5)
                torch.mul(padded, with_intercept[:, None, None], out=root)
                fitted = root.flatten(1, 2)[..., :-1] @ (self.projected * shrink[..., None])
                error += _held_out(root, targets - fitted.unflatten(1, members.shape)).square_().sum((1, 2))
        return errors


def group_blocks(groups: Int[Tensor, " item"]) -> list[Int[Tensor, "group member"]]:
    """The groups' items, in one array for each size of group."""
    order = groups.argsort(stable=True)
    sizes = groups.bincount()
    return [order[sizes[groups[order]] == size].view(-1, size) for size in sizes[sizes > 0].unique().tolist()]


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
    tolerance: float = TOLERANCE,
) -> Linear:
    """Minimise `summed cross-entropy + penalty |w|^2 / 2`, as scikit-learn's `LogisticRegression(C=1/penalty)` does.

    There is a score a class. With two, scikit-learn's single score is their difference.
    """
    w = logistic_fit(spectrum.coordinates, one_hot, penalty, tolerance)[0]
    return spectrum.linear(w[:, :-1], w[:, -1])


def logistic_fit(
    coordinates: Float[Tensor, "layer item rank"], one_hot: Tensor, penalty: Tensor, tolerance: float = TOLERANCE
) -> tuple[Float[Tensor, "layer rank+1 problem output"], Float[Tensor, "layer item problem output"]]:
    """The coefficients, with the bias last, and every item's scores. An item with no label is scored but not fitted.

    The method is conjugate gradients, preconditioned by the diagonal of the Hessian at zero, until the mean loss's
    gradient is under `tolerance`.
    Within, arrays are (layer, problem, score, item or rank), and two classes have a single score.
    """
    n_items, _, n_classes = one_hot.shape
    y = rearrange(one_hot, "item problem output -> problem output item").contiguous()
    # Starting from the classes' shares, a layer with nothing in it gives exactly those.
    fitted = y.sum(1, keepdim=True)
    start = y.sum(2).clamp(min=0.1).log()
    if n_classes == 2:
        y = y[:, 1:]
        start = start.diff()
    else:
        start = start - start.mean(1, keepdim=True)
    counts = fitted.sum(-1, keepdim=True)
    z = torch.nn.functional.pad(coordinates, (0, 1), value=1.0)
    decay = penalty[..., None, None].repeat(1, 1, 1, z.shape[-1])
    decay[..., -1] = 0
    curvature = z.square().sum(1)[:, None, None] * counts / n_items * softmax_slope(n_classes) + decay
    tiny = torch.finfo(z.dtype).tiny
    w = z.new_zeros(len(z), *y.shape[:2], z.shape[-1])
    scores = z.new_zeros(len(z), *y.shape)
    w[..., -1] = start
    scores[:] = start[..., None]
    direction = torch.zeros_like(w)
    previous = torch.zeros_like(w)
    previous_size = _dot(w, w) + torch.inf
    chances = _chances(scores) * fitted
    for _ in range(_MOST_STEPS):
        gradient = _by(chances - y, z).addcmul_(decay, w)
        active = gradient.abs().amax((2, 3), keepdim=True) > tolerance * counts
        if not active.any():
            break
        descent = gradient / curvature
        direction = (_dot(descent, gradient - previous) / previous_size).clamp(min=0) * direction - descent
        direction = torch.where(_dot(direction, gradient) < 0, direction, -descent) * active
        previous = gradient
        previous_size = _dot(descent, gradient).clamp(min=tiny)
        change = _by(direction, z.mT)
        decayed = decay * direction
        slope = _dot(decayed, w) - _dot(y, change)
        bend = _dot(decayed, direction)
        step, chances = _line_search(scores, change, chances, fitted, slope, bend)
        w.addcmul_(step, direction)
        scores.addcmul_(step, change)
    else:
        warnings.warn(f"the logistic probe did not converge in {_MOST_STEPS} steps", ConvergenceWarning, stacklevel=2)
    if n_classes == 2:
        w = torch.cat([-w / 2, w / 2], dim=2)
        scores = torch.cat([-scores / 2, scores / 2], dim=2)
    return w.movedim(3, 1), scores.movedim(3, 1)


def softmax_slope(n_classes: int) -> float:
    """Near zero, the logistic objective is ridge's with the data term scaled by this."""
    return 1 / 4 if n_classes == 2 else 1 / n_classes


def _line_search(
    scores: Tensor, change: Tensor, chances: Tensor, fitted: Tensor, slope: Tensor, bend: Tensor
) -> tuple[Tensor, Tensor]:
    """Newton's method on each problem's step length, kept inside a bracket; and the probabilities after that step.

    The labels and the penalty add `slope` and `bend`.
    """
    step = torch.zeros_like(slope)
    low = torch.zeros_like(slope)
    high = torch.full_like(slope, torch.inf)
    initial = None
    for _ in range(30):
        weighted = chances * change
        expected = weighted if weighted.shape[2] == 1 else weighted.sum(2, keepdim=True)
        first = expected.sum(3, keepdim=True) + slope + step * bend
        initial = first.abs() if initial is None else initial
        done = first.abs() <= 0.1 * initial
        if done.all():
            break
        second = _dot(weighted, change) - _dot(expected, expected) + bend
        low = torch.where(first < 0, step, low)
        high = torch.where(first > 0, step, high)
        newton = step - first / second
        fallback = torch.where(high.isinf(), 2 * low + 1, (low + high) / 2)
        step = torch.where(done, step, torch.where((low < newton) & (newton < high), newton, fallback))
        chances = _chances(scores.addcmul(step, change)).mul_(fitted)
    return step, chances


def mass_mean(x: Float[Tensor, "layer item width"], one_hot: Float[Tensor, "item problem output"]) -> Linear:
    """Score by nearness to each class's mean. With two classes, the direction is the difference of the means."""
    mean = x.mean(1, keepdim=True)
    centres = _times((x - mean).mT, (one_hot / one_hot.sum(0).clamp(min=1))[None])
    return Linear(centres, -centres.square().sum(1) / 2 - _times(mean, centres)[:, 0])


def _chances(scores: Float[Tensor, "layer problem score item"]) -> Tensor:
    return scores.sigmoid() if scores.shape[2] == 1 else scores.softmax(2)


def _by(stack: Float[Tensor, "layer problem score a"], matrix: Float[Tensor, "layer a b"]) -> Tensor:
    return (stack.flatten(1, 2) @ matrix).unflatten(1, stack.shape[1:3])


def _times(matrix: Float[Tensor, "layer a b"], stack: Float[Tensor, "#layer b problem output"]) -> Tensor:
    return (matrix @ stack.flatten(2)).unflatten(2, stack.shape[2:])


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "layer problem 1 1"]:
    return (a * b).sum((-2, -1), keepdim=True)
