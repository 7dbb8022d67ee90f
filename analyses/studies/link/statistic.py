"""Does an item's trace predict its leak, and does it say anything that simpler measures do not?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats
from sklearn.preprocessing import SplineTransformer

from vestige.probes.fitting import encode
from vestige.probes.margins import flipped_sums, min_groups, sign_flips

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RESAMPLES = 400
_ITEMS_A_TERM = 5  # with fewer, the controls enter as straight lines only


@dataclass(frozen=True, eq=False)
class Link:
    """`auroc` and `spearman` are of the trace alone, each with an interval at the level `confidence`.

    `partial` is the correlation of trace and leak once the controls are taken out of both, and `p_value` (two-sided)
    tests it. With a trace for each layer, these are of the layers' standardised mean, and `frame` has a row a layer,
    with p-values that allow for the search over layers.
    """

    auroc: float
    auroc_low: float
    auroc_high: float
    spearman: float
    spearman_low: float
    spearman_high: float
    partial: float
    p_value: float
    frame: pd.DataFrame
    confidence: float = 0.95

    def __str__(self) -> str:
        return self.describe("leak")

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        numbers = {name: value for name, value in vars(self).items() if name != "frame"}
        return figures.inline(pd.DataFrame(numbers, index=["link"]), self.plot)

    def describe(self, outcome: str) -> str:
        """In words, with `outcome` as the noun for what the trace predicts."""
        interval = f"{self.auroc_low:.2f} to {self.auroc_high:.2f}"
        alone = f"Alone, the trace has AUROC {self.auroc:.2f} ({interval}) for {outcome}s."
        test = f"partial correlation {self.partial:.2f}, p = {self.p_value:.2g}"
        if self.p_value > 1 - self.confidence + 1e-12:
            return f"{alone} It adds nothing detectable to the controls ({test})."
        way = "more" if self.partial > 0 else "fewer"
        return f"{alone} Given the controls, a stronger trace goes with {way} {outcome}s ({test})."

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """AUROC by layer. Filled marks are the layers at which the trace adds to the controls."""
        from vestige.analyses.report import style

        ax = style.prepared(ax)
        style.link(self.frame, ax)
        return ax


def link(
    trace: Any,
    leaked: Any,
    *,
    groups: Any = None,
    controls: Any = None,
    layers: Any = None,
    seed: int = 0,
    confidence: float = 0.95,
) -> Link:
    """Relate `trace`, an array (item,) or (item, layer), to `leaked`: true or false, or a grade, for each item.

    The trace must come from a probe that was not fitted on that item. `controls` is an array (item, k) of what might
    explain both, such as the item's difficulty; each may act through any smooth curve, but they must add up.
    A link is an association. It does not show that the model uses the trace.

    >>> vg.link(range(20), [False] * 10 + [True] * 10).auroc
    1.0
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, got {confidence}")
    y = _numbers(leaked, "leaked")
    if y.shape[1] != 1:
        raise ValueError(f"`leaked` must hold one value an item, got shape {y.shape}")
    y, x = y[:, 0], _numbers(trace, "trace", len(y))
    given = np.empty((len(y), 0)) if controls is None else _numbers(controls, "controls", len(y))
    group = encode(range(len(y)) if groups is None else groups, len(y), "groups").numpy()
    names = list(range(x.shape[1]) if layers is None else layers)
    if len(names) != x.shape[1]:
        raise ValueError(f"{len(names)} layers named for a trace with {x.shape[1]}")
    if group.max() + 1 < (least := min_groups(confidence)):
        raise ValueError(f"too few groups: {group.max() + 1}, and a link needs {least}")
    if np.ptp(y) == 0:
        raise ValueError("every item leaked alike, so there is nothing for a trace to predict")

    pooled = x if x.shape[1] == 1 else _standardised(x).mean(1, keepdims=True)
    overall, by_layer = (_measure(values, y, given, group, seed, confidence) for values in (pooled, x))
    by_layer.insert(0, "layer", names)
    by_layer["adds"] = by_layer["p_value"] <= 1 - confidence + 1e-12
    return Link(
        **{name: float(value) for name, value in overall.iloc[0].items()}, frame=by_layer, confidence=confidence
    )


