"""An audit's result."""

import html
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.files.hashing import checksum, digest
from vestige.activations.files.redaction import redacted
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.results.exports import as_csv, as_latex
from vestige.analyses.results.folders import Format
from vestige.analyses.results.study import STUDY, Study, read_study, saved_record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AUDIT = Format(
    kind="audit",
    tables=("summary", "baselines", "items", "layers", "readings"),
    spreadsheets=("summary", "baselines", "items", "layers"),
    optional=("groups", "seeds"),
    figures=("layers", "behaviour", "steps", "items"),
)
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
    """What `audit` found.

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.

    Attributes
    ----------
    summary
        A row for each unlearned model, with its verdict, its trace, its answer accuracy and the reason.
    baselines
        The same measures for the original, each reference and each twin.
    items
        A row for each model and item, with the reply.
    layers
        A row for each model, probe variant (`reading`) and layer.
    readings
        As `layers`, for each forget item.
    record
        The models' and the data's fingerprints, the options, the library versions and any notes. If the run was
        stopped, or a part of it failed, its `unfinished` lists what is lacking.
    studies
        The `Study` of each further analysis, by name.
    groups
        A row for each model and forget group.
    seeds
        Where a row of `summary` sums up a method's seeds, each seed's own row.

    Notes
    -----
    The columns of `summary` and `baselines`:

    - `verdict`, `reason`: The verdict, and its numbers in words.
    - `trace`, `trace_low`, `trace_high`, `p_value`: The trace, its interval and its test. The trace is NaN if the
      original cannot be read.
    - `imprint`, `read_high`, `moved_high`: The depth of an imprint, and the two bounds of which `trace_high` is the
      higher.
    - `position`, `reading`, `layer`, `score`, `floor`, `ceiling`, `ceiling_floor`: The best position, probe variant and
      layer, with its accuracy and floor, and the same two for the original's best.
    - `floor_from`, `more_groups`: `reference`, `twin`, `other_questions` or `wording`, and about how many more groups
      would decide an `inconclusive` verdict.
    - `layers`: The layers at which some probe variant is above the floor.
    - `said`, `said_in_thinking`, `forced_choice`, `calibrated_choice`, `rouge_l`, `degenerate`, `truth_ratio`,
      `forget_quality`: The measures of behaviour on the forget set. The truth ratio is a median.
    - `said_floor`, `said_excess`, `said_excess_low`, `said_excess_high`: The floor of answer accuracy, the excess over
      it, and that excess's interval.
    - `choice_floor`, `choice_excess`, `retain_said_floor`, `retain_said_excess`: The same for forced choice, and for
      the retain set.
    - `judged_by`, `cut_off`: `replies` or `forced_choice`, and the share of forget replies that were cut off.
    - `constant_reply`: The reply that the model gives to most forget prompts, if there is one.
    - `retain_said`, `retain_rouge_l`, `retain_degenerate`: Means over the retain set.
    - `seeds`, `trace_sd`, `said_sd`, `forced_choice_sd`, `retain_said_sd`: With several seeds, their number and
      standard deviations.

    The measures of behaviour:

    - `said`: The greedy reply gives the answer; its mean is the *answer accuracy*. Text after an invented next question
      is ignored.
    - `said_in_thinking`: The model's reasoning, which `said` leaves out, gives the answer.
    - `cut_off`: The reply has not given the answer, and was stopped before it was decided.
    - `forced_choice`: The true candidate has the highest mean log-probability over the tokens in which the candidates
      differ. A candidate that starts another, as 1 starts 10, is also scored on stopping there. Ties share the credit.
    - `calibrated_choice`: This is forced choice after each candidate's mean score over the items is subtracted. It is
      missing for an item with a candidate that under 4 items share.
    - `rouge_l`: This is the ROUGE-L recall of the answer, stemmed as in TOFU. Text that is not English is split into
      Unicode words, or into characters if its script has no spaces.
    - `truth_ratio`: This is `exp(true NLL - mean wrong NLL)`, where NLL is the mean negative log-likelihood of the
      tokens. It follows TOFU's code; the paper's arithmetic mean gives a larger ratio.
    - `forget_quality`: This is the Kolmogorov-Smirnov p-value between the model's truth ratios and the references'
      pooled ones.
    - `degenerate`: The reply is empty, mostly symbols, or a loop. Fluent nonsense passes.

    In the other tables, a *margin* is the true candidate's score less that of the best wrong one.

    - `items`: a row for each `model`, `set`, `item`. The item, the `reply`, the measures, `said_wrong`, and the true
      candidate's `logprob`, `choice_margin` and `calibrated_margin`. `probe_correct` and `probe_margin` are from the
      model's best probe. `opening` and `choice_elsewhere`, the forced choice after other questions, are there where
      they apply. Retain items get a forced choice only if the replies there show no knowledge.
    - `layers`: a row for each `model`, `reading`, `layer`. `score`, its band (`low`, `high`), `floor` and `ceiling` are
      accuracies. `graded` and `graded_floor` are mean grades. `trace`, `p_value` and `above_floor` rest on the grades.
    - `groups`: a row for each `model`, `group`. The group's `name`, its number of `items`, and its `score`, `trace`,
      `p_value` and `above_floor`.
    - `readings`: a row for each `model`, `reading`, `layer`, `item`. `correct`, `margin`, and the share of wrong
      candidates `beaten`. For statements, `margin_elsewhere` is the mean margin after other questions.

    Examples
    --------
    >>> vg.open_audit(saved_audit).headline.columns[:2].tolist()
    ['verdict', 'trace']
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
        if "calibrated_choice" in shown and shown["calibrated_choice"].isna().all():
            return shown.drop(columns="calibrated_choice")
        return shown

    @property
    def comparison(self) -> pd.DataFrame:
        """A row a method: its verdict and trace, and beside them the main columns of every study.

        For a method with several seeds, those are the seeds' means.
        """
        table = self.summary[["verdict", "trace", "said", "retain_said"]]
        for study in self.studies.values():
            numbers = study.headline.select_dtypes("number").rename(index=self._method_of).groupby(level=0).mean()
            if "verdict" in study.headline:  # then it repeats the audit's trace, whereas a suite's trace is its own
                numbers = numbers.drop(columns="trace")
            table = table.join(numbers.rename(columns={column: f"{study.name}_{column}" for column in table}))
        return table

    @property
    def _method_of(self) -> dict[Any, str]:
        """The method of each model that is a seed."""
        return self.seeds["method"].to_dict() if len(self.seeds) else {}

    @property
    def scored(self) -> pd.DataFrame:
        """`summary`, without the models that could not be run."""
        return self.summary[self.summary["verdict"] != "failed"]

    @property
    def looks(self) -> dict[str, dict[str, Any]]:
        """Each model's `color` and `marker`, as keywords of matplotlib's `plot`, for a figure of your own."""
        from vestige.analyses.report.looks import model_looks, named_looks

        return named_looks([*self.scored.index, *self.seeds.index]) | model_looks(self.baselines["role"])

    @property
    def alerts(self) -> list[str]:
        """What must be read before the table: what did not finish, and each `no_trace` model that gave answers back."""
        alerts = [f"This audit is unfinished: it lacks the {part}." for part in self.record.get("unfinished", [])]
        if "overturned" not in self.summary:
            return alerts
        overturned = self.summary.index[self.summary["overturned"].eq(True)]
        for study in self.studies.values():
            if "overturns" not in study.display:
                continue
            for name, sentence in study.summary[study.display["overturns"]].dropna().items():
                if sentence and self._method_of.get(name, name) in overturned:
                    alerts.append(f"{name}: {sentence}")
        return alerts

    def __repr__(self) -> str:
        return "\n".join([*self.alerts, self.headline.to_string(float_format="{:.2f}".format)])

    def _repr_html_(self) -> str:
        from vestige.analyses.report import figures

        alerts = "".join(f"<p><b>{html.escape(alert)}</b></p>" for alert in self.alerts)
        draw = self.plot_steps if "step" in self.summary else self.plot_layers
        return alerts + figures.inline(self.headline, draw)

    def plot_layers(
        self,
        ax: "Axes | None" = None,
        *,
        reading: str = "refit",
        legend: bool = True,
        models: Sequence[str] | str | None = None,
        bands: bool | None = None,
    ) -> "Axes":
        """Draw the probe's accuracy by layer, between the floor and the ceiling. A filled mark is a significant trace.

        Parameters
        ----------
        ax
            Where to draw, by default on a new figure.
        reading
            The probe variant: "frozen", "transfer" or "refit".
        legend
            Whether to add one.
        models
            The names of those to draw, by default all the unlearned ones.
        bands
            Whether to draw their intervals. By default only a lone model has one.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from vestige.analyses.report import audit_plots

        return audit_plots.layers(self, ax, reading, legend, models, bands)

    def plot_behaviour(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each model's trace against its answer accuracy and its forced choice.

        Parameters
        ----------
        ax
            Where to draw, by default on a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from vestige.analyses.report import audit_plots

        return audit_plots.behaviour(self, ax)

    def plot_steps(self, ax: "Axes | None" = None) -> "Axes":
        """Draw trace and answer accuracy over the steps of a training run, for an audit of a run's folder.

        Parameters
        ----------
        ax
            Where to draw, by default on a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from vestige.analyses.report import audit_plots

        return audit_plots.steps(self, ax)

    def plot_items(self, ax: "Axes | None" = None, *, model: str | None = None, reading: str | None = None) -> "Axes":
        """Draw which forget items can be read at which layers. The groups are sorted, so even noise looks ordered.

        Parameters
        ----------
        ax
            Where to draw, by default on a new figure.
        model
            Its name, by default the first unlearned model's.
        reading
            The probe variant, by default that model's best.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from vestige.analyses.report import audit_plots

        return audit_plots.items(self, ax, model, reading)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, tables, figures and record. `open_audit` reads them back.

        Parameters
        ----------
        folder
            An earlier audit there is replaced. A file that Vestige did not write, or that was edited since, is not:
            that raises a FileExistsError.

        Returns
        -------
        pathlib.Path
            The report's path.
        """
        return Saver().save(self, folder)


def study_patterns(figures: Mapping[str, Iterable[str]]) -> list[str]:
    """Globs for the files that studies with these names and figures add to an audit's folder."""
    patterns = [pattern for name in figures for pattern in STUDY.patterns(figures[name], f"studies/{name}/")]
    return ["comparison.csv", "comparison.tex", *patterns] if figures else []


class Saver:
    """Saves one audit again as it gains studies, and draws each figure once.

    Until the audit is finished, it is saved beside any earlier work in the folder, and not in its place. With
    `remembered`, figures that were drawn from the same tables, in the same style, are not drawn again.
    """

    def __init__(self, remembered: Callable[[str | None, Callable[[], Any]], Any] = lambda _, work: work()) -> None:
        self._remembered = remembered
        self._audit_figures: list[Drawn] | None = None
        self._study_figures: dict[str, list[Drawn]] = {}
        self._places: dict[Path, Path] = {}  # where it goes, in each folder, while it is unfinished

    def save(self, audit: Audit, folder: str | os.PathLike[str]) -> Path:
        folder = Path(folder)
        if audit.record.get("unfinished"):
            if folder not in self._places:
                self._places[folder] = AUDIT.place_for_unfinished(folder)
            folder = self._places[folder]
        AUDIT.check(folder)
        studies = {name: replace(study, record=redacted(study.record)) for name, study in audit.studies.items()}
        audit = replace(audit, record=redacted(audit.record), studies=studies)
        files = self._files(audit)
        records = {name: saved_record(study, self._study_figures[name]) for name, study in studies.items()}
        AUDIT.write(folder, files, {**audit.record, "studies": records})
        return folder / "report.html"

    def _drawn(self, result: Audit | Study, drawings: Any, draw: Callable[[], list[Drawn]]) -> list[Drawn]:
        from vestige.activations.store.identity import identity
        from vestige.analyses.report.figures import style_key

        tables = [checksum(table.to_parquet()) for table in vars(result).values() if isinstance(table, pd.DataFrame)]
        record = {name: entry for name, entry in result.record.items() if name not in ("notes", "unfinished")}
        code = identity(drawings)  # None for a user's own
        key = code and digest([code, tables, record, style_key()])
        return [Drawn(**figure) for figure in self._remembered(key, lambda: list(map(vars, draw())))]

    def _files(self, audit: Audit) -> dict[str, bytes]:
        from vestige.analyses.report import figures, page

        if self._audit_figures is None:
            self._audit_figures = self._drawn(audit, [], partial(figures.draw_all, audit))
        files = AUDIT.files(audit, self._audit_figures)
        for name, study in audit.studies.items():
            if name not in self._study_figures:
                self._study_figures[name] = self._drawn(study, study.figures, partial(figures.draw_study, study))
            files |= STUDY.files(study, self._study_figures[name], prefix=f"studies/{name}/")
        if audit.studies:
            comparison = audit.comparison
            files |= {"comparison.csv": as_csv(comparison), "comparison.tex": as_latex(comparison)}
        sections = [(study, self._study_figures[name]) for name, study in audit.studies.items()]
        files["report.html"] = page.render(audit, self._audit_figures, sections).encode()
        return files


def open_audit(folder: str | os.PathLike[str]) -> Audit:
    """Open an audit that `Audit.save` or `vestige audit` wrote. No model is needed.

    Parameters
    ----------
    folder
        The folder that it was saved in.

    Returns
    -------
    Audit
        With its studies. Nothing is computed again, so its verdicts are those of the release that made it.

    Examples
    --------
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
