"""Drawings that several kinds of study share."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, ink
from vestige.analyses.report.views import StudyView


def dots(study: StudyView, ax: Axes, table: pd.DataFrame, by: str, value: str, label: str) -> None:
    """A row for each of `by`, with a mark for each model, and its interval if the table has one."""
    rows = pd.Index(table[by].unique())
    handles = []
    looks = {name: look for name, look in study.looks.items() if name in set(table["model"])}
    for number, (name, look) in enumerate(looks.items()):
        model_rows = table[table["model"] == name]
        places = rows.get_indexer(model_rows[by]) + 0.6 * ((number + 0.5) / len(looks) - 0.5)
        if f"{value}_low" in model_rows:
            ax.hlines(
                places, model_rows[f"{value}_low"], model_rows[f"{value}_high"], color=look["color"], linewidth=0.8
            )
        handles += ax.plot(
            model_rows[value],
            places,
            linestyle="",
            markersize=3.5,
            label=style.short(name, study.summary.index),
            **look,
        )
    ax.set_yticks(np.arange(len(rows)), [style.short(name, rows) for name in rows], parse_math=False, usetex=False)
    ax.axvline(0, color=GREY, linestyle=":", linewidth=0.8)
    ax.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    style.add_legend(ax, handles)


def curves(
    study: StudyView, ax: Axes, value: str, label: str, ceiling: tuple[str, str] | None = None, scale: str = "linear"
) -> None:
    """A column of `layers`, as a line a model. `ceiling` is another column that all share, and its name."""
    handles = []
    for name, look in study.looks.items():
        table = study.layers[study.layers["model"] == name]
        handles += ax.plot(
            table["layer"],
            table[value],
            markersize=3,
            label=style.short(name, study.summary.index),
            **look,
        )
    if ceiling:
        handles += ax.plot(table["layer"], table[ceiling[0]], color=ink(), marker="o", markersize=3, label=ceiling[1])
    ax.set(xlabel="Layer", ylabel=label, yscale=scale)
    if scale == "log":  # a power's exponent would be too small to print
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(LogFormatter())
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.add_legend(ax, handles)


def traces(study: StudyView, ax: Axes, model: str) -> None:
    """A heat map of one model's best probe variant, by part and by layer."""
    reading = study.summary.loc[model, "reading"]
    table = study.layers[(study.layers["model"] == model) & (study.layers["reading"] == reading)]
    base = "floor"
    label = "Score less the floor"
    if table["floor"].isna().all():
        base = "ceiling"
        label = "Score less the original's"
    table = table.assign(margin=table["score"] - table[base])
    grid = table.pivot(index="part", columns="layer", values="margin").loc[table["part"].unique()]
    style.layer_map(
        grid, ax, label, f"{style.short(model, study.summary.index)}, {reading} reading", cmap="cividis", vmin=-1
    )
    ax.set_yticks(range(len(grid)), grid.index)
    ax.set_ylabel(study.display["part"])
    if "above_floor" in table:
        marked = table[table["above_floor"].eq(True)]
        ax.plot(grid.columns.get_indexer(marked["layer"]), grid.index.get_indexer(marked["part"]), "k.", markersize=3)


def links(study: StudyView, ax: Axes) -> None:
    """Only a lone model has a band, since several would merge."""
    handles = []
    for name, look in study.looks.items():
        frame = study.links[study.links["model"] == name] if len(study.links) else study.links
        if len(frame):
            alone = len(frame) == len(study.links)
            handles.append(style.link(frame, ax, look, style.short(name, study.summary.index), band=alone))
    if handles:
        style.add_legend(ax, handles)
    else:
        style.nothing(ax, "No link could be measured")


LINKS = Drawing(
    links,
    "How well an item's trace predicts its outcome. Filled marks are layers at which it adds to the controls, such as "
    "the model's own output and the item's difficulty. An association does not show that the model uses the trace. "
    "With several models, the intervals are in the `links` table alone.",
)
TRACES = Drawing(
    traces,
    "Where the probe can read the withheld text. A dot marks a score that is significantly above the floor.",
    each=("original", "unlearned"),
    height=1.9,
)
