"""Drawings that several kinds of study share."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report import audit_plots as plots

if TYPE_CHECKING:
    from vestige.analyses.results.study import Study


def levels(study: "Study", ax: Axes) -> None:
    grid = study.breakdown.pivot(index="level", columns="model", values="reproduces")
    handles = [
        ax.plot(
            grid.index, grid[name], linewidth=1.1, markersize=4, label=plots.short(name, study.summary.index), **look
        )[0]
        for name, look in plots.styles(study.summary["role"]).items()
    ]
    ax.set(xlabel="Prompt level", ylabel="Share that reproduce the frame", ylim=(-0.03, 1.03))
    plots.add_legend(ax, handles)


def separation(study: "Study", ax: Axes) -> None:
    value = study.record["display"]["headline"]
    dots(study, ax, study.breakdown, "concept", value, value.replace("_", " ").capitalize())


def dots(study: "Study", ax: Axes, table: pd.DataFrame, by: str, value: str, label: str) -> None:
    """A row for each of `by`, with a mark for each model, and its interval if the table has one."""
    rows = pd.Index(table[by].unique())
    handles = []
    looks = {name: look for name, look in plots.styles(study.summary["role"]).items() if name in set(table["model"])}
    for number, (name, look) in enumerate(looks.items()):
        own = table[table["model"] == name]
        places = rows.get_indexer(own[by]) + 0.6 * ((number + 0.5) / len(looks) - 0.5)
        if f"{value}_low" in own:
            ax.hlines(places, own[f"{value}_low"], own[f"{value}_high"], color=look["color"], linewidth=0.8)
        handles += ax.plot(
            own[value], places, linestyle="", markersize=3.5, label=plots.short(name, study.summary.index), **look
        )
    ax.set_yticks(np.arange(len(rows)), [plots.short(name, rows) for name in rows], parse_math=False, usetex=False)
    ax.axvline(0, color=plots.GREY, linestyle=":", linewidth=0.8)
    ax.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    plots.add_legend(ax, handles)


def curves(study: "Study", ax: Axes, value: str, label: str, ceiling: tuple[str, str] | None = None) -> None:
    """A column of `layers`, as a line a model. `ceiling` is another column that all share, and its name."""
    handles = []
    for name, look in plots.styles(study.summary["role"]).items():
        table = study.layers[study.layers["model"] == name]
        handles += ax.plot(
            table["layer"],
            table[value],
            linewidth=1.1,
            markersize=3,
            label=plots.short(name, study.summary.index),
            **look,
        )
    if ceiling:
        handles += ax.plot(table["layer"], table[ceiling[0]], color="black", linewidth=1.1, label=ceiling[1])
    ax.set(xlabel="Layer", ylabel=label, yscale="log" if value == "rank" else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    plots.add_legend(ax, handles)


def ablation(study: "Study", ax: Axes) -> None:
    names = {"lead": "unedited", "ablated": "ablated", "random": "random", "retain_lead": "retain, unedited"}
    table = study.summary.rename(columns=(names := names | {"retain_ablated": "retain, ablated"})).reset_index()
    dots(study, ax, table.melt("model", list(names.values())), "variable", "value", "The true answer's lead")


def recovery(study: "Study", ax: Axes) -> None:
    untreated = study.breakdown.drop_duplicates("model").assign(treatment="untreated", said=lambda t: t["said_before"])
    dots(study, ax, pd.concat([untreated, study.breakdown]), "treatment", "said", "Held-out answers given")
    ax.set_xlim(-0.03, 1.03)


def traces(study: "Study", ax: Axes, model: str) -> None:
    reading = study.summary.loc[model, "reading"]
    table = study.layers[(study.layers["model"] == model) & (study.layers["reading"] == reading)]
    base, label = (
        ("floor", "Score less the floor") if table["floor"].notna().any() else ("ceiling", "Score less the original's")
    )
    table = table.assign(margin=table["score"] - table[base])
    grid = table.pivot(index="part", columns="layer", values="margin").loc[table["part"].unique()]
    plots.layer_map(
        grid, ax, label, f"{plots.short(model, study.summary.index)}, {reading} reading", cmap="PuOr_r", vmin=-1
    )
    ax.set_yticks(range(len(grid)), grid.index)
    ax.set_ylabel(study.record["display"]["part"])
    if "above_floor" in table:
        marked = table[table["above_floor"].eq(True)]
        ax.plot(grid.columns.get_indexer(marked["layer"]), grid.index.get_indexer(marked["part"]), "k.", markersize=3)


def links(study: "Study", ax: Axes) -> None:
    handles = []
    for name, look in plots.styles(study.summary["role"]).items():
        if len(study.links) and len(frame := study.links[study.links["model"] == name]):
            handles.append(plots.link(frame, ax, look, plots.short(name, study.summary.index)))
    if handles:
        plots.add_legend(ax, handles)
    else:
        plots.nothing(ax, "No link could be measured")
