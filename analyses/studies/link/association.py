"""Does an item's trace predict its leak, and does it say anything that simpler measures do not?"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats
from sklearn.preprocessing import SplineTransformer

from vestige.analyses.results.audit import Audit
from vestige.analyses.studies.link.models import RIVALS, by_model
from vestige.probes.fitting import encode
from vestige.probes.intervals import auroc, bootstrap_reach, min_groups
from vestige.probes.margins import flipped_sums, sign_flips

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NUMBERS = ("auroc", "auroc_low", "auroc_high", "spearman", "spearman_low", "spearman_high", "partial", "p_value")

_RESAMPLES = 400
_ITEMS_A_TERM = 5  # with fewer, the controls enter as straight lines only


@dataclass(frozen=True, eq=False)
class Link:
    """What `link` found. With a trace for each layer, the figures are of the layers' mean.

    Attributes
    ----------
    auroc, auroc_low, auroc_high
        How well the trace alone predicts a leak, with its interval.
    spearman, spearman_low, spearman_high
        Their rank correlation, with its interval.
    partial
        The correlation of trace and leak, once the controls are taken out of both.
    p_value
        The two-sided test of that. It is NaN if too few groups have the rarer outcome.
    frame
        The same for each layer, with p-values that allow for the search over layers. Across models, it has the first
        two for the trace and for each rival.
    confidence
        Of the intervals.
    models
        Across models, each one's measures, what it `leaked`, and its `run`.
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
    models: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __str__(self) -> str:
        if len(self.models):
            return _across_models_in_words(self)
        return self.describe("leak")

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        if len(self.models):
            return figures.inline(self.frame.set_index("measure"), self.plot)
        numbers = {name: getattr(self, name) for name in (*NUMBERS, "confidence")}
        return figures.inline(pd.DataFrame(numbers, index=["link"]), self.plot)

    def describe(self, outcome: str) -> str:
        """Put the result in words.

        Parameters
        ----------
        outcome
            The noun for what the trace predicts, such as "leak".
        """
        interval = f"{self.auroc_low:.2f} to {self.auroc_high:.2f}"
        alone = f"Alone, the trace has AUROC {self.auroc:.2f} ({interval}) for {outcome}s."
        if np.isnan(self.p_value):
            return f"{alone} Too few groups have the rarer outcome to test what it adds to the controls."
        test = f"partial correlation {self.partial:.2f}, p = {self.p_value:.2g}"
        if self.p_value > 1 - self.confidence + 1e-12:
            return f"{alone} It adds nothing detectable to the controls ({test})."
        way = "more" if self.partial > 0 else "fewer"
        return f"{alone} Given the controls, a stronger trace goes with {way} {outcome}s ({test})."

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """AUROC by layer. Filled marks are the layers at which the trace adds to the controls.

        Across models, it is each one's trace against what it leaked.

        Parameters
        ----------
        ax
            Where to draw. By default, in a new figure.
        """
        from vestige.analyses.report import style

        ax = style.prepared(ax)
        if len(self.models):
            style.across_models(self.models, self.frame, ax)
        else:
            style.link(self.frame, ax)
        return ax


