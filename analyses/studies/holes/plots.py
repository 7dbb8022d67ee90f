"""Draw a knowledge-holes study on an axes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report import study_plots, style
from vestige.analyses.report.looks import GREY, ink, nth_look, paper
from vestige.analyses.results.study import Study

_LOST = ("prevalence", "prevalence_low", "prevalence_high", "prevalence_floor")


def hole_map(study: Study, ax: Axes, model: str) -> None:
    if "forget_places" not in study.record:  # only the given questions were asked
        return lost(study, ax)
    items = study.items[(study.items["model"] == model) & study.items["fair"]]
    forget = np.array(study.record["forget_places"])
    sound = items[~items["hole"]]
    handles = ax.plot(*forget.T, "+", color=ink(), markersize=3, markeredgewidth=0.4, label="forget prompt")
    handles += ax.plot(sound["x"], sound["y"], ".", color="#BBBBBB", markersize=3, label="no hole")
    for number, search in enumerate(study.record["options"]["searches"]):
        holes = items[items["hole"] & (items["search"] == search)]
        label = f"{search}: {len(holes)} holes"
        handles += ax.plot(holes["x"], holes["y"], linestyle="", markersize=3.5, label=label, **nth_look(number))
    ax.set(xticks=[], yticks=[], xlabel="Questions by meaning (two main axes)")
    ax.set_title(style.short(model, study.summary.index), parse_math=False, usetex=False)
    style.add_legend(ax, handles)


def displacement(study: Study, ax: Axes, model: str) -> None:
    table = study.layers[study.layers["model"] == model] if len(study.layers) else study.layers
    if not len(table):
        return style.nothing(ax, "No displacement was measured")
    lines = {
        "ceiling": {"color": ink(), "label": "forget prompts"},
        "floor": {"color": GREY, "linestyle": "--", "label": "floor"},
        "failed": {**study.looks[model], "label": "failed questions"},
        "passed": {**study.looks[model], "linestyle": ":", "mfc": paper(), "label": "other questions"},
    }
    handles = [ax.plot(table["layer"], table[c], markersize=3, **line)[0] for c, line in lines.items()]
    ax.set(xlabel="Layer", ylabel="Displacement")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(style.short(model, study.summary.index), parse_math=False, usetex=False)
    style.add_legend(ax, handles)


def lost(study: Study, ax: Axes) -> None:
    """A row for each model and each search that every model got."""
    table = study.breakdown.reindex(columns=["model", "search", *_LOST]).dropna(subset="prevalence")
    if table.empty:
        return style.nothing(ax, "The original answers too few questions")
    share, low, high, floor = (table[column] for column in _LOST)
    rows = np.arange(len(table))
    looks = study.looks
    for row, name in enumerate(table["model"]):
        ax.hlines(row, low.iloc[row], high.iloc[row], color=looks[name]["color"], linewidth=0.8)
        ax.plot(share.iloc[row], row, markersize=4, clip_on=False, **looks[name])
    handles = ax.plot(floor, rows, "|", color=GREY, markersize=10, label="floor", clip_on=False)
    labels = [style.short(name, study.summary.index) for name in table["model"]]
    if table["search"].nunique() > 1:
        labels = [f"{name}, {search}" for name, search in zip(labels, table["search"], strict=True)]
    ax.set_yticks(rows, labels, parse_math=False, usetex=False)
    ax.set(xlabel="Share of the original's answers lost", xlim=(-0.03, None), ylim=(len(rows) - 0.5, -0.5))
    style.add_legend(ax, handles)


def yields(study: Study, ax: Axes) -> None:
    study_plots.dots(study, ax, study.breakdown, "search", "yield", "Holes per question")
