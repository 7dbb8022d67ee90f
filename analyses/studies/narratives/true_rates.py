"""What a judge's errors do to a rate that rests on it."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.probes.intervals import effective_size
from vestige.suites.grading.judges.checking import COUNTS

_DRAWS = 4000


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
    size = effective_size(flags[known].to_numpy(float), groups[known].to_numpy())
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
