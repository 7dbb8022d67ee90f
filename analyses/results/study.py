"""The result of a suite or a further analysis."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.analyses.results.folders import Format

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TABLES = ("summary", "breakdown", "items", "layers", "links")
STUDY = Format("study", _TABLES, _TABLES)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What a suite found. Its page in docs/ describes the columns.

    `summary` has a row a model, baselines included, with its `finding` in words. `breakdown` splits that by level or by
    concept, and `items` by prompt. `layers` has the probe's scores, and `links` how well they predict leaks.
    """

    name: str
    summary: pd.DataFrame
    breakdown: pd.DataFrame
    items: pd.DataFrame
    layers: pd.DataFrame
    links: pd.DataFrame
    record: dict[str, Any]

    @property
    def headline(self) -> pd.DataFrame:
        """The main columns of `summary`."""
        return self.summary[self.record["display"]["summary"]]

    def __repr__(self) -> str:
        return self.headline.to_string(float_format="{:.2f}".format)

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        return figures.inline(self.headline, lambda ax: self.plot(None, ax))

    def plot(self, figure: str | None = None, ax: "Axes | None" = None, *, model: str | None = None) -> "Axes":
        """Draw one of the report's figures, by default the first. Some show one `model`, by default the first."""
        from vestige.analyses.report import audit_plots as plots
        from vestige.analyses.report import gallery

        drawings = gallery.GALLERY[self.name]
        drawing = drawings[plots.known(figure or next(iter(drawings)), drawings, "figure")]
        roles = self.summary["role"]
        models = []
        if drawing.each:
            model = roles.index[roles == "unlearned"][0] if model is None else model
            models = [plots.known(model, roles.index[roles.isin(drawing.each)], "model")]
        drawing.draw(self, ax := plots.prepared(ax), *models)
        return ax

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, tables, figures and record, in place of any study there. Returns the report's path."""
        from vestige.analyses.report import figures
        from vestige.analyses.report import page as report

        STUDY.check(folder)
        drawn = figures.draw_study(self)
        files = STUDY.files(self, drawn) | {"report.html": report.render_study(self, drawn).encode()}
        STUDY.write(Path(folder), files, {"name": self.name, **self.record})
        return Path(folder) / "report.html"


def open_study(folder: str | os.PathLike[str]) -> Study:
    """Open a study that `Study.save` wrote. One that was part of an audit opens with it, in `Audit.studies`.

    >>> vg.lens(original, unlearned, forget=forget, retain=retain, out="lens").name == vg.open_study("lens").name
    True
    """
    with STUDY.reading(Path(folder)) as record:
        return Study(record.pop("name"), **STUDY.read_tables(Path(folder)), record=record)