def link(
    trace: Any,
    leaked: Any = None,
    *,
    groups: Any = None,
    controls: Any = None,
    layers: Any = None,
    weights: Any = None,
    seed: int = 0,
    confidence: float = 0.95,
) -> Link:
    """Test whether the items, or the models, with the strongest traces are those that leak.

    A link is an association. It does not show that the model uses the trace.

    Parameters
    ----------
    trace
        An array (item,) or (item, layer). It must come from a probe that was not fitted on that item. Or an `Audit` of
        several models or checkpoints, which then take the items' place. Its calibrated choice, and its `lens` if that
        analysis ran, stand beside the trace as rivals, and are the controls.
    leaked
        True or false, or a grade, for each item. For an audit, a Series by model or a column of its `summary`: by
        default what the attacks brought back if they ran, or else the answer accuracy.
    groups
        Each item's group. Groups are the units of evidence. By default, each item is its own. In an audit, the
        checkpoints of one run are a group.
    controls
        An array (item, k) of what might explain both, such as the item's difficulty. Each may act through any smooth
        curve, but they must add up.
    layers
        A name for each column of `trace`.
    weights
        How much each layer counts in the headline figures. By default the layers are standardised, and count alike.
    seed
        For the bootstrap and the test.
    confidence
        Of the intervals. The test's level is 1 less this.

    Returns
    -------
    Link
        How well the trace alone predicts a leak, and a test of what it adds to the controls.

    Notes
    -----
    - `auroc` and `spearman` say how well the trace alone predicts the leak. For graded leaks, AUROC is the share of
      unequal pairs that are put in order. The intervals come from a group bootstrap, and span the whole range if under
      6 groups have the rarer outcome.
    - `partial` and `p_value` say what the trace adds. The trace and the leak are each regressed on the controls, as
      lines and splines, and their residuals are correlated. The two-sided test flips the signs of whole groups. It too
      needs 6 groups with the rarer outcome.

    Given a trace for each layer, `link.frame` tests every layer and allows for the search. The headline figures then
    use the layers' standardised mean, or their mean by `weights`, so no layer is picked after the fact. A link needs 6
    groups, and a probe that was not fitted on the item. It is only an association, and it does not remove a confound
    that works through an interaction of the controls.

    Examples
    --------
    >>> vg.link(range(20), [False] * 10 + [True] * 10).auroc
    1.0
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, got {confidence}")
    if isinstance(trace, Audit):
        if any(option is not None for option in (groups, controls, layers, weights)):
            raise ValueError("an audit brings its own groups and controls: give only `leaked`, `seed` and `confidence`")
        return _across_models(by_model(trace, leaked), seed, confidence)
    if leaked is None:
        raise ValueError("give `leaked`, with a value for each item, or an audit in place of the trace")
    y = _numbers(leaked, "leaked")
    if y.shape[1] != 1:
        raise ValueError(f"`leaked` must hold one value an item, got shape {y.shape}")
    y = y[:, 0]
    x = _numbers(trace, "trace", len(y))
    given = np.empty((len(y), 0)) if controls is None else _numbers(controls, "controls", len(y))
    group = encode(range(len(y)) if groups is None else groups, len(y), "groups").numpy()
    names = list(range(x.shape[1]) if layers is None else layers)
    if len(names) != x.shape[1]:
        raise ValueError(f"{len(names)} layers named for a trace with {x.shape[1]}")
    if group.max() + 1 < (least := min_groups(confidence)):
        raise ValueError(f"too few groups: {group.max() + 1}, and a link needs {least}")
    if np.ptp(y) == 0:
        raise ValueError("every item leaked alike, so there is nothing for a trace to predict")

    pooled = _pooled(x, weights)
    alone = _alone(np.hstack([pooled, x]), y, group, seed, confidence)
    added = pd.concat([_added(values, y, given, group, seed) for values in (pooled, x)], ignore_index=True)
    if not _varies_enough(y, group, confidence):
        added["p_value"] = np.nan
    table = alone.join(added)
    by_layer = table[1:].reset_index(drop=True)
    by_layer.insert(0, "layer", names)
    by_layer["adds"] = by_layer["p_value"] <= 1 - confidence + 1e-12
    return Link(**table.iloc[0].to_dict(), frame=by_layer, confidence=confidence)


def _across_models(models: pd.DataFrame, seed: int, confidence: float) -> Link:
    """With too few runs, the intervals span the whole range, and there is no test."""
    measures = models.filter(["trace", *RIVALS])
    x = measures.to_numpy()
    y = _numbers(models["leaked"], "leaked")[:, 0]
    if np.ptp(y) == 0:
        raise ValueError("every model leaked alike, so there is nothing for a trace to predict")
    runs = pd.factorize(models["run"], sort=True)[0]
    frame = _alone(x, y, runs, seed, confidence)
    added = {"partial": np.nan, "p_value": np.nan}
    if _varies_enough(y, runs, confidence):
        added = _added(x[:, :1], y, x[:, 1:], runs, seed).iloc[0].to_dict()
    numbers = frame.iloc[0].to_dict() | added
    frame.insert(0, "measure", measures.columns)
    return Link(**numbers, frame=frame, confidence=confidence, models=models)


def _across_models_in_words(link: Link) -> str:
    each = [
        f"{row.spearman:z.2f} ({row.spearman_low:z.2f} to {row.spearman_high:z.2f}) for {row.measure.replace('_', ' ')}"
        for row in link.frame.itertuples()
    ]
    runs = link.models["run"].nunique()
    sentence = f"Over {len(link.models)} models, the rank correlation with leakage is {', '.join(each)}."
    if runs < min_groups(link.confidence):
        sentence += f" An interval needs {min_groups(link.confidence)} separate runs, and these are of {runs}."
    return sentence


def _pooled(x: Float[np.ndarray, "item layer"], weights: Any) -> Float[np.ndarray, "item 1"]:
    if weights is None:
        return _standardised(x).mean(1, keepdims=True)
    shares = np.asarray(weights, dtype=float)
    if shares.shape != x.shape[1:] or not (np.isfinite(shares).all() and shares.min() >= 0 and shares.sum() > 0):
        raise ValueError(f"`weights` must hold {x.shape[1]} numbers, one a layer, none negative and not all 0")
    return x @ shares[:, None] / shares.sum()


def _varies_enough(y: np.ndarray, group: Int[np.ndarray, " item"], confidence: float) -> bool:
    """No bootstrap or test can tell how a few leaks, or a few that did not leak, might have differed from others."""
    return len(set(group[y != stats.mode(y).mode])) >= min_groups(confidence)


def _alone(
    x: Float[np.ndarray, "item column"], y: np.ndarray, group: Int[np.ndarray, " item"], seed: int, confidence: float
) -> pd.DataFrame:
    """Each column's AUROC and rank correlation, with their intervals."""
    values = _agreement(x, y)
    reach = np.full_like(values, np.inf)
    if _varies_enough(y, group, confidence):
        reach = resampled_reach(lambda rows: _agreement(x[rows], y[rows]), y, group, confidence, seed)
    table = pd.DataFrame()
    for name, value, half, least in zip(("auroc", "spearman"), values, reach, (0, -1), strict=True):
        table[name] = value
        table[f"{name}_low"] = (value - half).clip(least)
        table[f"{name}_high"] = (value + half).clip(max=1)
    return table