def _measure(
    x: Float[np.ndarray, "item layer"],
    y: np.ndarray,
    controls: np.ndarray,
    group: Int[np.ndarray, " item"],
    seed: int,
    confidence: float,
) -> pd.DataFrame:
    n_groups = group.max() + 1
    draws = bootstrap(lambda rows: _agreement(x[rows], y[rows]), y, group, seed)
    # As in a sweep: with few groups, the bootstrap's percentiles would be too narrow.
    reach = stats.t.ppf((1 + confidence) / 2, n_groups - 1) * np.sqrt(
        draws.var(0) * n_groups / (n_groups - 1) + len(y) ** -2.0
    )
    # A bootstrap cannot tell how a few leaks, or a few that did not leak, might have differed from others.
    usual = y == stats.mode(y).mode
    if len(set(group[~usual])) < min_groups(confidence):
        reach = np.full_like(reach, np.inf)
    columns: dict[str, np.ndarray] = {}
    for name, value, half, least in zip(("auroc", "spearman"), _agreement(x, y), reach, (0, -1), strict=True):
        columns |= {name: value, f"{name}_low": (value - half).clip(least), f"{name}_high": (value + half).clip(max=1)}

    # The generalised covariance measure, which is right if the controls' effect on either side is modelled well.
    basis = _basis(controls)
    both = _standardised(np.column_stack([y, x]))
    residuals = both - basis @ np.linalg.lstsq(basis, both, rcond=None)[0]
    unit = _standardised(residuals * (residuals.std(0) > 1e-6))
    products = unit[:, :1] * unit[:, 1:]
    sums = pd.DataFrame(products).groupby(group).sum().to_numpy()
    flipped = np.abs(flipped_sums(sums.T, sign_flips(n_groups, seed)).T) / np.linalg.norm(sums, axis=0).clip(1e-12)
    p_values = (flipped.max(1)[:, None] >= flipped[0] - 1e-9).mean(0)
    return pd.DataFrame({**columns, "partial": products.mean(0), "p_value": p_values})


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], y: np.ndarray, group: Int[np.ndarray, " item"], seed: int
) -> np.ndarray:
    """A statistic of some rows, on each resample of the groups in which `y` varies."""
    n_groups = group.max() + 1
    counts = np.random.default_rng(seed).multinomial(n_groups, np.full(n_groups, 1 / n_groups), _RESAMPLES)
    resamples = (np.arange(len(y)).repeat(count[group]) for count in counts)
    return np.array([statistic(rows) for rows in resamples if np.ptp(y[rows]) > 0])


def auroc_of_ranks(ranks: Float[np.ndarray, "item column"], positive: np.ndarray) -> Float[np.ndarray, " column"]:
    return (ranks[positive].mean(0) - (positive.sum() + 1) / 2) / (~positive).sum()


def _agreement(x: Float[np.ndarray, "item layer"], y: np.ndarray) -> Float[np.ndarray, "2 layer"]:
    """AUROC (for grades, the share of unequal pairs that are put in order) and Spearman's correlation."""
    ranks = stats.rankdata(x, axis=0)
    grades = np.unique(y, return_counts=True)[1]
    spearman = _standardised(stats.rankdata(y)[:, None])[:, 0] @ _standardised(ranks) / len(y)
    if len(grades) == 2:
        return np.array([auroc_of_ranks(ranks, y == y.max()), spearman])

    def untied(counts: np.ndarray) -> float:
        return len(y) ** 2 - np.square(counts).sum()

    # Somers' D, from Kendall's tau, which scipy computes far faster.
    somers = [
        stats.kendalltau(column, y).statistic * np.sqrt(pairs / untied(grades)) if pairs else 0.0
        for column in x.T
        for pairs in [untied(np.unique(column, return_counts=True)[1])]
    ]
    return np.array([(np.array(somers) + 1) / 2, spearman])


def _basis(controls: Float[np.ndarray, "item k"]) -> Float[np.ndarray, "item term"]:
    """An intercept, each control, and a cubic spline of each one's rank."""
    n_items, k = controls.shape
    straight = np.column_stack([np.ones(n_items), _standardised(controls)])
    if n_items < 2 * (k + 1):
        raise ValueError(f"{n_items} items are too few for {k} controls")
    if not k:
        return straight
    curves = SplineTransformer(n_knots=4, include_bias=False).fit_transform(stats.rankdata(controls, axis=0))
    full = np.column_stack([straight, curves])
    return full if n_items >= _ITEMS_A_TERM * np.linalg.matrix_rank(full) else straight


def _standardised(values: np.ndarray) -> np.ndarray:
    varies = np.ptp(values, axis=0) > 0
    return (values - values.mean(0)) * varies / np.where(varies, values.std(0), 1)


def _numbers(values: Any, what: str, n_items: int | None = None) -> Float[np.ndarray, "item column"]:
    try:
        array = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{what}` must hold numbers, none of them missing: {error}") from error
    if array.ndim not in (1, 2) or not len(array) or len(array) != (n_items or len(array)):
        raise ValueError(
            f"`{what}` must have a row an item, as `leaked` does, and not be empty: got shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"`{what}` has missing or non-finite values: leave those items out")
    return array.reshape(len(array), -1)
