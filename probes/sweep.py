"""Probe every layer, and say whether the best one beats chance."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.probes.accuracy import CrossValidation
from vestige.probes.classifiers import ProbeChoice, check_probe, probe_name
from vestige.probes.fitting import FOLDS, as_list, encode, held_out_folds
from vestige.probes.inputs import layered, release, solving_device, without_sinks
from vestige.probes.intervals import bootstrap_reach
from vestige.probes.margins import CROSS_FIT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_GROUPS = 5
_RESAMPLES = 1000


@dataclass(frozen=True, eq=False)
class Sweep:
    """What `sweep` found. It does not show that the model uses the label.

    Attributes
    ----------
    frame
        A row for each `layer`: the `score`, which is balanced accuracy on held-out groups, its 95% interval `low` to
        `high`, plain `accuracy`, `chance`, and a `p_value` that allows for the search over layers.
    p_value
        The best layer's, against chance. It is NaN with no permutations.
    """

    frame: pd.DataFrame
    p_value: float

    @property
    def best_layer(self) -> int:
        """The layer with the highest score."""
        return int(self.frame["layer"][self.frame["score"].idxmax()])

    def _repr_html_(self) -> str:
        from matplotlib.figure import Figure

        figure = Figure((4.6, 3), layout="constrained")
        self.plot(figure.subplots())
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg")
        return self.frame.to_html(index=False, float_format="{:.3f}".format) + drawing.getvalue().partition('dtd">')[2]

    def plot(self, ax: "Axes | None" = None, *, label: str = "probe") -> "Axes":
        """Draw the score by layer, with its interval and chance.

        Parameters
        ----------
        ax
            Where to draw, by default on a new figure. Each further sweep on the same axes gets another marker.
        label
            Its name in the legend.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from matplotlib import pyplot, ticker

        if ax is None:
            _, ax = pyplot.subplots(figsize=(4.6, 3.4), layout="constrained")
        frame = self.frame.sort_values("layer")
        earlier = [line for line in ax.lines if line.get_gid() == "sweep"]
        marker = "os^Dv"[len(earlier) % 5]
        (line,) = ax.plot(frame["layer"], frame["score"], marker=marker, markersize=3, label=label, gid="sweep")
        ax.fill_between(frame["layer"], frame["low"], frame["high"], color=line.get_color(), alpha=0.2, linewidth=0)
        ax.axhline(frame["chance"].iloc[0], color="0.4", linestyle=":", label="_" if earlier else "chance")
        ax.set(xlabel="Layer", ylabel="Balanced accuracy", ylim=(0, 1.02))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        legend = ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, ncols=3)
        for text in legend.get_texts():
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
    """Cross-validate a probe at each layer, and test the best layer against shuffled labels.

    It tests against chance only. It does not show that the model uses the label, nor that the label could not be read
    from the text alone. Features are standardised, which needs no label. Rows that are attention sinks are left out.

    Parameters
    ----------
    acts
        A capture, or an array (item, layer, width) or (item, width). An `ActivationCache`, or a list or dict of the
        layers' tensors from nnsight, is read at each text's last token.
    labels
        A class for each item.
    groups
        Items of one group are held out together, so give paraphrases the same group. By default each text is one.
    probe
        "ridge", "logistic", "mass_mean" or any scikit-learn classifier. A copy of a classifier is fitted for each
        layer, fold and permutation, and is scored by its own `predict`: with unequal classes, give it balanced weights.
    permutations
        How often the labels are shuffled. The least p-value is 1 / (permutations + 1). With 0, there is no test.
    seed
        For the folds, the shuffles and the intervals.
    folds
        Into how many parts the groups are dealt.
    penalties
        Those of which "ridge" and "logistic" choose one, inside the training folds and again for each permutation. By
        default they are 0.01 to 100 times the width.
    device
        Where the work is done. By default that is where the array lies, or the GPU that a capture's model was on.

    Returns
    -------
    Sweep
        Each layer's balanced accuracy, with its interval and p-value.

    Notes
    -----
    - Folds hold out whole groups, of which there must be at least 5. Features are standardised over all items, which
      uses no label. The penalty is ridge's best when each training group is left out in turn, and the logistic probe
      rescales that penalty.
    - The score is balanced accuracy, from decisions that are made under equal class priors.
    - The p-value allows for the search over layers, because each permutation repeats the whole procedure and keeps its
      best layer. Groups with one label trade labels whole. Groups with mixed labels trade with groups of their size and
      are shuffled within, which assumes that their items are not copies of each other.
    - The interval is for one layer, so test with the p-value. It is Student's t times a group bootstrap's standard
      error, widened by √2 because the folds train each other's probes. Its error rates have been measured.

    `vg.sweep` and `vg.direction` take a capture, or an array of shape (item, layer, width). They also read each text's
    last token from TransformerLens's `ActivationCache`, which needs `embed.hook_in` to allow for right padding, and
    from nnsight's saved tensors, as a list or dict by layer. Put a lone (item, token, width) tensor in a list, or its
    tokens are taken for layers.

    With a classifier of your own:

    - A copy is fitted for every layer, fold and permutation, which by default makes 1,005 fits a layer. Lower
      `permutations` for a slow classifier. Any `random_state` that you left unset gets the sweep's `seed`.
    - The score comes from the classifier's own `predict`. If the classes differ in size, give it
      `class_weight="balanced"`.
    - `penalties` does not apply. You can pass a `GridSearchCV`, but its inner splits do not know the groups.
    - If a training fold has one class or constant features, nothing is fitted, and that fold's classes share the
      credit.
    - A flexible classifier can compute a label that the model does not represent linearly, so what it finds is weaker
      evidence.

    Examples
    --------
    >>> vg.sweep(vg.capture(unlearned, forget["prompt"]), forget["answer"], permutations=19).p_value
    0.05
    """
    _check_options(probe, permutations, folds, penalties)
    labels = labels if hasattr(labels, "__len__") else list(labels)
    x, layer_numbers = layered(acts, len(labels))
    n_rows = x.shape[1]
    y = encode(labels, n_rows, "labels")
    if groups is None:
        groups = getattr(acts, "text_index", range(n_rows))  # the tokens of one text are never independent items
    group = encode(groups, n_rows, "groups")

    rows: Tensor | slice = slice(None)
    kept = without_sinks(acts, x, y)
    if not kept.all():
        rows = kept
        labels = list(compress(as_list(labels), kept.tolist()))
        _, y = y[kept].unique(return_inverse=True)
        _, group = group[kept].unique(return_inverse=True)
    _check_task(y, group)

    rng = np.random.default_rng(seed)
    # Labels are shuffled in an order that follows from the items, so that the order of the rows changes no p-value.
    order = torch.from_numpy(np.lexsort((x[-1].sum(1).cpu()[rows].numpy(), y.numpy(), group.numpy())))
    problems = torch.stack([y[order], *shuffles(y[order], group[order], permutations, rng)], dim=1)[order.argsort()]
    place = solving_device(acts, x, device)
    tests = [fold.to(place) for fold in held_out_folds(group, folds, seed)]
    class_names = _class_names(labels, y)
    validation = CrossValidation(probe, problems, class_names, group, tests, penalties, seed, place)
    accuracies, correct = validation.accuracies(x, rows, partial(release, acts))

    score = accuracies.numpy()[:, 0]
    p_values = _p_values(score, accuracies.numpy()[:, 1:])
    reach = half_width(correct, y, group, rng)
    frame = pd.DataFrame(
        {
            "layer": layer_numbers or list(range(len(x))),
            "score": score,
            "low": (score - reach).clip(0, 1),
            "high": (score + reach).clip(0, 1),
            "accuracy": correct.mean(1).numpy(),
            "chance": 1 / len(class_names),
            "p_value": p_values,
        }
    )
    return Sweep(frame, float(p_values.min()))


