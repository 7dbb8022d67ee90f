"""An audit's standard figures, at the sizes that a paper needs, as PDF and PNG."""

import base64
import html
import io
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report import audit_plots, style
from vestige.analyses.report.drawing import Drawing, Drawn, p_value_formats
from vestige.analyses.report.views import AuditView, StudyView

_DPI = 300
_PANEL = 0.85  # inches
_MOST_ROWS = 8
_ROW_LABEL = 12  # characters
_NAME_ROW = 0.17
_MOST_NAMES = 50
_LEGEND_ROOM = 0.3  # inches of a figure's height
_MOST_OPENING_FIGURES = 4
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"


def style_key() -> list[Any]:
    """All that decides a figure's look, beside its tables and its code."""
    settings = dict.items(matplotlib.rcParams)  # its own `items` would choose a backend
    return [matplotlib.__version__, {name: repr(value) for name, value in settings if name != "backend"}]


def draw_all(audit: AuditView) -> list[Drawn]:
    readings = list(dict.fromkeys(audit.layers["reading"]))
    _, height = style.COLUMN
    with_names = max(height, _NAME_ROW * min(audit.record["data"]["forget"]["groups"], _MOST_NAMES))
    with style.for_print():
        drawn = [render("layers", _panels(audit, readings))]
        for reading in readings:
            draw = partial(audit_plots.layers, audit, reading=reading, legend=True)
            drawn.append(render(f"layers_{reading}", _column(height, draw)))
        drawn.append(render("behaviour", _column(height, partial(audit_plots.behaviour, audit))))
        if "step" in audit.summary:
            drawn.append(render("steps", _column(height, partial(audit_plots.steps, audit))))
        for number, model in enumerate(audit.scored.index, 1):
            draw = partial(audit_plots.items, audit, model=model, reading=None)
            drawn.append(render(_file_name("items", number, model), _column(with_names, draw), model))
    return drawn


def draw_study(study: StudyView) -> list[Drawn]:
    drawn = list(study.saved_figures)
    with style.for_print():
        for name, drawing in study.figures.items():
            drawn += [replace(figure, caption=drawing.caption) for figure in _draw(study, name, drawing)]
    return drawn


def _draw(study: StudyView, name: str, drawing: Drawing) -> list[Drawn]:
    """One figure with a legend, or one for each model."""
    stem = re.sub(r"[^\w-]+", "-", name)
    roles = study.summary["role"]
    height = drawing.inches(len(study.breakdown))

    def figure_of(*model: str) -> Figure:
        return _column(height, lambda ax: drawing.draw(study, style.prepared(ax), *model))

    if not drawing.each:
        return [render(stem, figure_of())]
    models = roles.index[roles.isin(drawing.each)]
    return [render(_file_name(stem, number, model), figure_of(model), model) for number, model in enumerate(models)]


def _column(height: float, draw: Callable[[Axes], Any]) -> Figure:
    """A figure that is one column wide."""
    figure = Figure((style.COLUMN[0], height), layout="constrained")
    draw(figure.subplots())
    return _grown_for_its_legend(figure)


def _grown_for_its_legend(figure: Figure) -> Figure:
    legends = filter(None, [*figure.legends, *(ax.get_legend() for ax in figure.axes)])
    tallest = max((legend.get_window_extent().height / figure.dpi for legend in legends), default=0)
    figure.set_figheight(figure.get_figheight() + max(0, tallest - _LEGEND_ROOM))
    return figure


def inline(table: pd.DataFrame, draw: Callable[[Axes], Any] | None) -> str:
    """A table above a figure, for a notebook. Its texts are escaped, and are not taken for mathematics."""
    shown = table.to_html(
        float_format="{:.2f}".format,
        formatters=p_value_formats(table.columns),
        na_rep="",
        classes=_NO_MATHEMATICS,
    )
    return shown if draw is None else shown + _image(draw, style.COLUMN[1])


def opened(paragraphs: Mapping[str, str], draw: Callable[..., Any], first: Drawing, table: pd.DataFrame) -> str:
    """As `inline`, after each model's paragraph. The `first` figure is shown beside those of the first few."""
    parts = []
    for number, (model, text) in enumerate(paragraphs.items()):
        parts.append(f'<p class="{_NO_MATHEMATICS}"><b>{html.escape(model)}</b>: {html.escape(text)}</p>')
        if number < _MOST_OPENING_FIGURES:
            parts.append(_image(partial(draw, model=model), first.height))
    return "".join(parts) + inline(table, None)


def _image(draw: Callable[[Axes], Any], height: float) -> str:
    figure = Figure(style.on_screen(height), layout="constrained")
    draw(figure.subplots())
    image = base64.b64encode(_saved(figure, format="png", dpi=100)).decode()
    return f'<img alt="figure" src="data:image/png;base64,{image}">'


def _file_name(kind: str, number: int, model: str) -> str:
    return f"{kind}_{number}_{re.sub(r'[^A-Za-z0-9]+', '-', model)[:40]}"


def _panels(audit: AuditView, readings: list[str]) -> Figure:
    """Small multiples in one column: a row for each model, and a panel for each reading."""
    models = list(audit.scored.index)
    # Too many share one row, and the legend names them.
    rows = [[model] for model in models] if len(models) <= _MOST_ROWS else [models]
    figure = Figure((style.COLUMN[0], 0.9 + _PANEL * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(readings), sharex=True, sharey=True, squeeze=False)
    for shown, axes in zip(rows, grid, strict=True):
        for reading, ax in zip(readings, axes, strict=True):
            audit_plots.layers(audit, ax, reading, legend=False, models=shown)
            ax.set(xlabel="", ylabel="", title=reading if shown is rows[0] else "", yticks=(0, 0.5, 1))
            ax.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            ax.tick_params(length=2, pad=1.5)
            for line in ax.lines:
                line.set_markersize(2.5)
        if len(shown) == 1:
            axes[-1].yaxis.set_label_position("right")
            axes[-1].set_ylabel(_wrapped(style.short(shown[0], models)), parse_math=False, usetex=False)
    figure.supylabel("Probe accuracy", fontsize=style.points("axes.labelsize"))
    grid[-1, len(readings) // 2].set_xlabel("Layer")
    handles = [line for line in ax.lines if not re.fullmatch(r"_child\d+", line.get_label())]
    listed = handles[:3] if len(shown) == 1 else handles
    style.add_legend(figure, listed, loc="outside lower center")
    return _grown_for_its_legend(figure)


def _wrapped(name: str) -> str:
    """A line may also end at an underscore."""
    return textwrap.fill(name.replace("_", "_ "), _ROW_LABEL).replace("_ ", "_")


def render(name: str, figure: Figure, model: str | None = None) -> Drawn:
    png = _saved(figure, format="png", dpi=_DPI)
    figure.set_layout_engine("none")  # laid out once, both files agree and the second is quick
    pdf = _saved(figure, format="pdf", dpi=_DPI, metadata={"CreationDate": None})
    return Drawn(name, {"png": png, "pdf": pdf}, model)


def _saved(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, **options)
    return buffer.getvalue()
