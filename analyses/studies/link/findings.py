"""A link as one model's part in a study. The link analysis, the attacks and the suites all report it in this way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link.association import NUMBERS, link
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.forecast import held_out_forecast

SHOWN = ["forecast_auroc", "forecast_gain", "forecast_gain_low", "forecast_gain_high"]  # in a report's summary


@dataclass(frozen=True)
class Outcome:
    """`leaked` is 1, 0, or NaN for an item that is left out. `prefix` names its columns, and `words` are a noun."""

    leaked: pd.Series
    words: str
    prefix: str = "forecast"


def linked(trace: Any, leaked: np.ndarray, noun: str = "leak", **options: Any) -> Finding:
    """`link` as a finding, or the reason why there is none. `noun` is the word for what the trace predicts."""
    try:
        if len(set(leaked)) < 2:
            raise ValueError(f"the items do not differ in {noun}, so there is nothing for a trace to predict")
        result = link(trace, leaked, **options)
    except ValueError as error:
        return Finding({f"link_{name}": np.nan for name in NUMBERS}, sentence=f"No link can be measured ({error}).")
    return Finding({f"link_{name}": getattr(result, name) for name in NUMBERS}, result.frame, result.describe(noun))


def link_features(features: Features, leaked: pd.Series, seed: int, confidence: float, noun: str = "leak") -> Finding:
    """Does the items' trace go with `leaked`, beyond their controls? NaN leaves an item out."""
    leaked = _known(features, leaked)
    rows = leaked.index
    by_layer = features.trace_by("layer").loc[rows]
    return linked(
        by_layer.to_numpy(),
        leaked.to_numpy(),
        noun,
        groups=features.groups[rows].to_numpy(),
        controls=features.controls.loc[rows].to_numpy(float),
        layers=list(by_layer),
        weights=features.weights.groupby("layer").sum().to_numpy(),
        seed=seed,
        confidence=confidence,
    )


def forecast_outcomes(
    features: Features, outcomes: Sequence[Outcome], subject: str, seed: int, confidence: float, noun: str = "leak"
) -> tuple[Finding, Finding, pd.DataFrame]:
    """Forecasts of all the outcomes, the link to the first, and each item's `trace`, `leaked` and `forecast` for that.

    `subject` is what the sentences call the trace.
    """
    numbers: dict[str, float] = {}
    sentences = []
    links = []
    forecasts = []
    for outcome in outcomes:
        tested = link_features(features, outcome.leaked, seed, confidence, noun)
        sizes, forecast = held_out_forecast(features, _known(features, outcome.leaked), confidence, seed)
        sizes["p_value"] = tested.numbers["link_p_value"]
        numbers |= {f"{outcome.prefix}_{name}": value for name, value in sizes.items()}
        is_shown = sizes["p_value"] <= 1 - confidence and tested.numbers["link_partial"] > 0
        sentences.append(_sentence(subject, outcome.words, sizes, is_shown))
        links.append(tested)
        forecasts.append(forecast)
    leaked = _known(features, outcomes[0].leaked)
    items = pd.DataFrame({"trace": features.trace, "leaked": leaked, "forecast": forecasts[0]}, features.traces.index)
    return Finding(numbers, sentence=" ".join(sentences)), links[0], items


def _known(features: Features, leaked: pd.Series) -> pd.Series:
    """The outcomes of the items that have one, and all their features."""
    is_whole = features.controls.assign(trace=features.trace).notna().all(axis=1)
    return leaked.astype(float).reindex(is_whole.index)[is_whole].dropna()


def _sentence(subject: str, outcome: str, sizes: dict[str, float], is_shown: bool) -> str:
    counts = f"{sizes['returned']:.0f} of {sizes['withheld']:.0f} items"
    if np.isnan(sizes["auroc"]):
        return f"No forecast of {outcome} can be tested ({counts}): each outcome needs more items and groups."
    verb = "forecasts" if is_shown else "is not shown to forecast"
    gain = f"{sizes['gain']:+z.2f} ({sizes['gain_low']:+z.2f} to {sizes['gain_high']:+z.2f})"
    return (
        f"{subject} {verb} {outcome} ({counts}) beyond the controls: AUROC {sizes['auroc']:.2f} with it and "
        f"{sizes['controls_auroc']:.2f} without, a gain of {gain}."
    )