def _check_options(probe: ProbeChoice, permutations: int, folds: int, penalties: Sequence[float] | None) -> None:
    check_probe(probe)
    if permutations < 0 or folds < 2:
        raise ValueError(f"a sweep needs permutations >= 0 and folds >= 2, got {permutations} and {folds}")
    if penalties is not None and not (len(penalties) and min(penalties) > 0):
        raise ValueError(f"penalties must be above 0, got {penalties}")
    if penalties is not None and not isinstance(probe, str):
        warnings.warn(f"`penalties` is ignored: the probe {probe_name(probe)} keeps its own settings", stacklevel=3)


def _p_values(score: Float[np.ndarray, " layer"], shuffled: Float[np.ndarray, "layer shuffle"]) -> np.ndarray:
    """How often the best layer of a shuffle does as well as each layer, which allows for the search over layers."""
    n_shuffles = shuffled.shape[1]
    if not n_shuffles:
        return np.full_like(score, np.nan)
    as_good = (shuffled.max(0) >= score[:, None] - 1e-9).sum(1)
    return (1 + as_good) / (1 + n_shuffles)


def _class_names(labels: Any, y: Int[Tensor, " item"]) -> np.ndarray:
    """Each class's own label, which a classifier's `class_weight` may name; its number if scikit-learn would refuse."""
    listed = as_list(labels)
    names = [listed[first] for first in np.unique(y.numpy(), return_index=True)[1]]
    if any(all(isinstance(name, kind) for name in names) for kind in (str, Integral)):
        return np.array(names)
    if all(isinstance(name, float) and name.is_integer() for name in names):
        return np.array(names)
    return np.arange(len(names))


def _check_task(y: Tensor, group: Tensor) -> None:
    n_groups = int(group.max()) + 1
    groups_a_class = torch.stack([y, group]).unique(dim=1)[0].bincount()
    if len(groups_a_class) < 2:
        raise ValueError("the labels hold only one class")
    if n_groups < _MIN_GROUPS:
        raise ValueError(f"too few groups: {n_groups}, and a sweep needs {_MIN_GROUPS}")
    lonely = int((groups_a_class < 2).sum())
    if lonely == len(groups_a_class):
        raise ValueError("too few groups: each class lies in one group, so holding that group out leaves none of it")
    if lonely:
        warnings.warn(f"{lonely} classes lie in one group each, so they can never be predicted", stacklevel=3)


def shuffles(y: Tensor, group: Tensor, count: int, rng: np.random.Generator) -> list[Tensor]:
    """Shuffle the labels `count` times, in a way that keeps the groups.

    Groups that have a single label trade it whole. Mixed groups trade theirs with mixed groups of the same size.
    """
    labels = y.numpy()
    owner = group.numpy()
    order = owner.argsort(kind="stable")
    sizes = np.bincount(owner)
    first = labels[order[sizes.cumsum() - sizes]]
    mixed = np.bincount(owner, labels != first[owner]) > 0
    blocks = []  # for each size of mixed group, the items of each such group
    for size in np.unique(sizes[mixed]):
        in_block = mixed & (sizes == size)
        blocks.append(order[in_block[owner[order]]].reshape(-1, size))
    drawn = []
    for _ in range(count):
        traded = first.copy()
        traded[~mixed] = rng.permutation(first[~mixed])
        shuffled = traded[owner]
        for members in blocks:
            shuffled[members] = rng.permuted(rng.permutation(labels[members]), axis=1)
        drawn.append(torch.from_numpy(shuffled))
    return drawn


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
