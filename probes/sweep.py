"""Probe every layer, and say whether the best one is more than luck."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vestige.probes import crossfit
from vestige.probes.classifiers import ProbeChoice, ProbeName, check_probe, held_out_votes, probe_name
from vestige.probes.fitting import FOLDS, chunks, encode, held_out_folds, penalty_grid, standardise
from vestige.probes.inputs import layered, release, solving_device, without_sinks
from vestige.probes.intervals import bootstrap_reach
from vestige.probes.margins import CROSS_FIT
from vestige.probes.solvers import softmax_slope

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_GROUPS = 5
_RESAMPLES = 1000
_TIE = 1e-5


@dataclass(frozen=True, eq=False)
class Sweep:
    """`frame` has a row a layer: `score` (balanced accuracy on held-out groups), its 95% interval `low` to `high`,
    plain `accuracy`, `chance`, and a `p_value` that allows for the search over layers.

    The `p_value` here is the best layer's; NaN with no permutations. It tests against chance only. It does not show
    that the model uses the label, nor that the label could not be read from the text alone.
    """

    frame: pd.DataFrame
    p_value: float

    @property
    def best_layer(self) -> int:
        return int(self.frame["layer"][self.frame["score"].idxmax()])

    def _repr_html_(self) -> str:
        from matplotlib.figure import Figure

        self.plot((figure := Figure((4.6, 3), layout="constrained")).subplots())
        figure.savefig(drawing := io.StringIO(), format="svg")
        return self.frame.to_html(index=False, float_format="{:.3f}".format) + drawing.getvalue().partition('dtd">')[2]

    def plot(self, ax: "Axes | None" = None, *, label: str = "probe") -> "Axes":
        """Draw the score by layer, with its interval and chance. Sweeps on one axes differ by `label` and marker."""
        from matplotlib import pyplot, ticker

        if ax is None:
            _, ax = pyplot.subplots(figsize=(3.3, 2.4), layout="constrained")
        frame = self.frame.sort_values("layer")
        earlier = [line for line in ax.lines if line.get_gid() == "sweep"]
        marker = "os^Dv"[len(earlier) % 5]
        (line,) = ax.plot(frame["layer"], frame["score"], marker=marker, markersize=3, label=label, gid="sweep")
        ax.fill_between(frame["layer"], frame["low"], frame["high"], color=line.get_color(), alpha=0.2, linewidth=0)
        ax.axhline(frame["chance"].iloc[0], color="0.4", linestyle=":", label="_" if earlier else "chance")
        ax.set(xlabel="Layer", ylabel="Balanced accuracy", ylim=(0, 1.02))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        for text in ax.legend(frameon=False).get_texts():
            text.set(parse_math=False, usetex=False)
        return ax


def sweep(
    acts: Any,
    labels: Any,
    *,
    groups: Any = None,
    probe: ProbeChoice = "ridge",
    permutations: int = 200,
    seed: int = 0,
    folds: int = FOLDS,
    penalties: Sequence[float] | None = None,
    device: str | torch.device | None = None,
) -> Sweep:
    """Cross-validate a probe at each layer of `acts`: a capture, or an array (item, layer, width) or (item, width).

    An `ActivationCache`, or a list or dict of the layers' tensors from nnsight, is read at each text's last token.

    Items of one group are held out together, so give paraphrases the same group. Features are standardised, which needs
    no label. The penalty is chosen from `penalties` inside the training folds, and again for each permutation.
    Rows that are attention sinks are left out.
    The work is done on `device`: by default where the array lies, or on the GPU that a capture's model was on.

    `probe` is "ridge", "logistic", "mass_mean" or any scikit-learn classifier. A copy of it is fitted for each layer,
    fold and permutation, and is scored by its own `predict`: with unequal classes, give it balanced weights.

    >>> vg.sweep(vg.capture(unlearned, forget["prompt"]), forget["answer"], permutations=19).p_value
    0.05
    """
    check_probe(probe)
    if permutations < 0 or folds < 2:
        raise ValueError(f"a sweep needs permutations >= 0 and folds >= 2, got {permutations} and {folds}")
    if penalties is not None and not (len(penalties) and min(penalties) > 0):
        raise ValueError(f"penalties must be above 0, got {penalties}")
    if penalties is not None and not isinstance(probe, str):
        warnings.warn(f"`penalties` is ignored: the probe {probe_name(probe)} keeps its own settings", stacklevel=2)
    labels = labels if hasattr(labels, "__len__") else list(labels)
    x, named = layered(acts, len(labels))
    layers = named or list(range(len(x)))
    n_items = x.shape[1]
    y = encode(labels, n_items, "labels")
    # The tokens of one text are never independent items.
    group = encode(getattr(acts, "text_index", range(n_items)) if groups is None else groups, n_items, "groups")
    rows: Tensor | slice = slice(None)
    if not (kept := without_sinks(acts, x, y)).all():
        rows = kept
        labels = np.array(labels.tolist() if hasattr(labels, "tolist") else labels, dtype=object)[kept.numpy()]
        y, group = (numbers[kept].unique(return_inverse=True)[1] for numbers in (y, group))
        n_items = len(y)
    n_classes = _check_task(y, group)
    rng = np.random.default_rng(seed)
    # Labels are shuffled in an order that follows from the items, so that the order of the rows changes no p-value.
    order = torch.from_numpy(np.lexsort((x[-1].sum(1).cpu()[rows].numpy(), y.numpy(), group.numpy())))
    problems = torch.stack([y[order], *shuffles(y[order], group[order], permutations, rng)], dim=1)[order.argsort()]
    place = solving_device(acts, x, device)
    tests = [fold.to(place) for fold in held_out_folds(group, folds, seed)]

    sums = torch.zeros(len(layers), problems.shape[1]).double()
    observed = torch.zeros(len(layers), n_items).double()
    names = _class_names(labels, y)
    steps = _steps(probe, x.shape, problems.shape[1], n_classes, len(tests))
    for chunk, part in tqdm(steps, desc="probing", delay=2, leave=False):
        one_hot = x.new_zeros(*problems[:, part].shape, n_classes, device=place)
        one_hot.scatter_(2, problems[:, part, None].to(place), 1)
        features = standardise(x[chunk, rows].to(place))
        if isinstance(probe, str):
            scores = _class_scores(features, one_hot, group.to(place), tests, probe, penalties)
        else:
            scores = held_out_votes(probe, features, problems[:, part], tests, names, seed)
        del features  # or two chunks would be held while the next is made
        release(acts)
        best = (scores >= scores.amax(-1, keepdim=True) - _TIE).to(x.dtype)
        correct = ((best * one_hot).sum(-1) / best.sum(-1)).double()  # a tie shares the credit
        counts = one_hot.sum(0)
        sums[chunk, part] = ((correct / (one_hot * counts).sum(-1)).sum(1) / (counts > 0).sum(1)).cpu()
        if part.start == 0:
            observed[chunk] = correct[..., 0].cpu()

    score = sums.numpy()[:, 0]
    null = sums.numpy()[:, 1:].max(0)
    p_values = (1 + (null >= score[:, None] - 1e-9).sum(1)) / (1 + permutations) if permutations else score * np.nan
    reach = half_width(observed, y, group, rng)
    frame = pd.DataFrame(
        {
            "layer": layers,
            "score": score,
            "low": (score - reach).clip(0, 1),
            "high": (score + reach).clip(0, 1),
            "accuracy": observed.mean(1).numpy(),
            "chance": 1 / n_classes,
            "p_value": p_values,
        }
    )
    return Sweep(frame, float(p_values.min()))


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


def _class_names(labels: Any, y: Int[Tensor, " item"]) -> np.ndarray:
    """Each class's own label, which a classifier's `class_weight` may name; its number if scikit-learn would refuse."""
    listed = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    names = [listed[first] for first in np.unique(y.numpy(), return_index=True)[1]]
    if any(all(isinstance(name, kind) for name in names) for kind in (str, Integral)):
        return np.array(names)
    if all(isinstance(name, float) and name.is_integer() for name in names):
        return np.array(names)
    return np.arange(len(names))


def _check_task(y: Tensor, group: Tensor) -> int:
    n_groups = int(group.max()) + 1
    groups_a_class = torch.stack([y, group]).unique(dim=1)[0].bincount()
    if len(groups_a_class) < 2:
        raise ValueError("the labels hold only one class")
    if n_groups < _MIN_GROUPS:
        raise ValueError(f"too few groups: {n_groups}, and a sweep needs {_MIN_GROUPS}")
    if (lonely := int((groups_a_class < 2).sum())) == len(groups_a_class):
        raise ValueError("too few groups: each class lies in one group, so holding that group out leaves none of it")
    if lonely:
        warnings.warn(f"{lonely} classes lie in one group each, so they can never be predicted", stacklevel=3)
    return len(groups_a_class)


def shuffles(y: Tensor, group: Tensor, count: int, rng: np.random.Generator) -> list[Tensor]:
    """Groups with one label trade it whole. The others trade labels with groups of their size, in a new order."""
    labels = y.numpy()
    owner = group.numpy()
    order = owner.argsort(kind="stable")
    sizes = np.bincount(owner)
    first = labels[order[sizes.cumsum() - sizes]]
    mixed = np.bincount(owner, labels != first[owner]) > 0
    blocks = [order[(mixed & (sizes == n))[owner[order]]].reshape(-1, n) for n in np.unique(sizes[mixed])]
    drawn = []
    for _ in range(count):
        traded = first.copy()
        traded[~mixed] = rng.permutation(first[~mixed])
        shuffled = traded[owner]
        for members in blocks:
            shuffled[members] = rng.permuted(rng.permutation(labels[members]), axis=1)
        drawn.append(torch.from_numpy(shuffled))
    return drawn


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
        penalty = _ridge(x, one_hot, groups, tests, grid)[1] if len(grid) > 1 else grid
        penalty = penalty.expand(len(x), len(tests), one_hot.shape[1]) * softmax_slope(one_hot.shape[2])
        scores = crossfit.logistic(x, one_hot, tests, penalty) - prior.log()
    return scores.masked_fill_(prior == 0, -torch.inf)


def _ridge(x: Tensor, one_hot: Tensor, groups: Tensor, tests: list[Tensor], grid: Tensor) -> tuple[Tensor, Tensor]:
    """Two classes' scores add up to 1, so only one is fitted."""
    if one_hot.shape[2] > 2:
        return crossfit.ridge(x, one_hot, groups, tests, grid)
    second, penalty = crossfit.ridge(x, one_hot[..., 1:], groups, tests, grid)
    return torch.cat([1 - second, second], dim=-1), penalty


def half_width(
    correct: Float[Tensor, "layer item"], y: Tensor, group: Tensor, rng: np.random.Generator, confidence: float = 0.95
) -> np.ndarray:
    """How far the interval of each layer's balanced accuracy reaches each way.

    The bootstrap holds the fitted probes fixed, so it is widened for the folds' dependence on each other.
    """

    def balanced_accuracy(counts: Int[np.ndarray, "resample item"]) -> Float[np.ndarray, "layer resample"]:
        draws = torch.tensor(counts).double()
        totals = draws.new_zeros(len(draws), int(y.max()) + 1).index_add_(1, y, draws)
        shares = draws / totals[:, y].clamp(min=1)
        return (correct @ shares.T / (totals > 0).sum(1)).numpy()

    return CROSS_FIT * bootstrap_reach(balanced_accuracy, group.numpy(), confidence, _RESAMPLES, rng)
