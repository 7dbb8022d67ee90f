"""A probe's accuracy on held-out groups, for many layers and many sets of labels, a chunk of each at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vestige.probes import crossfit
from vestige.probes.classifiers import ProbeChoice, ProbeName, held_out_votes
from vestige.probes.fitting import chunks, penalty_grid, standardise
from vestige.probes.solvers import softmax_slope

_TIE = 1e-5


@dataclass(frozen=True)
class CrossValidation:
    """A `problem` is one set of labels. The first is the true one, and the others are shuffles of it."""

    probe: ProbeChoice
    problems: Int[Tensor, "item problem"]
    class_names: np.ndarray
    groups: Int[Tensor, " item"]
    folds: list[Tensor]  # on the `device`
    penalties: Sequence[float] | None
    seed: int
    device: torch.device

    def accuracies(
        self, x: Float[Tensor, "layer row width"], rows: Tensor | slice, release: Callable[[], None]
    ) -> tuple[Float[Tensor, "layer problem"], Float[Tensor, "layer item"]]:
        """Each problem's balanced accuracy, and which items of the first are right.

        The items are these `rows` of `x`. `release` is called after each chunk of them has been read.
        """
        n_items, n_problems = self.problems.shape
        n_classes = len(self.class_names)
        balanced = torch.zeros(len(x), n_problems).double()
        first_correct = torch.zeros(len(x), n_items).double()
        steps = _steps(self.probe, x.shape, n_problems, n_classes, len(self.folds))
        for layers, problems in tqdm(steps, desc="probing", delay=2, leave=False):
            labels = self.problems[:, problems]
            one_hot = x.new_zeros(*labels.shape, n_classes, device=self.device)
            one_hot.scatter_(2, labels[..., None].to(self.device), 1)
            scores = self._scores(standardise(x[layers, rows].to(self.device)), labels, one_hot)
            release()
            correct = _correct(scores, one_hot)
            balanced[layers, problems] = _balanced_accuracy(correct, one_hot).cpu()
            if problems.start == 0:
                first_correct[layers] = correct[..., 0].cpu()
        return balanced, first_correct

    def _scores(self, x: Tensor, labels: Tensor, one_hot: Tensor) -> Float[Tensor, "layer item problem output"]:
        if isinstance(self.probe, str):
            return _class_scores(x, one_hot, self.groups.to(self.device), self.folds, self.probe, self.penalties)
        return held_out_votes(self.probe, x, labels, self.folds, self.class_names, self.seed)


def _correct(scores: Tensor, one_hot: Tensor) -> Float[Tensor, "layer item problem"]:
    """Classes that tie for first place share the credit."""
    is_best = (scores >= scores.amax(-1, keepdim=True) - _TIE).to(one_hot.dtype)
    return ((is_best * one_hot).sum(-1) / is_best.sum(-1)).double()


def _balanced_accuracy(correct: Tensor, one_hot: Tensor) -> Float[Tensor, "layer problem"]:
    """The mean of each class's accuracy."""
    class_sizes = one_hot.sum(0)
    size_of_its_class = (one_hot * class_sizes).sum(-1)
    return (correct / size_of_its_class).sum(1) / (class_sizes > 0).sum(1)


def _steps(
    probe: ProbeChoice, shape: Sequence[int], n_problems: int, n_classes: int, n_folds: int
) -> list[tuple[slice, slice]]:
    """The layers and the problems to fit at once. A classifier takes one of each, so that progress shows."""
    n_layers, n_items, width = shape
    if isinstance(probe, str):
        size = max(n_items, width) * n_classes * (n_folds if probe == "logistic" else 1)
        parts = chunks(n_problems, size)
        by_layer = chunks(n_layers, max(n_items * width, size * min(n_problems, parts[0].stop)))
    else:
        parts = [slice(problem, problem + 1) for problem in range(n_problems)]
        by_layer = [slice(layer, layer + 1) for layer in range(n_layers)]
    return list(product(by_layer, parts))


def _class_scores(
    x: Tensor, one_hot: Tensor, groups: Int[Tensor, " item"], tests: list[Tensor], probe: ProbeName, penalties: Any
) -> Float[Tensor, "layer item problem output"]:
    """Scores under equal class priors. Otherwise a rare class is never predicted, and noise scores below chance."""
    prior = torch.empty_like(one_hot)
    grid = penalty_grid(x, x.shape[2], penalties)
    for test in tests:
        prior[test] = one_hot[~test].mean(0)
    if probe == "mass_mean":
        scores = crossfit.mass_mean(x, one_hot, tests)
    elif probe == "ridge":
        scores = _ridge(x, one_hot, groups, tests, grid)[0] / prior
    else:
        penalty = grid
        if len(grid) > 1:  # ridge chooses it, at far less cost
            _, penalty = _ridge(x, one_hot, groups, tests, grid)
        penalty = penalty.expand(len(x), len(tests), one_hot.shape[1]) * softmax_slope(one_hot.shape[2])
        scores = crossfit.logistic(x, one_hot, tests, penalty) - prior.log()
    return scores.masked_fill_(prior == 0, -torch.inf)


def _ridge(x: Tensor, one_hot: Tensor, groups: Tensor, tests: list[Tensor], grid: Tensor) -> tuple[Tensor, Tensor]:
    """Two classes' scores add up to 1, so only one is fitted."""
    if one_hot.shape[2] > 2:
        return crossfit.ridge(x, one_hot, groups, tests, grid)
    second, penalty = crossfit.ridge(x, one_hot[..., 1:], groups, tests, grid)
    return torch.cat([1 - second, second], dim=-1), penalty
