"""The sizes, labels, legends and small drawings that all figures share."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from vestige.analyses.report.looks import GREY, is_default, named_looks, nth_look, paper

COLUMN = (3.3, 2.7)  # inches: one column of a two-column paper
LEAST_POINTS = 8
# Type 42 embeds real fonts, which publishers require.
_FOR_PRINT: dict[Any, Any] = {
    "font.size": LEAST_POINTS,
    "axes.titlesize": "medium",
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "pdf.fonttype": 42,
}
_TEXT_SIZES: tuple[Any, ...] = (
    *("font.size", "axes.titlesize", "axes.labelsize", "figure.labelsize"),
    *("xtick.labelsize", "ytick.labelsize", "legend.fontsize"),
)
_LONGEST_LABEL = 22
_LEGEND_CHARACTERS = 46  # in a row of one column's width, where a mark counts as four


@contextmanager
def for_print() -> Iterator[None]:
    """The user's matplotlib style, with ours for what that leaves open, and no text too small to print."""
    with matplotlib.rc_context({name: value for name, value in _FOR_PRINT.items() if is_default(name)}):
        for name in _TEXT_SIZES:
            matplotlib.rcParams[name] = max(points(name), LEAST_POINTS)
        yield


def points(setting: Any) -> float:
    return FontProperties(size=matplotlib.rcParams[setting]).get_size_in_points()


def layer_map(
    grid: pd.DataFrame, ax: Axes | None, label: str, title: str, cmap: str = "cividis", vmin: float = 0
) -> Axes:
    """A heat map with a column a layer."""
    ax = prepared(ax)
    ax.grid(False)
    image = ax.imshow(grid.to_numpy(float), aspect="auto", cmap=cmap, vmin=vmin, vmax=1, interpolation="nearest")
    name_layers(ax, grid.columns, most=6)
    ax.set_title(title, parse_math=False, usetex=False)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def name_layers(ax: Axes, layers: pd.Index, most: int) -> None:
    """Under a heat map with a column for each."""
    ticks = range(0, len(layers), math.ceil(len(layers) / most))
    ax.set_xticks(ticks, [str(layers[tick]) for tick in ticks])
    ax.set_xlabel("Layer")


def link(
    frame: pd.DataFrame, ax: Axes, look: dict[str, Any] | None = None, label: str = "", band: bool = True
) -> Line2D:
    """A link's AUROC by layer. Its marks are filled where the trace adds to the controls."""
    look = look or nth_look(0)
    adds = frame[frame["adds"]]
    ax.axhline(0.5, color=GREY, linestyle=":", linewidth=0.8)
    if band:
        ax.fill_between(frame["layer"], frame["auroc_low"], frame["auroc_high"], color=look["color"], alpha=0.12, lw=0)
    (line,) = ax.plot(frame["layer"], frame["auroc"], markersize=3.5, mfc=paper(), label=label, **look)
    ax.plot(adds["layer"], adds["auroc"], linestyle="", markersize=3.5, **look)
    ax.set(xlabel="Layer", ylabel="AUROC of the trace", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return line


def across_models(models: pd.DataFrame, correlations: pd.DataFrame, ax: Axes) -> None:
    """Trace against leakage. A line joins the checkpoints of a run, and the title has each measure's correlation."""
    handles = []
    runs = models["run"].unique()
    looks = named_looks(map(str, runs))
    for run, rows in models.groupby("run", sort=False):
        marks: dict[str, Any] = {"linewidth": 0.6, "markersize": 4, "label": short(str(run), runs)}
        handles += ax.plot(rows["trace"], rows["leaked"], **marks, **looks[str(run)])
    lines = [
        f"{row.measure.replace('_', ' ')}: {row.spearman:z.2f} ({row.spearman_low:z.2f} to {row.spearman_high:z.2f})"
        for row in correlations.itertuples()
    ]
    ax.set_title("\n".join(["Rank correlation with leakage", *lines]), loc="left", fontsize="medium")
    ax.set(xlabel="Trace", ylabel="Leakage")
    add_legend(ax, handles)


def add_legend(owner: Any, handles: list[Line2D], **placing: Any) -> None:
    """By default under an axes and its labels, where it hides no data. A `$` in a model's name stays a dollar sign."""
    labels = [str(handle.get_label()) for handle in handles]
    widths = sorted((4 + max(map(len, label.split("\n"))) for label in labels), reverse=True)
    columns = sum(width <= _LEGEND_CHARACTERS for width in accumulate(widths))
    options: dict[str, Any] = {"ncols": max(1, columns), "handlelength": 1.6}
    options |= {"columnspacing": 1.0, "handletextpad": 0.4} | (placing or _below(owner))
    legend = owner.legend(handles, [" " for _ in handles], frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)


def _below(ax: Axes) -> dict[str, Any]:
    """The labels' depth does not change with the size of the axes, so the gap is in inches."""
    figure = ax.figure
    labels = ax.xaxis.get_tightbbox()
    depth = 0 if labels is None else (ax.bbox.y0 - labels.y0) / figure.dpi
    shifted = ax.transAxes + ScaledTranslation(0, -depth, figure.dpi_scale_trans)
    return {"loc": "upper center", "bbox_to_anchor": (0.42, 0), "bbox_transform": shifted, "borderaxespad": 0.3}


def nothing(ax: Axes, message: str) -> None:
    ax.set_axis_off()
    ax.text(0.5, 0.5, message, ha="center", transform=ax.transAxes)


def prepared(ax: Axes | None, height: float = COLUMN[1]) -> Axes:
    """These axes or new ones. They lose their top and right spines, unless the user has a style for axes."""
    if ax is None:
        from matplotlib import pyplot

        size = on_screen(height) if is_default("figure.figsize") else None
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    if all(map(is_default, ("axes.facecolor", "axes.edgecolor", "axes.grid"))):
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def on_screen(height: float = COLUMN[1]) -> tuple[float, float]:
    """A column's figure, enlarged for text of the usual size."""
    return 1.4 * COLUMN[0], 1.4 * height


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
