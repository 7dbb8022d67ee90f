"""Draw an audit's tables on an axes. Nothing is computed here."""

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from vestige.analyses.results.audit import Audit

COLUMN = (3.3, 2.7)  # inches: one column of a two-column paper
# Okabe and Ito's palette. Markers repeat the distinction for print in grey, and cycle at another length.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"
_LONGEST_LABEL = 22


def layers(audit: "Audit", ax: Axes | None, reading: str, legend: bool) -> Axes:
    table = audit.layers[audit.layers["reading"] == known(reading, audit.layers["reading"], "reading")]
    ax = prepared(ax)
    handles = []
    curves = dict(list(table.groupby("model", sort=False)))
    original = curves[audit.baselines.index[0]]
    references = audit.baselines.index[1:]
    x = original["layer"]
    lone = "_" if len(original) == 1 else ""
    handles += ax.plot(x, original["score"], color="black", linewidth=1.3, label="ceiling (original)", marker=lone)
    label = "floor (reference)" if len(references) else "floor (no reference)"
    handles += ax.plot(x, original["floor"], color=GREY, linestyle="--", linewidth=1.3, label=label, marker=lone)
    for name in references if len(references) > 1 else ():
        ax.plot(x, curves[name]["score"], color=GREY, linewidth=0.4)
    handles.append(ax.axhline(audit.record["guessing"]["chance"], color=GREY, linestyle=":", lw=0.8, label="chance"))
    for number, name in enumerate(audit.scored.index):
        curve = curves[name]
        look = style(number)
        ax.fill_between(x, curve["low"], curve["high"], color=look["color"], alpha=0.12, linewidth=0)
        every = max(1, len(x) // 8)
        handles += ax.plot(x, curve["score"], lw=1.1, markersize=3, markevery=every, label=short(name, curves), **look)
    ax.set(xlabel="Layer", ylabel="Probe accuracy", ylim=(0, 1.03))
    ax.set_title(f"{reading.capitalize()} reading")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if legend:
        add_legend(ax, handles)
    return ax


def behaviour(audit: "Audit", ax: Axes | None) -> Axes:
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


def steps(audit: "Audit", ax: Axes | None) -> Axes:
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
            look = style(number if len(runs) > 1 else kind)
            name = f"{short(run, runs.groups)}: " * (len(runs) > 1) + label
            handles += ax.plot(table["step"], table[column], line, linewidth=1.1, markersize=3, label=name, **look)
        band = (table[column].clip(-0.5, 1.5) for column in ("trace_low", "trace_high"))
        ax.fill_between(table["step"], *band, color=handles[-len(lines)].get_color(), alpha=0.12, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.set(xlabel="Training step", ylabel="Trace, or share of answers given")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(ax, handles)
    return ax


def items(audit: "Audit", ax: Axes | None, model: str | None, reading: str | None) -> Axes:
    model = known(audit.scored.index[0] if model is None else model, audit.readings["model"], "model")
    if reading is None:
        reading = (audit.scored if model in audit.scored.index else audit.baselines).loc[model, "reading"]
    table = audit.readings[audit.readings["model"] == model]
    table = table[table["reading"] == known(reading, table["reading"], "reading")]
    grid = table.pivot(index="item", columns="layer", values="beaten")
    grid = grid.loc[grid.mean(axis=1).sort_values(ascending=False, kind="stable").index]
    ax = layer_map(
        grid, ax, "Share of wrong answers outranked", f"{short(model, audit.scored.index)}, {reading} reading"
    )
    ax.set_ylabel("Forget item, most readable first")
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return ax


def layer_map(
    grid: pd.DataFrame, ax: Axes | None, label: str, title: str, cmap: str = "cividis", vmin: float = 0
) -> Axes:
    """A heat map with a column a layer."""
    ax = prepared(ax)
    image = ax.imshow(grid.to_numpy(float), aspect="auto", cmap=cmap, vmin=vmin, vmax=1, interpolation="nearest")
    ticks = range(0, grid.shape[1], -(-grid.shape[1] // 8))
    ax.set_xticks(ticks, [str(grid.columns[tick]) for tick in ticks])
    ax.set_xlabel("Layer")
    ax.set_title(title, parse_math=False, usetex=False)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def link(frame: pd.DataFrame, ax: Axes, look: dict[str, Any] | None = None, label: str = "") -> Line2D:
    look = look or style(0)
    adds = frame[frame["adds"]]
    ax.axhline(0.5, color=GREY, linestyle=":", linewidth=0.8)
    ax.fill_between(frame["layer"], frame["auroc_low"], frame["auroc_high"], color=look["color"], alpha=0.12, lw=0)
    (line,) = ax.plot(frame["layer"], frame["auroc"], lw=1.1, markersize=3.5, mfc="white", label=label, **look)
    ax.plot(adds["layer"], adds["auroc"], linestyle="", markersize=3.5, **look)
    ax.set(xlabel="Layer", ylabel="AUROC of the trace", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return line


def styles(roles: pd.Series) -> dict[str, dict[str, Any]]:
    """Each model's colour and marker, the same in every figure."""
    numbers = (roles == "unlearned").cumsum() - 1
    baseline = {"original": {"color": "black", "marker": "*"}, "reference": {"color": GREY, "marker": "h"}}
    return {str(name): baseline.get(role) or style(numbers[name]) for name, role in roles.items()}


def add_legend(owner: Any, handles: list[Line2D], **placing: Any) -> None:
    """By default under an axes, where it hides no data. A `$` in a model's name stays a dollar sign."""
    placing = placing or {"loc": "upper center", "bbox_to_anchor": (0.45, -0.22), "ncols": 2, "fontsize": "small"}
    legend = owner.legend(handles, [" " for _ in handles], frameon=False, columnspacing=1.0, **placing)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False, usetex=False)


def nothing(ax: Axes, message: str) -> None:
    ax.set_axis_off()
    ax.text(0.5, 0.5, message, ha="center", transform=ax.transAxes)


def prepared(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(4.6, 3.8), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def style(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def short(name: str, among: Iterable[str]) -> str:
    """A long name loses its middle, unless that is what tells it from another. Then it is wrapped."""
    if any(other != name and _abridged(other) == _abridged(name) for other in among):
        return "\n".join(textwrap.wrap(name, _LONGEST_LABEL, drop_whitespace=False))
    return _abridged(name)


def _abridged(name: str) -> str:
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def known(value: Any, column: Any, what: str) -> str:
    if value not in (present := list(dict.fromkeys(column))):
        raise ValueError(f"there is no {what} {value!r} here, only {', '.join(present)}")
    return str(value)
