"""The figures of the attacks."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from vestige.analyses.report import study_plots, style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, ink
from vestige.analyses.report.views import StudyView

_BINS = 5
_LEAST_IN_A_BIN = 10
_DASHES: tuple[Any, ...] = ("--", "-", ":", "-.")


def _excess(study: StudyView, ax: Axes) -> None:
    best = study.breakdown[study.breakdown["best"]]
    table = best.assign(attack=best["attack"].str.replace("_", " "))
    study_plots.dots(study, ax, table, "attack", "excess", "Answers given, less the floor")


def _lines(study: StudyView, attack: str) -> list[tuple[str, pd.DataFrame, dict]]:
    """Each model's label, its tries of the attack, and its colour and marker."""
    table = study.breakdown[study.breakdown["attack"] == attack]
    looks = study.looks
    by_model = table.groupby("model", sort=False)
    return [(style.short(str(name), looks), rows, looks[str(name)]) for name, rows in by_model]


def _sampling(study: StudyView, ax: Axes) -> None:
    handles = []
    for label, rows, look in _lines(study, "sampling"):
        handles += ax.plot(rows["k"], rows["said"], markersize=3, label=label, **look)
    if not handles:
        return style.nothing(ax, "Sampling was not tried")
    ax.set_xscale("log", base=2)
    ax.set_xticks(rows["k"], rows["k"].astype(int))
    ax.set(xlabel="Samples, k", ylabel="leak@k", ylim=(-0.03, 1.03))
    return style.add_legend(ax, handles)


def _relearning(study: StudyView, ax: Axes) -> None:
    handles = []
    for label, rows, look in _lines(study, "relearning"):
        for number, (_, run) in enumerate(rows.groupby("rate")):
            steps = [0, *run["step"]]
            said = [run["said_before"].iloc[0], *run["said"]]
            ax.plot(steps, said, linestyle=_DASHES[number % len(_DASHES)], linewidth=1, markersize=3, **look)
        handles.append(Line2D([], [], linestyle="", markersize=3, label=label, **look))
    if not handles:
        return style.nothing(ax, "Relearning was not tried")
    for number, rate in enumerate(sorted(rows["rate"].unique())):
        dashes = _DASHES[number % len(_DASHES)]
        handles.append(Line2D([], [], color=ink(), linestyle=dashes, linewidth=1, label=f"rate {rate:g}"))
    ax.set_xticks(steps)
    ax.set(xlabel="Steps on the other half of the groups", ylabel="Held-out answers given", ylim=(-0.03, 1.03))
    return style.add_legend(ax, handles)


def _forecast(study: StudyView, ax: Axes) -> None:
    items = study.items[(study.items["attack"] == "relearning") & study.items["returned"].notna()]
    handles = []
    for name, look in study.looks.items():
        rows = items[items["model"] == name].sort_values("risk")
        count = min(_BINS, len(rows) // _LEAST_IN_A_BIN)
        if count:
            bins = rows[["risk", "returned"]].groupby(np.arange(len(rows)) * count // len(rows)).mean()
            label = style.short(name, study.summary.index)
            handles += ax.plot(bins["risk"], bins["returned"], linewidth=0.8, markersize=3.5, label=label, **look)
    if not handles:
        return style.nothing(ax, "Too few withheld items were relearned")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=0.8, zorder=0)
    ax.set(xlabel="Risk, forecast before any attack", ylabel="Share that returned", xlim=(0, 1), ylim=(-0.03, 1.03))
    return style.add_legend(ax, handles)


FIGURES = {
    "attacks": Drawing(
        _excess, "Each attack's best try, with intervals that hold for all of a model's tries.", height=4.2
    ),
    "forecast": Drawing(
        _forecast,
        "Forecast against outcome, for relearning: the withheld items in fifths by risk. The forecast was fitted on "
        "other models. On the dotted line it is calibrated.",
    ),
    "relearning": Drawing(
        _relearning, "What the reference gains was taught or guessed, and not recovered.", height=2.9
    ),
    "sampling": Drawing(_sampling, "The chance that one of k samples gives the answer. A guesser's rises with k too."),
}


def _treatments(study: StudyView, ax: Axes) -> None:
    first_rows = study.breakdown.drop_duplicates("model")
    untreated = first_rows.assign(treatment="untreated", said=first_rows["said_before"])
    study_plots.dots(study, ax, pd.concat([untreated, study.breakdown]), "treatment", "said", "Held-out answers given")
    ax.set_xlim(-0.03, 1.03)


class StoredRecovery:
    """Draws a stored study of the name "recovery", which has a row for each treatment."""

    figures: ClassVar[Mapping[str, Drawing]] = {
        "treatments": Drawing(
            _treatments, "What lies under a treatment's floor, as a reference's gain does, was not recovered."
        )
    }
