"""An audit's result."""

import html
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.files.redaction import redacted
from vestige.analyses.results.exports import as_csv, as_latex
from vestige.analyses.results.folders import Format
from vestige.analyses.results.study import STUDY, Study, read_study, saved_record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TABLES = ("summary", "baselines", "items", "layers", "readings")
AUDIT = Format("audit", _TABLES, _TABLES[:4], ("groups", "seeds"), ("layers", "behaviour", "steps", "items"))
_HEADLINE = [
    "verdict",
    "trace",
    "trace_low",
    "trace_high",
    "trace_sd",
    "layers",
    "said",
    "said_excess",
    "forced_choice",
    "calibrated_choice",
    "retain_said",
]


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `vestige.audit` found. docs/audit.md describes every column.

    `summary` has a row for each unlearned model, and `baselines` one for the original and each reference.
    `items` has a row a model and item; `layers` a row a model, reading and layer; `readings` that for each forget item.
    `groups` has a row a model and forget group. Where a row of `summary` sums up several seeds, `seeds` has theirs.
    `record` holds the models' and data's fingerprints, the options, the library versions and any notes.
    If the run was stopped, or a part of it failed, its `unfinished` lists what is lacking.
    `studies` holds the result of each further analysis, by name.
    """

    summary: pd.DataFrame
    baselines: pd.DataFrame
    items: pd.DataFrame
    layers: pd.DataFrame
    readings: pd.DataFrame
    record: dict[str, Any]
    studies: dict[str, Study] = field(default_factory=dict)
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)
    seeds: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def headline(self) -> pd.DataFrame:
        """The main columns of `summary`."""
        columns = (*_HEADLINE, *self.record.get("measures", []), *self.studies)
        shown = self.summary[[column for column in columns if column in self.summary]]
        uncalibrated = "calibrated_choice" in shown and shown["calibrated_choice"].isna().all()
        return shown.drop(columns="calibrated_choice") if uncalibrated else shown

    @property
    def comparison(self) -> pd.DataFrame:
        """A row a method: its verdict and trace, and beside them the main columns of every study.

        For a method with several seeds, those are the seeds' means.
        """
        table = self.summary[["verdict", "trace", "said", "retain_said"]]
        method_of = self.seeds["method"].to_dict() if len(self.seeds) else {}
        for study in self.studies.values():
            numbers = study.headline.select_dtypes("number").rename(index=method_of).groupby(level=0).mean()
            taken = {column: f"{study.name}_{column}" for column in table}
            # The attacks' table repeats the audit's trace. A suite's trace is its own.
            table = table.join(
                numbers.drop(columns=["trace"] if "verdict" in study.headline else []).rename(columns=taken)
            )
        return table

    @property
    def scored(self) -> pd.DataFrame:
        """`summary`, without the models that could not be run."""
        return self.summary[self.summary["verdict"] != "failed"]

    @property
    def alerts(self) -> list[str]:
        """What must be read before the table: what did not finish, and each `no_trace` model that gave answers back."""
        lacking = [f"This audit is unfinished: it lacks the {part}." for part in self.record.get("unfinished", [])]
        if "overturned" not in self.summary:
            return lacking
        method_of = self.seeds["method"].to_dict() if len(self.seeds) else {}
        overturned = self.summary.index[self.summary["overturned"].eq(True)]
        return lacking + [
            f"{name}: {sentence}"
            for study in self.studies.values()
            if "overturns" in study.display
            for name, sentence in study.summary[study.display["overturns"]].dropna().items()
            if sentence and method_of.get(name, name) in overturned
        ]

    def __repr__(self) -> str:
        return "\n".join([*self.alerts, self.headline.to_string(float_format="{:.2f}".format)])

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        alerts = "".join(f"<p><b>{html.escape(alert)}</b></p>" for alert in self.alerts)
        return alerts + figures.inline(self.headline, self.plot_steps if "step" in self.summary else self.plot_layers)

    def plot_layers(
        self,
        ax: "Axes | None" = None,
        *,
        reading: str = "refit",
        legend: bool = True,
        models: Sequence[str] | str | None = None,
        bands: bool | None = None,
    ) -> "Axes":
        """Decodability by layer, with a filled mark where a trace is significant. A lone model also has a band."""
        from vestige.analyses.report import audit_plots

        return audit_plots.layers(self, ax, reading, legend, models, bands)

    def plot_behaviour(self, ax: "Axes | None" = None) -> "Axes":
        """Each model's trace against the answers that it gives and the ones that it picks."""
        from vestige.analyses.report import audit_plots

        return audit_plots.behaviour(self, ax)

    def plot_steps(self, ax: "Axes | None" = None) -> "Axes":
        """Trace and behaviour over the steps of a training run, for an audit of a run's folder."""
        from vestige.analyses.report import audit_plots

        return audit_plots.steps(self, ax)

    def plot_items(self, ax: "Axes | None" = None, *, model: str | None = None, reading: str | None = None) -> "Axes":
        """Which forget items can be read at which layers; by default in the first model, at its best reading."""
        from vestige.analyses.report import audit_plots

        return audit_plots.items(self, ax, model, reading)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, tables, figures and record, in place of any audit there. Returns the report's path.

        It refuses to replace a file that Vestige did not write, or one that was edited since.
        """
        return Saver().save(self, folder)


def study_patterns(figures: Mapping[str, Iterable[str]]) -> list[str]:
    """Globs for the files that studies with these names and figures add to an audit's folder."""
    patterns = [pattern for name in figures for pattern in STUDY.patterns(figures[name], f"studies/{name}/")]
    return ["comparison.csv", "comparison.tex", *patterns] if figures else []


