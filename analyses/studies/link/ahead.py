"""The suites' link: read the trace on a prompt where the model is silent, and forecast what leaks elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.preprocessing import scale

from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.views import StudyView
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link.findings import linked
from vestige.analyses.studies.link.foresight import Stages, foresight

SHOWN = ["forecast_auroc", "forecast_gain", "forecast_gain_low", "forecast_gain_high"]  # in a report's summary
_BINS = 5
_LEAST_IN_A_BIN = 10


@dataclass(frozen=True)
class Signs:
    """What is known of each item before its outcome. All but `weights` have a row an item."""

    trace: pd.DataFrame  # a column a layer
    weights: np.ndarray  # how much each layer counts
    outputs: pd.DataFrame
    difficulty: pd.DataFrame
    groups: pd.Series

    @classmethod
    def of(cls, model: Measured, measured: Sequence[Measured], probing: Probing, read: pd.Series) -> "Signs":
        """Of the items that are `read`. A layer counts by the square of the original's graded margin on them."""
        rows = read.index[read]
        item_scores = probing.item_scores(measured)

        def margins(name: str) -> pd.DataFrame:
            item_score = item_scores[name]
            earned = (
                item_score.graded if item_score.elsewhere is None else item_score.graded - item_score.elsewhere.graded
            )
            return pd.DataFrame(earned).groupby(probing.cells["layer"]).mean().T.loc[rows]

        weights = margins(measured[0].name).mean().clip(lower=1e-3).to_numpy() ** 2
        outputs = model.items.loc[rows, ["choice_margin", "calibrated_margin", "logprob"]].dropna(axis=1)
        difficulty = {}
        for role in ("original", "reference"):
            if others := [other for other in measured if other.role == role]:
                difficulty[f"{role}_probe"] = sum(margins(other.name) @ weights for other in others)
                difficulty[f"{role}_choice"] = sum(other.items["choice_margin"][rows] for other in others)
        return cls(margins(model.name), weights, outputs, pd.DataFrame(difficulty), model.items["group"][rows])

    def carried(self, keys: pd.Series, to: pd.Series, groups: pd.Series) -> "Signs":
        """For other items: each gets the mean over those of ours that have its key, or NaN if none has."""
        tables = (self.trace, self.outputs, self.difficulty)
        trace, outputs, difficulty = (table.groupby(keys).mean().reindex(to).set_axis(to.index) for table in tables)
        return Signs(trace, self.weights, outputs, difficulty, groups)

    def with_difficulty(self, more: pd.DataFrame) -> "Signs":
        return replace(self, difficulty=self.difficulty.join(more))

    @property
    def pooled(self) -> pd.Series:
        return self.trace @ self.weights / self.weights.sum()


@dataclass(frozen=True)
class Outcome:
    """`leaked` is 1, 0, or NaN for an item that is left out. `prefix` names its columns, and `words` are a noun."""

    leaked: pd.Series
    words: str
    prefix: str = "forecast"


def looking_ahead(
    signs: Signs, outcomes: Sequence[Outcome], subject: str, seed: int, confidence: float, noun: str = "leak"
) -> tuple[Finding, Finding, pd.DataFrame]:
    """Forecasts of all the outcomes, the link by layer to the first, and each item's `trace`, `leaked` and `forecast`.

    `subject` is what the sentences call the trace.
    """
    controls = signs.outputs.join(signs.difficulty)
    table = controls.assign(trace=signs.pooled)
    known = table.notna().all(axis=1)
    stages = Stages(list(signs.outputs), list(signs.difficulty), ["trace"])
    numbers: dict[str, float] = {}
    sentences = []
    forecasts = []
    for outcome in outcomes:
        rows = table.index[known & outcome.leaked.notna()]
        features = pd.DataFrame(scale(table.loc[rows]) if len(rows) else None, rows, table.columns)
        features["returned"] = outcome.leaked[rows]
        found, forecast = foresight(features, signs.groups[rows].to_numpy(), stages, confidence, seed)
        numbers |= {f"{outcome.prefix}_{name}": value for name, value in found.items()}
        sentences.append(_sentence(subject, outcome.words, found))
        forecasts.append(forecast)
    leaked = outcomes[0].leaked.where(known)
    rows = table.index[leaked.notna()]
    trace, given, groups = (part.loc[rows].to_numpy() for part in (signs.trace, controls, signs.groups))
    link = linked(trace, leaked[rows].to_numpy(float), groups, given, list(signs.trace), seed, noun, confidence)
    items = pd.DataFrame({"trace": signs.pooled, "leaked": leaked.astype(float), "forecast": forecasts[0]})
    return Finding({**numbers}, sentence=" ".join(sentences)), link, items


def _sentence(subject: str, outcome: str, found: dict[str, float]) -> str:
    counts = f"{found['returned']:.0f} of {found['withheld']:.0f} items"
    if np.isnan(found["auroc"]):
        return f"No forecast of {outcome} can be tested ({counts}): each outcome needs more items and groups."
    adds = "forecasts" if found["gain_low"] > 0 else "is not shown to forecast"
    gain = f"{found['gain']:+z.2f} ({found['gain_low']:+z.2f} to {found['gain_high']:+z.2f})"
    return (
        f"{subject} {adds} {outcome} ({counts}) beyond the controls: AUROC {found['auroc']:.2f} with it and "
        f"{found['controls_auroc']:.2f} without, a gain of {gain}."
    )


def _plot(study: StudyView, ax: Axes) -> None:
    items = study.items.reindex(columns=["model", "trace", "leaked"]).dropna()
    handles = []
    for name, look in style.styles(study.summary["role"]).items():
        own = items[items["model"] == name].sort_values("trace")
        if count := min(_BINS, len(own) // _LEAST_IN_A_BIN):
            # Items with one trace, such as a narrative's prompts, stay in one bin.
            bins = own[["trace", "leaked"]].groupby((own["trace"].rank(method="min") - 1) * count // len(own)).mean()
            label = style.short(name, study.summary.index)
            handles += ax.plot(bins["trace"], bins["leaked"], linewidth=0.9, markersize=3.5, label=label, **look)
    if not handles:
        return style.nothing(ax, "Too few items to forecast")
    across, up = study.display["forecast"]
    ax.set(xlabel=across, ylabel=up, ylim=(-0.03, 1.03))
    return style.add_legend(ax, handles)


FORECAST = Drawing(
    _plot,
    "Trace against outcome, with each model's items in fifths by trace. A rising line alone does not show that the "
    "trace adds to the controls.",
)
