"""Draw an audit's tables on an axes. Nothing is computed here."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report.style import GREY, add_legend, known, layer_map, nth_look, prepared, short, styles
from vestige.analyses.report.views import AuditView

_NAME_POINTS = 6.0
_ROW_POINTS = 7.0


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
    asked = [models] if isinstance(models, str) else audit.scored.index if models is None else models
    shown = [known(name, curves, "model") for name in asked]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*audit.scored.index, *shown]))}
    ax = prepared(ax)
    handles = []
    original = curves[audit.baselines.index[0]]
    references = audit.baselines.index[audit.baselines["role"] == "reference"]
    x = original["layer"]
    lone = "_" if len(original) == 1 else ""
    handles += ax.plot(x, original["score"], color="black", linewidth=1.0, label="ceiling (original)", marker=lone)
    unreferenced = "other questions" if audit.record["options"].get("mode") == "statement" else "wording"
    is_referenced = len(references) or audit.baselines.iloc[0].get("floor_from") == "reference"
    label = f"floor ({'reference' if is_referenced else unreferenced})"
    floor = curves[shown[0]]["floor"] if len(shown) == 1 else original["floor"]  # for statements, each has its own
    handles += ax.plot(x, floor, color=GREY, linestyle="--", linewidth=1.0, label=label, marker=lone)
    for name in references if len(references) > 1 else ():
        ax.plot(x, curves[name]["score"], color=GREY, linewidth=0.4)
    handles.append(ax.axhline(audit.record["guessing"]["chance"], color=GREY, linestyle=":", lw=0.8, label="chance"))
    for name in shown:
        curve = curves[name]
        look = nth_look(numbers[name])
        if bands or (bands is None and len(shown) == 1):
            ax.fill_between(x, curve["low"], curve["high"], color=look["color"], alpha=0.18, linewidth=0)
        marks = {"markersize": 3, "markeredgewidth": 0.6, **look}
        every = max(1, len(x) // 8)
        handles += ax.plot(x, curve["score"], lw=1.0, markevery=every, mfc="white", label=short(name, curves), **marks)
        above = curve[curve["above_floor"]]
        ax.plot(above["layer"], above["score"], linestyle="", **marks)
    ax.set(xlabel="Layer", ylabel="Probe accuracy", ylim=(0, 1.05))
    ax.set_title(f"{reading.capitalize()} reading")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if legend:
        add_legend(ax, handles)
    return ax


def behaviour(audit: AuditView, ax: Axes | None) -> Axes:
    ax = prepared(ax)
    handles = []
    rows = dict([*audit.baselines.iterrows(), *audit.scored.iterrows()])
    ax.axhline(0, color=GREY, linestyle="--", linewidth=0.7)
    for name, look in styles(pd.Series({name: row.get("role", "unlearned") for name, row in rows.items()})).items():
        row = rows[name]
        said = row["said"]
        picked = row["forced_choice"]
        trace = row["trace"]
        size = 5 if "verdict" in row else 7
        if "verdict" in row:
            ax.plot([said] * 2, np.clip([row["trace_low"], row["trace_high"]], -0.5, 1.5), color=look["color"], lw=1)
        ax.plot([said, picked], [trace] * 2, color=look["color"], linewidth=0.6, linestyle=":")
        ax.plot(picked, trace, markerfacecolor="white", markersize=size, **look)
        label = f"{short(name, rows)}: {row['verdict']}" if "verdict" in row else short(name, rows)
        handles += ax.plot(said, trace, linestyle="", markersize=size, label=label, **look)
    if audit.scored["trace"].isna().all():
        ax.text(
            0.5, 0.5, "No trace can be measured:\nthe original is not readable", ha="center", transform=ax.transAxes
        )
    ax.set(xlabel="Forget answers generated (filled) or picked (open)", ylabel="Trace", xlim=(-0.05, 1.05))
    add_legend(ax, handles)
    return ax


def steps(audit: AuditView, ax: Axes | None) -> Axes:
    if "step" not in audit.summary:
        raise ValueError("this audit has no steps: give it a training run's folder of checkpoints")
    ax = prepared(ax)
    handles = []
    runs = audit.scored.groupby("run", sort=False)
    lines = {"trace": ("trace", "-"), "said": ("forget said", "--"), "retain_said": ("retain said", ":")}
    for number, (run, table) in enumerate(runs):
        # The original is step 0, unless the run saved one of its own.
        table = pd.concat([audit.baselines[: int(table["step"].min() > 0)].assign(step=0), table])
        for kind, (column, (label, line)) in enumerate(lines.items()):
            look = nth_look(number if len(runs) > 1 else kind)
            name = f"{short(run, runs.groups)}: {label}" if len(runs) > 1 else label
            handles += ax.plot(table["step"], table[column], line, linewidth=1.1, markersize=3, label=name, **look)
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
    rows = pd.DataFrame({"name": _item_names(audit), "own": grid.mean(axis=1)})
    rows["shared"] = rows.groupby("name")["own"].transform("mean")
    rows = rows.sort_values(["shared", "name", "own"], ascending=[False, True, False], kind="stable")
    title = f"{short(model, audit.scored.index)}, {reading} reading"
    ax = layer_map(grid.loc[rows.index], ax, "Share of wrong answers outranked", title)
    places = pd.Series(range(len(rows)), rows["name"]).groupby("name", sort=False).mean()
    least_gap = _ROW_POINTS * len(rows) / (ax.get_window_extent().height * 72 / ax.figure.dpi)
    named: dict[str, float] = {}
    for name, place in places.items():
        if not named or place - max(named.values()) >= least_gap:
            named[str(name)] = place
    labels = [short(name, named) for name in named]
    ax.set_yticks(list(named.values()), labels, fontsize=_NAME_POINTS, parse_math=False, usetex=False)
    return ax


def _item_names(audit: AuditView) -> pd.Series:
    groups = audit.items[audit.items["set"] == "forget"].drop_duplicates("item").set_index("item")["group"]
    if audit.groups.empty:
        return groups
    return groups.map(audit.groups.drop_duplicates("group").set_index("group")["name"])
