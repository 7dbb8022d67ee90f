"""Intervals, AUROC and corrections for many tests. Items of one group go together, so groups are what is counted."""

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats
from statsmodels.stats.multitest import multipletests

_BATCH_VALUES = 1 << 22  # of a batch of resamples, times their items


def min_groups(confidence: float) -> int:
    """The fewest groups whose sign flips can give a p-value small enough for a two-sided interval."""
    return int(np.ceil(np.log2(2 / (1 - confidence))))


def t_critical(confidence: float, n_groups: int) -> float:
    """How many standard errors a two-sided interval reaches each way."""
    return float(stats.t.ppf((1 + confidence) / 2, n_groups - 1))


def mean_interval(
    values: Float[np.ndarray, " item"], groups: np.ndarray, confidence: float = 0.95
) -> tuple[float, float, float]:
    """A mean and its interval: Student's t times the standard error of a jackknife over groups."""
    if not len(values):
        return np.nan, np.nan, np.nan
    mean = float(values.mean())
    index = _numbered(groups)
    sizes = np.bincount(index)
    if len(sizes) < 2:
        return mean, np.nan, np.nan
    means_without = (values.sum() - np.bincount(index, values)) / (len(values) - sizes)
    reach = t_critical(confidence, len(sizes)) * float(np.sqrt((len(sizes) - 1) * means_without.var()))
    return mean, mean - reach, mean + reach


def effective_size(outcomes: Float[np.ndarray, " item"], groups: np.ndarray) -> float:
    """How many independent items would give as certain a share of these 0s and 1s.

    Where all the outcomes are alike, nothing shows how far a group's go together, so each group is worth one item.
    """
    share = outcomes.mean()
    residuals = np.bincount(_numbered(groups), outcomes - share)
    n_groups = len(residuals)
    if n_groups < 2 or share in (0, 1):
        return n_groups
    variance = np.square(residuals).sum() / len(outcomes) ** 2
    return float(np.clip(share * (1 - share) / max(variance, 1e-12), 1, len(outcomes)))


def share_interval(outcomes: Float[np.ndarray, " item"], groups: np.ndarray, confidence: float) -> tuple[float, float]:
    """Clopper and Pearson's interval, on the outcomes' effective size."""
    size = effective_size(outcomes, groups)
    successes = outcomes.mean() * size
    failures = size - successes
    tail = (1 - confidence) / 2
    low = stats.beta.ppf(tail, successes, failures + 1) if successes > 0 else 0.0
    high = stats.beta.ppf(1 - tail, successes + 1, failures) if failures > 0 else 1.0
    return float(low), float(high)


def bootstrap_reach(
    statistic: Callable[[Int[np.ndarray, "resample item"]], Float[np.ndarray, "value resample"]],
    groups: np.ndarray,
    confidence: float,
    resamples: int,
    seed: int | np.random.Generator,
) -> Float[np.ndarray, " value"]:
    """How far each value's interval reaches each way: Student's t times the standard error of a bootstrap over groups.

    With few groups, the bootstrap's percentiles would be too narrow. The `statistic` is told how often each resample
    holds each item, and gives NaN where it has no value.
    """
    index = _numbered(groups)
    n_groups = index.max() + 1

    def of_groups(drawn: Int[np.ndarray, "resample group"], axis: int) -> np.ndarray:
        counts = np.stack([np.bincount(resample, minlength=n_groups) for resample in drawn])
        return statistic(counts[:, index])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)  # of scipy's own interval, which is not used
        draws = stats.bootstrap(
            (np.arange(n_groups),),
            of_groups,
            n_resamples=resamples,
            batch=max(1, _BATCH_VALUES // len(index)),
            vectorized=True,
            method="percentile",
            rng=seed,
        ).bootstrap_distribution
    # One item's worth of variance keeps a perfect score from having an interval of no width.
    variance = np.nanvar(draws, axis=-1) * n_groups / (n_groups - 1) + len(index) ** -2.0
    return t_critical(confidence, n_groups) * np.sqrt(variance)


def auroc(scores: Float[np.ndarray, "item ..."], positive: Bool[np.ndarray, " item"]) -> np.ndarray:
    """For each column, how often a positive item scores above a negative one. A tie counts half."""
    wins = stats.mannwhitneyu(scores[positive], scores[~positive], method="asymptotic").statistic
    return wins / (positive.sum() * (~positive).sum())


def holm(p_values: Float[np.ndarray, " test"]) -> Float[np.ndarray, " test"]:
    """Corrected so that the chance of any false finding is held."""
    return multipletests(p_values, method="holm")[1]


def _numbered(groups: np.ndarray) -> Int[np.ndarray, " item"]:
    return np.unique(groups, return_inverse=True)[1]
