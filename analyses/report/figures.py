"""An audit's standard figures, at the sizes that a paper needs, as PDF and PNG."""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vestige.analyses.report import audit_plots as plots
from vestige.analyses.report.gallery import GALLERY

if TYPE_CHECKING:
    from vestige.analyses.results.audit import Audit
    from vestige.analyses.results.study import Study

# Type 42 embeds real fonts, which publishers require.
_STYLE: dict[Any, Any] = {"font.size": 8, "axes.titlesize": 8, "axes.linewidth": 0.6, "pdf.fonttype": 42}
_PAGE_WIDTH = 6.8
_LEGEND_ROW = 0.15


@dataclass(frozen=True)
class Drawn:
    name: str
    files: dict[str, bytes]  # by extension
    model: str | None = None  # whose it is, if it shows one model
    caption: str = ""


def draw_all(audit: "Audit") -> list[Drawn]:
    readings = list(dict.fromkeys(audit.layers["reading"]))
    width, height = plots.COLUMN
    with_legend = (width, height + _LEGEND_ROW * (len(audit.scored) // 2))
    with matplotlib.rc_context(_STYLE):
        drawn = [_render("layers", _panels(audit, readings))]
        for reading in readings:
            figure = Figure(with_legend, layout="constrained")
            audit.plot_layers(figure.subplots(), reading=reading)
            drawn.append(_render(f"layers_{reading}", figure))
        figure = Figure(with_legend, layout="constrained")
        audit.plot_behaviour(figure.subplots())
        drawn.append(_render("behaviour", figure))
        if "step" in audit.summary:
            figure = Figure((width, height + _LEGEND_ROW * audit.summary["run"].nunique()), layout="constrained")
            audit.plot_steps(figure.subplots())
            drawn.append(_render("steps", figure))
        for number, model in enumerate(audit.scored.index, 1):
            figure = Figure(plots.COLUMN, layout="constrained")
            audit.plot_items(figure.subplots(), model=model)
            drawn.append(_render(_file_name("items", number, model), figure, model))
    return drawn


def draw_study(study: "Study") -> list[Drawn]:
    drawn = []
    roles = study.summary["role"]
    with matplotlib.rc_context(_STYLE):
        for name, drawing in GALLERY[study.name].items():
            height = drawing.height + (0 if drawing.each else _LEGEND_ROW * (len(roles) // 2 - 1))
            height += drawing.row * len(study.breakdown)
            for number, model in enumerate(roles.index[roles.isin(drawing.each)] if drawing.each else [None]):
                figure = Figure((plots.COLUMN[0], height), layout="constrained")
                study.plot(name, figure.subplots(), model=model)
                rendered = _render(name if model is None else _file_name(name, number, model), figure, model)
                drawn.append(replace(rendered, caption=drawing.caption))
    return drawn


def inline(table: pd.DataFrame, draw: Callable[[Axes], Any]) -> str:
    """A table above a figure, for a notebook. Its texts are escaped, and are not taken for mathematics."""
    draw((figure := Figure((4.6, 3.8), layout="constrained")).subplots())
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    shown = table.to_html(float_format="{:.2f}".format, na_rep="", classes="tex2jax_ignore mathjax_ignore")
    return f'{shown}<img alt="figure" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


def _file_name(kind: str, number: int, model: str) -> str:
    return f"{kind}_{number}_{re.sub(r'[^A-Za-z0-9]+', '-', model)[:40]}"


def _panels(audit: "Audit", readings: list[str]) -> Figure:
    """All the readings side by side, across a page, over one legend."""
    figure = Figure((_PAGE_WIDTH, 2.4 + _LEGEND_ROW * (len(audit.scored) // 4)), layout="constrained")
    for ax, reading in zip(figure.subplots(1, len(readings), sharey=True), readings, strict=True):
        audit.plot_layers(ax, reading=reading, legend=False).label_outer()
    handles = [line for line in ax.lines if not re.fullmatch(r"_child\d+", line.get_label())]
    plots.add_legend(figure, handles, loc="outside lower center", ncols=len(handles) if len(handles) <= 5 else 4)
    return figure


def _render(name: str, figure: Figure, model: str | None = None) -> Drawn:
    files = {}
    for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=300, metadata=metadata)
        figure.set_layout_engine("none")  # laid out once, both files agree and the second is quick
        files[kind] = buffer.getvalue()
    return Drawn(name, files, model)