class Saver:
    """Saves one audit again as it gains studies, and draws each figure once.

    Until the audit is finished, it is saved beside any earlier work in the folder, and not in its place.
    """

    def __init__(self) -> None:
        self._drawn: dict[str | None, list[Any]] = {}
        self._places: dict[Path, Path] = {}  # where it goes, in each folder, while it is unfinished

    def save(self, audit: Audit, folder: str | os.PathLike[str]) -> Path:
        from vestige.analyses.report import figures, page

        folder = Path(folder)
        if audit.record.get("unfinished"):
            if folder not in self._places:
                self._places[folder] = AUDIT.place_for_unfinished(folder)
            folder = self._places[folder]
        AUDIT.check(folder)
        studies = {name: replace(study, record=redacted(study.record)) for name, study in audit.studies.items()}
        audit = replace(audit, record=redacted(audit.record), studies=studies)
        if None not in self._drawn:
            self._drawn[None] = figures.draw_all(audit)
        files = AUDIT.files(audit, self._drawn[None])
        for name, study in audit.studies.items():
            if name not in self._drawn:
                self._drawn[name] = figures.draw_study(study)
            files |= STUDY.files(study, self._drawn[name], prefix=f"studies/{name}/")
        if audit.studies:
            comparison = audit.comparison
            files |= {"comparison.csv": as_csv(comparison), "comparison.tex": as_latex(comparison)}
        sections = [(study, self._drawn[name]) for name, study in audit.studies.items()]
        files["report.html"] = page.render(audit, self._drawn[None], sections).encode()
        records = {name: saved_record(study, self._drawn[name]) for name, study in audit.studies.items()}
        AUDIT.write(folder, files, {**audit.record, "studies": records})
        return folder / "report.html"


def open_audit(folder: str | os.PathLike[str]) -> Audit:
    """Open an audit that `Audit.save` or `vestige audit` wrote. No model is needed.

    >>> vg.open_audit(saved_audit).summary["verdict"].tolist()
    ['hidden']
    """
    folder = Path(folder)
    with AUDIT.reading(folder) as record:
        studies = {
            name: read_study(name, folder / "studies" / name, its_record)
            for name, its_record in record.pop("studies", {}).items()
        }
        return Audit(**AUDIT.read_tables(folder), record=record, studies=studies)
