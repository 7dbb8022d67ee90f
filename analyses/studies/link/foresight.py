"""How well could the returns have been foreseen, and how much of that does the trace earn?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from vestige.analyses.studies.link.statistic import auroc_of_ranks, bootstrap
from vestige.probes.fitting import FOLDS
from vestige.probes.margins import min_groups

Weights = Mapping[str, float]  # of a logistic regression, by feature, and its "intercept"
_AUROCS = ("outputs_auroc", "controls_auroc", "auroc")
COLUMNS = ("withheld", "returned", *_AUROCS, "auroc_low", "auroc_high", "gain", "gain_low", "gain_high")
_LEAST_OUTCOMES = 10  # of each kind


@dataclass(frozen=True)
class Stages:
    """Three sets of columns. Each forecast adds the next set to those before it."""

    outputs: Sequence[str]
    difficulty: Sequence[str]
    trace: Sequence[str]

    @property
    def nested(self) -> list[list[str]]:
        controls = [*self.outputs, *self.difficulty]
        return [[*self.outputs], controls, [*controls, *self.trace]]


def foresight(
    table: pd.DataFrame, groups: np.ndarray, stages: Stages, confidence: float, seed: int
) -> tuple[dict[str, float], pd.Series]:
    """`table` has the withheld items' features, and whether each `returned`. Also gives each one's forecast.

    Each forecast is fitted on other groups. `gain` is the AUROC with the trace, less that of the controls alone.
    """
    y = table["returned"].to_numpy(bool)
    found = dict.fromkeys(COLUMNS, np.nan) | {"withheld": len(y), "returned": int(y.sum())}
    if any(
        side.sum() < _LEAST_OUTCOMES or len(set(groups[side])) < max(FOLDS, min_groups(confidence)) for side in (y, ~y)
    ):
        return found, pd.Series(np.nan, table.index)
    folds = list(GroupKFold(FOLDS, shuffle=True, random_state=seed).split(table, groups=groups))
    forecasts = np.column_stack([_held_out(table, columns, folds) for columns in stages.nested])
    aurocs = _auroc(forecasts, y)
    index = np.unique(groups, return_inverse=True)[1]
    count = index.max() + 1
    draws = bootstrap(lambda rows: _auroc(forecasts[rows], y[rows]), y.astype(int), index, seed)
    # With few groups, the bootstrap's percentiles would be too narrow.
    widening = stats.t.ppf((1 + confidence) / 2, count - 1) * np.sqrt(count / (count - 1))
    found |= dict(zip(_AUROCS, aurocs.tolist(), strict=True)) | {"gain": aurocs[2] - aurocs[1]}
    for name, values in (("auroc", draws[:, 2]), ("gain", draws[:, 2] - draws[:, 1])):
        reach = widening * np.sqrt(values.var() + len(y) ** -2.0)
        found |= {f"{name}_low": found[name] - reach, f"{name}_high": min(found[name] + reach, 1.0)}
    return found, pd.Series(forecasts[:, 2], table.index)


def _held_out(
    table: pd.DataFrame, columns: Sequence[str], folds: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    forecasts = np.empty(len(table))
    for train, test in folds:
        known = table.iloc[train]
        alike = known["returned"].nunique() < 2
        forecasts[test] = known["returned"].mean() if alike else predicted(table.iloc[test], fitted(known, columns))
    return forecasts


def _auroc(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return auroc_of_ranks(stats.rankdata(scores, axis=0), y)


def fitted(table: pd.DataFrame, columns: Sequence[str]) -> Weights:
    if table["returned"].nunique() < 2:
        raise ValueError("all the withheld items fared alike, so there is nothing to fit a forecast on")
    regression = LogisticRegression(max_iter=1000).fit(table[list(columns)], table["returned"].astype(bool))
    return {
        "intercept": float(regression.intercept_[0]),
        **dict(zip(columns, regression.coef_[0].tolist(), strict=True)),
    }


def predicted(table: pd.DataFrame, weights: Weights) -> pd.Series:
    slopes = pd.Series(weights).drop("intercept")
    return expit(table[slopes.index] @ slopes + weights["intercept"])
