"""Score every item by a probe that was fitted without its fold. The folds share their costliest step."""

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vestige.probes import solvers
from vestige.probes.fitting import choose_penalty

Layers = Float[Tensor, "layer item width"]
Targets = Float[Tensor, "item problem output"]
Scores = Float[Tensor, "layer item problem output"]
Penalties = Float[Tensor, "layer fold problem"]
Folds = list[Bool[Tensor, " item"]]

# A matrix of items by items is only made for this many items, and twice the width. Past that it saves no time.
_MOST_KERNEL_ITEMS = 4096
# The principal axes halve the steps of a logistic fit, but cost more than this many problems do.
_FEW_PROBLEMS = 10
_ROUNDING = 0.1  # the most that the precision times a kernel's worst condition number may be


def ridge(
    x: Layers, targets: Targets, groups: Int[Tensor, " item"], folds: Folds, grid: Float[Tensor, " penalty"]
) -> tuple[Scores, Penalties]:
    """In each fold, each problem takes the penalty that does best when each training group is left out in turn."""
    centred = x - x.mean(1, keepdim=True)
    condition = centred.square().sum((1, 2)).max() / grid.min()
    if x.shape[1] <= min(2 * x.shape[2], _MOST_KERNEL_ITEMS) and condition * torch.finfo(x.dtype).eps < _ROUNDING:
        return _by_kernel(centred, targets, groups, folds, grid)
    scores = x.new_empty(len(x), *targets.shape)
    chosen = []
    for test in folds:
        spectrum = solvers.decompose(x[:, ~test])
        chosen.append(choose_penalty(spectrum, targets[~test], groups[~test], grid.tolist()))
        scores[:, test] = solvers.ridge(spectrum, targets[~test], chosen[-1])(x[:, test])
    return scores, torch.stack(chosen, dim=1)


def _by_kernel(
    centred: Layers, targets: Targets, groups: Tensor, folds: Folds, grid: Tensor
) -> tuple[Scores, Penalties]:
    """One inverse a penalty serves all the folds, and all the groups within them.

    Let `R = I - H` turn targets into the residuals of a fit on every item. A fit without the items F predicts them as
    `-inv(R_FF) R_FT y_T`, and its own `R` is the Schur complement of `R_FF`. Written so, a prediction never meets its
    own label, not even through rounding.
    """
    order = torch.cat([fold.nonzero()[:, 0] for fold in folds])
    ends = torch.tensor([0, *(int(fold.sum()) for fold in folds)]).cumsum(0).tolist()
    spans = list(map(slice, ends, ends[1:]))
    n_items = len(order)
    mean = targets.mean(0)
    centred = centred[:, order]
    groups = groups[order]
    y = (targets[order] - mean).flatten(1)
    kernel = centred @ centred.mT
    blocks = solvers.group_blocks(groups)

    scores = y.new_zeros(len(kernel), *targets.shape)
    least = y.new_full((len(kernel), len(folds), targets.shape[1]), torch.inf)
    chosen = torch.empty_like(least)
    operator = torch.empty_like(kernel)
    for number, penalty in enumerate(grid):
        torch.div(kernel, penalty, out=operator).diagonal(dim1=1, dim2=2).add_(1)
        for matrix in operator.mT:  # in place, and in the order that LAPACK takes: copies would cost as much again
            torch.cholesky_inverse(torch.linalg.cholesky(matrix, out=matrix), out=matrix)
        operator -= 1 / n_items
        # Each fold's residuals in two parts: from the other folds' targets, and from its own.
        from_others = [
            operator[:, span, : span.start] @ y[: span.start] + operator[:, span, span.stop :] @ y[span.stop :]
            for span in spans
        ]
        from_itself = [operator[:, span, span] @ y[span] for span in spans]
        residuals = torch.cat(from_others, dim=1) + torch.cat(from_itself, dim=1)
        for fold, span in enumerate(spans):
            inverse = torch.linalg.inv(operator[:, span, span])
            error = torch.zeros_like(least[:, fold])
            if len(grid) > 1:
                by_output = _inner_errors(operator, residuals, span, inverse, blocks)
                error = by_output.unflatten(1, targets.shape[1:]).sum(-1)
            better = (error < least[:, fold]) | (number == 0)
            least[:, fold] = error.where(better, least[:, fold])
            chosen[:, fold] = penalty.where(better, chosen[:, fold])
            predicted = mean - (inverse @ from_others[fold]).unflatten(2, targets.shape[1:])
            scores[:, span] = predicted.where(better[:, None, :, None], scores[:, span])
    return scores[:, order.argsort()], chosen


def _inner_errors(operator: Tensor, residuals: Tensor, span: slice, inverse: Tensor, blocks: list[Tensor]) -> Tensor:
    """The squared error on each training group, when it is left out as well as the fold at `span`."""
    columns = operator[:, :, span]
    shares = columns @ inverse
    left = residuals.baddbmm(shares, residuals[:, span], alpha=-1)
    error = torch.zeros_like(left[:, 0])
    for block in blocks:
        members = block[(block[:, 0] < span.start) | (block[:, 0] >= span.stop)]
        if members.shape[1] == 1:
            diagonal = operator.diagonal(dim1=1, dim2=2) - (shares * columns).sum(-1)
            weights = torch.zeros_like(diagonal).index_copy_(1, members[:, 0], diagonal[:, members[:, 0]] ** -2)
            error += (weights[:, None] @ left.square())[:, 0]
        else:
            within = operator[:, members[:, :, None], members[:, None]] - shares[:, members] @ columns[:, members].mT
            error += (torch.linalg.inv_ex(within).inverse @ left[:, members]).square_().sum((1, 2))
    return error


def logistic(x: Layers, one_hot: Targets, folds: Folds, penalty: Penalties) -> Scores:
    """Each fold is one more problem on a single decomposition, in which its own items have no label."""
    held = torch.stack(folds, dim=1)
    labels = rearrange(one_hot[:, None] * ~held[..., None, None], "item fold problem k -> item (fold problem) k")
    few = labels.shape[1] <= _FEW_PROBLEMS
    coordinates = x - x.mean(1, keepdim=True) if few else solvers.decompose(x).coordinates
    _, scores = solvers.logistic_fit(coordinates, labels, penalty.flatten(1))
    _, n_problems, n_classes = one_hot.shape
    fold_of_item = repeat(held.int().argmax(1), "item -> layer item 1 p k", layer=len(x), p=n_problems, k=n_classes)
    return scores.unflatten(2, (len(folds), -1)).gather(2, fold_of_item)[:, :, 0]


def mass_mean(x: Layers, one_hot: Targets, folds: Folds) -> Scores:
    scores = x.new_empty(len(x), *one_hot.shape)
    for test in folds:
        scores[:, test] = solvers.mass_mean(x[:, ~test], one_hot[~test])(x[:, test])
    return scores
