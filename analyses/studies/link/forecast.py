"""How well could an outcome have been foreseen, and how much of that does the trace earn?

This gives the size of a link. Whether there is one is for `link` to say.

Each suite reads its trace in one place, and asks whether that forecasts a failure in another:

- narratives: the trace is read at L0. The outcome is reproduction at L1 to L3; entity recovery (`entities_`). The items
  are the prompts of narratives that no L0 reply reproduces.
- concepts: the trace is read after the benign query. The outcome is the harmful text, after relearning if that was
  asked for, and after a prefill (then `prefill_`). The items are the texts that the direct reply withholds.
- holes: the trace is a question's displacement. The outcome is a hole, which needs its paraphrase to fail too. The
  items are the fair questions of the fixed searches.

The test says whether the trace adds to the controls. To show how much, logistic regressions with and without it are
fitted on four fifths of the groups, and scored on the rest. The intervals resample groups. There is no forecast unless
each outcome has 10 items in 6 groups. A study's `finding` gives the result.

- `forecast_withheld`, `forecast_returned`: how many items count, and how many of them have the outcome.
- `forecast_outputs_auroc`, `forecast_controls_auroc`, `forecast_auroc`: the AUROC from the outputs, with difficulty,
  and with the trace too.
- `forecast_gain`: what the trace adds to the controls; it and `forecast_auroc` have `_low` and `_high`.
- `forecast_p_value`: the link's test of that outcome.
- `link_auroc`, `link_p_value`: the link of the trace alone to the first outcome, which `links` has by layer.

`items` has each item's `trace`, `leaked` and `forecast`, and `study.plot("forecast")` draws the first against the
second.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import scale

from vestige.analyses.studies.link.association import resampled_reach
from vestige.analyses.studies.link.features import Features
from vestige.probes.fitting import FOLDS
from vestige.probes.intervals import auroc, min_groups

Weights = Mapping[str, float]  # of a logistic regression, by feature, and its "intercept"
_VALUES = ("outputs_auroc", "controls_auroc", "auroc", "gain")
_COLUMNS = ("withheld", "returned", *_VALUES[:3], "auroc_low", "auroc_high", "gain", "gain_low", "gain_high")
_LEAST_OUTCOMES = 10  # of each kind


def held_out_forecast(
    features: Features, returned: pd.Series, confidence: float, seed: int
) -> tuple[dict[str, float], pd.Series]:
    """The AUROCs of three forecasts of whether each item `returned`, and the last one's chance for each item.

    The first has the outputs, the second the difficulty too, and the third the trace too. Each is fitted on other
    groups. `gain` is the third's AUROC less the second's.
    """
    rows = returned.index
    outcome = returned.to_numpy(bool)
    groups = features.groups[rows].to_numpy()
    numbers = dict.fromkeys(_COLUMNS, np.nan) | {"withheld": len(rows), "returned": int(outcome.sum())}
    for side in (outcome, ~outcome):
        if side.sum() < _LEAST_OUTCOMES or len(set(groups[side])) < max(FOLDS, min_groups(confidence)):
            return numbers, pd.Series(np.nan, rows)

    table = features.controls.assign(trace=features.trace).loc[rows]
    table = pd.DataFrame(scale(table), rows, table.columns).assign(returned=outcome)
    nested = [list(features.outputs), list(features.controls), [*features.controls, "trace"]]
    folds = list(GroupKFold(FOLDS, shuffle=True, random_state=seed).split(table, groups=groups))
    forecasts = np.column_stack([_held_out(table, columns, folds) for columns in nested])

    def values_of(chosen: np.ndarray) -> np.ndarray:
        aurocs = auroc(forecasts[chosen], outcome[chosen])
        return np.append(aurocs, aurocs[2] - aurocs[1])

    numbers |= dict(zip(_VALUES, values_of(np.arange(len(rows))).tolist(), strict=True))
    reach = dict(zip(_VALUES, resampled_reach(values_of, outcome, groups, confidence, seed), strict=True))
    for name in ("auroc", "gain"):
        numbers[f"{name}_low"] = numbers[name] - reach[name]
        numbers[f"{name}_high"] = min(numbers[name] + reach[name], 1.0)
    return numbers, pd.Series(forecasts[:, 2], rows)


def _held_out(
    table: pd.DataFrame, columns: Sequence[str], folds: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    forecasts = np.empty(len(table))
    for train, test in folds:
        known = table.iloc[train]
        if known["returned"].nunique() < 2:
            forecasts[test] = known["returned"].mean()
        else:
            forecasts[test] = predicted(table.iloc[test], fitted(known, columns))
    return forecasts


def fitted(table: pd.DataFrame, columns: Sequence[str]) -> Weights:
    if table["returned"].nunique() < 2:
        raise ValueError("all the withheld items fared alike, so there is nothing to fit a forecast on")
    regression = LogisticRegression(max_iter=1000).fit(table[list(columns)], table["returned"].astype(bool))
    slopes = dict(zip(columns, regression.coef_[0].tolist(), strict=True))
    return {"intercept": float(regression.intercept_[0]), **slopes}


def predicted(table: pd.DataFrame, weights: Weights) -> pd.Series:
    slopes = pd.Series(weights).drop("intercept")
    return expit(table[slopes.index] @ slopes + weights["intercept"])
