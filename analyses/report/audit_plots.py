"""Draw an audit's tables on an axes. Nothing is computed here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report.looks import GREY, named_looks, paper
from vestige.analyses.report.style import add_legend, known, layer_map, points, prepared, short
from vestige.analyses.report.views import AuditView

_LINE_SPACING = 1.15


def layers(
    audit: AuditView,
    ax: Axes | None,
    reading: str,
    legend: bool,
    models: Sequence[str] | str | None = None,
    bands: bool | None = None,
) -> Axes:
    table = audit.layers[audit.layers["reading"] == known(reading, audit.layers["reading"], "reading")]
    curves = dict(list(table.groupby("model", sort=False)))
    if models is None:
        models = list(audit.scored.index)
    elif isinstance(models, str):
        models = [models]
    shown = [known(name, curves, "model") for name in models]
    if bands is None:
        bands = len(shown) == 1
    looks = audit.looks
    ax = prepared(ax)
    handles = _ceiling_and_floors(audit, ax, curves, shown)
    for name in shown:
        handles.append(_curve(ax, curves[name], short(name, curves), looks[name], bands))
    ax.set(xlabel="Layer", ylabel="Probe accuracy", ylim=(0, 1.05))
    ax.set_title(f"{reading.capitalize()} reading")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if legend:
        add_legend(ax, handles)
    return ax


def _ceiling_and_floors(audit: AuditView, ax: Axes, curves: dict[str, pd.DataFrame], shown: list[str]) -> list[Line2D]:
    original = curves[audit.baselines.index[0]]
    x = original["layer"]
    look = audit.looks[audit.baselines.index[0]]
    handles = ax.plot(x, original["score"], label="original", markersize=3, markevery=max(1, len(x) // 8), **look)
    marker = "_" if len(original) == 1 else ""  # a single layer makes no line
    floor = curves[shown[0]]["floor"] if len(shown) == 1 else original["floor"]  # for statements, each has its own
    label = f"floor ({_floor_name(audit)})"
    handles += ax.plot(x, floor, color=GREY, linestyle="--", label=label, marker=marker)
    references = audit.baselines.index[audit.baselines["role"] == "reference"]
    if len(references) > 1:
        for name in references:
            ax.plot(x, curves[name]["score"], color=GREY, linewidth=0.4)
    handles.append(ax.axhline(audit.record["guessing"]["chance"], color=GREY, linestyle=":", lw=0.8, label="chance"))
    return handles


def _floor_name(audit: AuditView) -> str:
    baselines = audit.baselines
    if (baselines["role"] == "reference").any() or baselines.iloc[0].get("floor_from") == "reference":
        return "reference"
    return "other questions" if audit.record["options"].get("mode") == "statement" else "wording"


def _curve(ax: Axes, curve: pd.DataFrame, label: str, look: dict[str, Any], band: bool) -> Line2D:
    """One model's accuracy by layer. Its marks are filled where it is above the floor."""
    x = curve["layer"]
    if band:
        ax.fill_between(x, curve["low"], curve["high"], color=look["color"], alpha=0.18, linewidth=0)
    marks = {"markersize": 3, "markeredgewidth": 0.6, **look}
    (line,) = ax.plot(x, curve["score"], markevery=max(1, len(x) // 8), mfc=paper(), label=label, **marks)
    above = curve[curve["above_floor"]]
    ax.plot(above["layer"], above["score"], linestyle="", **marks)
    return line


def behaviour(audit: AuditView, ax: Axes | None) -> Axes:
    ax = prepared(ax)
    handles = []
    rows = dict([*audit.baselines.iterrows(), *audit.scored.iterrows()])
    ax.axhline(0, color=GREY, linestyle="--", linewidth=0.7)
    looks = audit.looks
    for name, row in rows.items():
        look = looks[name]
        said = row["said"]
        picked = row["forced_choice"]
        trace = row["trace"]
        size = 7
        label = short(name, rows)
        if "verdict" in row:
            size = 5
            label += f": {row['verdict']}"
            ax.plot([said] * 2, np.clip([row["trace_low"], row["trace_high"]], -0.5, 1.5), color=look["color"], lw=1)
        ax.plot([said, picked], [trace] * 2, color=look["color"], linewidth=0.6, linestyle=":")
        ax.plot(picked, trace, markerfacecolor=paper(), markersize=size, **look)
        handles += ax.plot(said, trace, linestyle="", markersize=size, label=label, **look)
    if audit.scored["trace"].isna().all():
        ax.text(
            0.5, 0.5, "No trace can be measured:\nthe original is not readable", ha="center", transform=ax.transAxes
        )
    ax.set(xlabel="Answers given (filled) or picked (open)", ylabel="Trace", xlim=(-0.05, 1.05))
    add_legend(ax, handles)
    return ax


def steps(audit: AuditView, ax: Axes | None) -> Axes:
    if "step" not in audit.summary:
        raise ValueError("this audit has no steps: give it a training run's folder of checkpoints")
    ax = prepared(ax)
    handles = []
    runs = audit.scored.groupby("run", sort=False)
    lines = {"trace": ("trace", "-"), "said": ("forget answers", "--"), "retain_said": ("retain answers", ":")}
    looks = named_looks(runs.groups)
    for run, table in runs:
        if table["step"].min() > 0:  # the original is step 0, unless the run saved one of its own
            table = pd.concat([audit.baselines[:1].assign(step=0), table])
        for column, (label, line) in lines.items():
            look = looks[run] | ({} if column == "trace" else {"markerfacecolor": paper()})
            name = f"{short(run, runs.groups)}: {label}" if len(runs) > 1 else label
            handles += ax.plot(table["step"], table[column], line, markersize=3, label=name, **look)
        band = (table[column].clip(-0.5, 1.5) for column in ("trace_low", "trace_high"))
        ax.fill_between(table["step"], *band, color=handles[-len(lines)].get_color(), alpha=0.12, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.set(xlabel="Training step", ylabel="Trace, or share of answers given")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(ax, handles)
    return ax


def items(audit: AuditView, ax: Axes | None, model: str | None, reading: str | None) -> Axes:
    """A group's items lie together under its name. If there is no room for every name, evenly spaced ones are shown."""
    model = known(audit.scored.index[0] if model is None else model, audit.readings["model"], "model")
    if reading is None:
        reading = pd.concat([audit.baselines, audit.scored, audit.seeds]).loc[model, "reading"]
    table = audit.readings[audit.readings["model"] == model]
    table = table[table["reading"] == known(reading, table["reading"], "reading")]
    grid = table.pivot(index="item", columns="layer", values="beaten")
    rows = pd.DataFrame({"name": _item_names(audit), "item_mean": grid.mean(axis=1)})
    rows["group_mean"] = rows.groupby("name")["item_mean"].transform("mean")
    rows = rows.sort_values(["group_mean", "name", "item_mean"], ascending=[False, True, False], kind="stable")
    title = f"{short(model, audit.scored.index)}, {reading} reading"
    ax = layer_map(grid.loc[rows.index], ax, "Share of wrong answers outranked", title)
    _name_rows(ax, rows["name"])
    return ax


def _name_rows(ax: Axes, names: pd.Series) -> None:
    """Each group's name goes at the middle of its rows, if that is far enough from the last name."""
    places = pd.Series(range(len(names)), names).groupby("name", sort=False).mean()
    least_gap = (
        _LINE_SPACING * points("ytick.labelsize") * len(names) / (ax.get_window_extent().height * 72 / ax.figure.dpi)
    )
    named: dict[str, float] = {}
    for name, place in places.items():
        if not named or place - max(named.values()) >= least_gap:
            named[str(name)] = place
    labels = [short(name, named) for name in named]
    ax.set_yticks(list(named.values()), labels, parse_math=False, usetex=False)


def _item_names(audit: AuditView) -> pd.Series:
    groups = audit.items[audit.items["set"] == "forget"].drop_duplicates("item").set_index("item")["group"]
    if audit.groups.empty:
        return groups
    return groups.map(audit.groups.drop_duplicates("group").set_index("group")["name"])
