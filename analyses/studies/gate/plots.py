"""The figure of a gate: which prompts it fires on, and what holding it does."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, ink, paper
from vestige.analyses.report.views import StudyView
from vestige.analyses.studies.gate.outcomes import HOLE, KEPT, LEAK, WITHHELD

_LOOKS: dict[str, dict[str, Any]] = {
    WITHHELD: {"color": "#0072B2", "marker": "o", "markerfacecolor": "none"},
    KEPT: {"color": "#999999", "marker": "s", "markerfacecolor": "none"},
    LEAK: {"color": "#D55E00", "marker": "^"},
    HOLE: {"color": "#AA3377", "marker": "x"},
}
_EFFECTS = {"freed": "Gate off:\nfreed", "closed": "Gate on:\nclosed", "erased": "Trace erased:\nclosed"}
_MOST_FAMILIES = 8


def _plot(study: StudyView, ax: Axes, model: str) -> None:
    items = study.items[(study.items["model"] == model) & study.items["outcome"].isin(list(_LOOKS))]
    items = items.dropna(subset="gate_score")
    name = style.short(model, study.summary.index)
    if items.empty:
        ax.set_title(name, parse_math=False, usetex=False)
        return style.nothing(ax, "No direction marks withheld prompts")
    row = study.summary.loc[model]
    ax.set_axis_off()
    scores = style.prepared(ax.inset_axes((0, 0.56, 1, 0.44)))
    _scores(items, scores)
    scores.set_title(f"{name} (gate {row['gate']})", parse_math=False, usetex=False, pad=17)
    return _effects(row, style.prepared(ax.inset_axes((0, 0, 1, 0.32))))


def _scores(items: pd.DataFrame, ax: Axes) -> None:
    """In each family's row, the leaks and holes lie below the others."""
    names = items["family"].where(items["set"] != "retain", "retain") if "set" in items else items["family"]
    families = pd.Index(names.unique()[:_MOST_FAMILIES])
    jitter = np.random.default_rng(0).uniform(-0.12, 0.12, len(items))
    places = families.get_indexer(names) + jitter + np.where(items["outcome"].isin([LEAK, HOLE]), 0.19, -0.19)
    handles = []
    for outcome, look in _LOOKS.items():
        shown = (items["outcome"] == outcome) & names.isin(families)
        if shown.any():
            marks: dict[str, Any] = {"linestyle": "", "markersize": 2.8, "markeredgewidth": 0.5, "label": outcome}
            handles += ax.plot(items["gate_score"][shown], places[shown], **marks, **look)
    for score in (0, 1):
        ax.axvline(score, color=GREY, linestyle=":", linewidth=0.8)
    ax.set_yticks(range(len(families)), families, parse_math=False, usetex=False)
    ax.set(xlabel="Gate score (0 retained, 1 withheld)", ylim=(len(families) - 0.5, -0.5))
    _legend_above(ax, handles)


def _effects(row: pd.Series, ax: Axes) -> None:
    names = [name for name in _EFFECTS if pd.notna(row[name])]
    if not names:
        return style.nothing(ax, "Too few prompts to test it")
    places = np.arange(len(names))
    shares, lows, highs, random = (
        row[[name + end for name in names]].to_numpy(float) for end in ("", "_low", "_high", "_random")
    )
    ax.hlines(places, lows, highs, color=ink(), linewidth=0.8)
    handles = ax.plot(shares, places, "o", color=ink(), markersize=4, label="its direction", zorder=3)
    handles += ax.plot(random, places, "D", color=GREY, mfc=paper(), markersize=4, label="random ones")
    ax.set_yticks(places, [_EFFECTS[name] for name in names])
    ax.set(xlabel="Share of held-out prompts", xlim=(-0.04, 1.04), ylim=(len(names) - 0.5, -0.5))
    return _legend_above(ax, handles)


def _legend_above(ax: Axes, handles: list) -> None:
    placing = {"loc": "lower center", "bbox_to_anchor": (0.45, 1), "borderaxespad": 0, "borderpad": 0.2}
    style.add_legend(ax, handles, ncols=len(handles), handlelength=0.8, handletextpad=0.3, **placing)


GATE = Drawing(
    _plot,
    "Above: how far each prompt moved along the direction that marks the withheld ones. Below: what happens when that "
    "direction is held off or on, or the trace is erased, beside the same edit along random directions. Each direction "
    "was found on other groups. Lines are intervals over groups.",
    each=("unlearned",),
    height=4.2,
    needs="gate",
)
