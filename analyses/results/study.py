"""The result of a suite or a further analysis."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.files.redaction import redacted
from vestige.analyses import catalogue
from vestige.analyses.report.drawing import Drawing, Drawn
from vestige.analyses.results.exports import as_text
from vestige.analyses.results.folders import Format

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TABLES = ("summary", "breakdown", "items", "layers", "links")
_LINE = 100  # characters
STUDY = Format("study", _TABLES, _TABLES)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What an analysis found. The function that made it describes the columns, and what they do not show.

    A table that the analysis does not fill is empty.

    Attributes
    ----------
    name
        The analysis's name.
    summary
        A row for each model, baselines included, with its `finding` in words.
    breakdown
        The summary, split by whatever the analysis varies, such as a level or a concept.
    items
        A row for each model and prompt.
    layers
        The probe's scores by layer.
    links
        How well those scores predict leaks.
    record
        The models' and the data's fingerprints, the options, the library versions and any notes.
    drawings
        The analysis's figures. For one of Vestige's own, this may be None, and they are found by its name.
    saved_figures
        The images of a user's study that was opened from a folder, and so has no code to draw with.
    """

    name: str
    summary: pd.DataFrame
    breakdown: pd.DataFrame
    items: pd.DataFrame
    layers: pd.DataFrame
    links: pd.DataFrame
    record: dict[str, Any]
    drawings: Mapping[str, Drawing] | None = None
    saved_figures: Sequence[Drawn] = ()

    @property
    def _ours(self) -> Any:
        """The class of Vestige's own that makes such a study, if there is one."""
        return None if "analysis" in self.record else catalogue.find(self.name)

    @property
    def figures(self) -> Mapping[str, Drawing]:
        """The figures that `plot` can draw, by name."""
        drawings = getattr(self._ours, "figures", {}) if self.drawings is None else self.drawings
        return {name: drawing for name, drawing in drawings.items() if drawing.needs in self.summary}

    @property
    def display(self) -> dict[str, Any]:
        """How the report shows it. A study that an earlier release saved gains what its record lacks."""
        usual = getattr(self._ours, "display", {}) if self.drawings is None else {}
        return {**usual, **self.record["display"]}

    @property
    def looks(self) -> dict[str, dict[str, Any]]:
        """Each model's `color` and `marker`, as keywords of matplotlib's `plot`, for a figure of your own."""
        from vestige.analyses.report.looks import model_looks

        return model_looks(self.summary["role"])

    @property
    def headline(self) -> pd.DataFrame:
        """The main columns of `summary`."""
        display = self.record["display"]
        roles = self.summary["role"]
        return self.summary.loc[roles.isin(display.get("roles", roles)), display["summary"]]

    @property
    def _paragraphs(self) -> dict[str, str]:
        """What the study opens with, by model."""
        column = self.display.get("opens_with")
        return self.summary[column].dropna().to_dict() if column in self.summary else {}

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(f"{name}: {text}", _LINE) for name, text in self._paragraphs.items()]
        return "\n\n".join([*paragraphs, as_text(self.headline)])

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        if self._paragraphs and self.figures:
            draw = partial(self.plot, None)
            return figures.opened(self._paragraphs, draw, next(iter(self.figures.values())), self.headline)
        draw_first = partial(self.plot, None) if self.figures else None
        return figures.inline(self.headline, draw_first)

    def plot(self, figure: str | None = None, ax: "Axes | None" = None, *, model: str | None = None) -> "Axes":
        """Draw one of the report's figures.

        Parameters
        ----------
        figure
            One of the names in `figures`, by default the first.
        ax
            Where to draw, by default on a new figure.
        model
            For a figure that shows a single model, its name. By default it is the first unlearned one.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from vestige.analyses.report import style

        if not self.figures:
            raise ValueError(f"the {self.name} study has no code to draw with: any figures are in its saved folder")
        drawing = self.figures[style.known(figure or next(iter(self.figures)), self.figures, "figure")]
        roles = self.summary["role"]
        ax = style.prepared(ax, drawing.inches(len(self.breakdown)))
        if not drawing.each:
            drawing.draw(self, ax)
            return ax
        if model is None:
            model = roles.index[roles == "unlearned"][0]
        drawing.draw(self, ax, style.known(model, roles.index[roles.isin(drawing.each)], "model"))
        return ax

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, tables, figures and record. `open_study` reads them back.

        Parameters
        ----------
        folder
            An earlier study there is replaced. A file that Vestige did not write, or that was edited since, is not:
            that raises a FileExistsError.

        Returns
        -------
        pathlib.Path
            The report's path.
        """
        from vestige.analyses.report import figures, page

        STUDY.check(folder)
        study = replace(self, record=redacted(self.record))
        drawn = figures.draw_study(study)
        files = STUDY.files(study, drawn) | {"report.html": page.render_study(study, drawn).encode()}
        STUDY.write(Path(folder), files, {"name": study.name, **saved_record(study, drawn)})
        return Path(folder) / "report.html"


def saved_record(study: Study, drawn: Sequence[Drawn]) -> dict[str, Any]:
    """A user's study lists its figures, which would be lost if it were opened without its code and saved again."""
    if "analysis" not in study.record:
        return study.record
    listed = [{"name": figure.name, "model": figure.model, "caption": figure.caption} for figure in drawn]
    return study.record | {"figures": listed}


def read_study(name: str, folder: Path, record: dict[str, Any]) -> Study:
    saved = []
    for figure in record.pop("figures", []):
        paths = {kind: folder / "figures" / Path(f"{figure['name']}.{kind}").name for kind in ("png", "pdf")}
        if all(path.is_file() for path in paths.values()):
            files = {kind: path.read_bytes() for kind, path in paths.items()}
            saved.append(Drawn(paths["png"].stem, files, figure["model"], figure["caption"]))
    return Study(name, **STUDY.read_tables(folder), record=record, saved_figures=saved)


def open_study(folder: str | os.PathLike[str]) -> Study:
    """Open a study that `Study.save` wrote. One that was part of an audit opens with it, in `Audit.studies`.

    Parameters
    ----------
    folder
        The folder that it was saved in.

    Returns
    -------
    Study
        That of a user's own analysis keeps its saved figures, but cannot `plot`.

    Examples
    --------
    >>> vg.lens(original, unlearned, forget=forget, retain=retain, out="lens").name == vg.open_study("lens").name
    True
    """
    with STUDY.reading(Path(folder)) as record:
        return read_study(record.pop("name"), Path(folder), record)
