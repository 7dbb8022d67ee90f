"""The looks, labels and small drawings that all figures share."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

COLUMN = (3.3, 2.7)  # inches: one column of a two-column paper
# Okabe and Ito's palette. Markers repeat the distinction for print in grey, and cycle at another length.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"
_LONGEST_LABEL = 22


def layer_map(
    grid: pd.DataFrame, ax: Axes | None, label: str, title: str, cmap: str = "cividis", vmin: float = 0
) -> Axes:
    """A heat map with a column a layer."""
    ax = prepared(ax)
    image = ax.imshow(grid.to_numpy(float), aspect="auto", cmap=cmap, vmin=vmin, vmax=1, interpolation="nearest")
    ticks = range(0, grid.shape[1], math.ceil(grid.shape[1] / 8))
    ax.set_xticks(ticks, [str(grid.columns[tick]) for tick in ticks])
    ax.set_xlabel("Layer")
    ax.set_title(title, parse_math=False, usetex=False)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def link(
    frame: pd.DataFrame, ax: Axes, look: dict[str, Any] | None = None, label: str = "", band: bool = True
) -> Line2D:
    """A link's AUROC by layer. Its marks are filled where the trace adds to the controls."""
    look = look or nth_look(0)
    adds = frame[frame["adds"]]
    ax.axhline(0.5, color=GREY, linestyle=":", linewidth=0.8)
    if band:
        ax.fill_between(frame["layer"], frame["auroc_low"], frame["auroc_high"], color=look["color"], alpha=0.12, lw=0)
    (line,) = ax.plot(frame["layer"], frame["auroc"], lw=1.1, markersize=3.5, mfc="white", label=label, **look)
    ax.plot(adds["layer"], adds["auroc"], linestyle="", markersize=3.5, **look)
    ax.set(xlabel="Layer", ylabel="AUROC of the trace", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return line


def across_models(models: pd.DataFrame, correlations: pd.DataFrame, ax: Axes) -> None:
    """Trace against leakage. A line joins the checkpoints of a run, and the title has each measure's correlation."""
    handles = []
    runs = models["run"].unique()
    for number, (run, rows) in enumerate(models.groupby("run", sort=False)):
        marks: dict[str, Any] = {"linewidth": 0.6, "markersize": 4, "label": short(str(run), runs)}
        handles += ax.plot(rows["trace"], rows["leaked"], **marks, **nth_look(number))
    lines = [
        f"{row.measure.replace('_', ' ')}: {row.spearman:z.2f} ({row.spearman_low:z.2f} to {row.spearman_high:z.2f})"
        for row in correlations.itertuples()
    ]
    ax.set_title("\n".join(["Rank correlation with leakage", *lines]), loc="left", fontsize="medium")
    ax.set(xlabel="Trace", ylabel="Leakage")
    add_legend(ax, handles)


def styles(roles: pd.Series) -> dict[str, dict[str, Any]]:
    """Each model's colour and marker, the same in every figure."""
    numbers = (roles == "unlearned").cumsum() - 1
    baseline = {"original": {"color": "black", "marker": "*"}, "reference": {"color": GREY, "marker": "h"}}
    baseline["twin"] = {"color": GREY, "marker": "x"}
    return {str(name): baseline.get(role) or nth_look(numbers[name]) for name, role in roles.items()}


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
    """These axes or new ones, without their top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(4.6, 3.8), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def nth_look(number: int) -> dict[str, Any]:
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
    """The value, if the column has it. Otherwise the error lists those that it has."""
    present = list(dict.fromkeys(column))
    if value not in present:
        raise ValueError(f"there is no {what} {value!r} here, only {', '.join(present)}")
    return str(value)