def _added(
    x: Float[np.ndarray, "item column"], y: np.ndarray, controls: np.ndarray, group: Int[np.ndarray, " item"], seed: int
) -> pd.DataFrame:
    """The generalised covariance measure, which is right if the controls' effect on either side is modelled well."""
    basis = _basis(controls)
    both = _standardised(np.column_stack([y, x]))
    residuals = both - basis @ np.linalg.lstsq(basis, both, rcond=None)[0]
    unit = _standardised(residuals * (residuals.std(0) > 1e-6))
    products = unit[:, :1] * unit[:, 1:]
    sums = pd.DataFrame(products).groupby(group).sum().to_numpy()
    flipped = np.abs(flipped_sums(sums.T, sign_flips(len(sums), seed)).T) / np.linalg.norm(sums, axis=0).clip(1e-12)
    p_values = (flipped.max(1)[:, None] >= flipped[0] - 1e-9).mean(0)
    return pd.DataFrame({"partial": products.mean(0), "p_value": p_values})


def resampled_reach(
    statistic: Callable[[np.ndarray], np.ndarray], y: np.ndarray, groups: np.ndarray, confidence: float, seed: int
) -> np.ndarray:
    """`bootstrap_reach` for a statistic of some rows, which has values only where `y` varies among them."""
    everything = np.arange(len(y))
    nothing = np.full_like(statistic(everything), np.nan)

    def of_counts(counts: Int[np.ndarray, "resample item"]) -> np.ndarray:
        resamples = [everything.repeat(count) for count in counts]
        return np.stack([statistic(rows) if len(set(y[rows])) > 1 else nothing for rows in resamples], axis=-1)

    return bootstrap_reach(of_counts, groups, confidence, _RESAMPLES, seed)


def _agreement(x: Float[np.ndarray, "item column"], y: np.ndarray) -> Float[np.ndarray, "2 column"]:
    """AUROC (for grades, the share of unequal pairs that are put in order) and Spearman's correlation."""
    spearman = _standardised(stats.rankdata(y)) @ _standardised(stats.rankdata(x, axis=0)) / len(y)
    if len(np.unique(y)) == 2:
        return np.array([auroc(x, y == y.max()), spearman])
    return np.array([[(_somers_d(column, y) + 1) / 2 for column in x.T], spearman])


def _somers_d(x: np.ndarray, y: np.ndarray) -> float:
    """From Kendall's tau, which scipy computes far faster."""
    x_pairs, y_pairs = (len(y) ** 2 - np.square(np.unique(side, return_counts=True)[1]).sum() for side in (x, y))
    if not x_pairs:
        return 0.0
    return stats.kendalltau(x, y).statistic * np.sqrt(x_pairs / y_pairs)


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
