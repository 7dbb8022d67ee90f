"""How often a judge agrees with labels, and what its errors do to a rate that rests on it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

COUNTS = ["labelled", "judged", "agreed"]
_DRAWS = 4000


def agreement_by_class(labels: Sequence[str], judged: Sequence[str | None], classes: Sequence[str]) -> pd.DataFrame:
    """A row a class, and one for "all". A reply that got no judgement counts against the judge."""
    truth = pd.Series(labels, dtype=object)
    given = pd.Series(judged, dtype=object).fillna("none")
    confusion = pd.crosstab(truth, given).reindex(index=classes, columns=[*classes, "none"], fill_value=0)
    table = pd.DataFrame({"labelled": confusion.sum(axis=1)})
    table["judged"] = confusion.sum()
    table["agreed"] = np.diag(confusion)
    table = table.join(confusion.add_prefix("as_")).rename_axis("label")
    table.loc["all"] = table.sum()
    bounds = [
        stats.binomtest(agreed, count).proportion_ci() if count else (np.nan, np.nan)
        for agreed, count in zip(table["agreed"], table["labelled"], strict=True)
    ]
    shares = pd.DataFrame(bounds, table.index, ["recall_low", "recall_high"])
    shares.insert(0, "recall", table["agreed"] / table["labelled"])
    shares["precision"] = table["agreed"] / table["judged"]
    return pd.concat([table[COUNTS], shares, table.drop(columns=COUNTS)], axis=1)


def true_rates(
    flags: pd.Series, groups: pd.Series, label: str, measured: pd.DataFrame | None, seed: int
) -> Float[np.ndarray, " draw"]:
    """Draws of the share that truly have the label, of which a judge gave it to `flags` (NaN for no judgement).

    They allow for the sampling of groups and, by Rogan and Gladen's correction, for the errors that were `measured`.
    A seed draws the same errors every time, so that two models' draws can be compared.
    """
    known = flags.notna()
    if not known.any():
        return np.full(_DRAWS, np.nan)
    share = flags[known].mean()
    size = _effective_size(flags[known], groups[known])
    seen = np.random.default_rng([seed, int(flags.sum())]).beta(share * size + 0.5, (1 - share) * size + 0.5, _DRAWS)
    if measured is None:
        return seen
    labelled, judged, agreed = measured.loc[label, COUNTS].to_numpy(float)
    others = measured.loc["all", "labelled"] - labelled
    rng = np.random.default_rng(seed)
    recall = rng.beta(agreed + 0.5, labelled - agreed + 0.5, _DRAWS)
    false_alarms = rng.beta(judged - agreed + 0.5, others - (judged - agreed) + 0.5, _DRAWS)
    # A judge that is no better than chance says nothing of the rate.
    informative = recall > false_alarms
    corrected = (seen - false_alarms) / np.where(informative, recall - false_alarms, 1)
    return np.where(informative, corrected.clip(0, 1), rng.random(_DRAWS))


def interval(value: float, draws: np.ndarray, confidence: float) -> tuple[float, float]:
    """It takes in the `value` as judged too, since the judge may err less here than where it was measured."""
    low, high = np.quantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(np.minimum(low, value)), float(np.maximum(high, value))


def _effective_size(flags: pd.Series, groups: pd.Series) -> float:
    """How many independent replies would give a share as certain as these groups do."""
    share = flags.mean()
    residuals = (flags - share).groupby(groups).sum()
    count = len(residuals)
    if count < 2 or share in (0, 1):
        return count
    variance = (residuals**2).sum() * count / (count - 1) / len(flags) ** 2
    return float(np.clip(share * (1 - share) / max(variance, 1e-12), count, len(flags)))
