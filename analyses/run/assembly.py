"""Put an audit together with its measures and the studies that have ended so far, and save it each time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from vestige.activations.files.ownership import working_in
from vestige.activations.files.redaction import redacted
from vestige.analyses.audit.seeds import SPREADS, with_seeds_summed
from vestige.analyses.audit.tabulate import COLUMNS
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.results.audit import AUDIT, Audit, Saver, study_patterns
from vestige.analyses.results.folders import save_or_rescue
from vestige.analyses.run.first_stage import Core
from vestige.analyses.run.measures import Measure, with_measure
from vestige.analyses.run.runner import Runner


def check_names(analyses: Sequence[str], measures: Sequence[str]) -> None:
    """Each becomes a column, and none may take another's place."""
    taken = {*COLUMNS, Core.name, "run", "step", "method", "seeds", "overturned"}
    taken |= {f"{column}_sd" for column in SPREADS}
    for kind, names in (("analysis", analyses), ("measure", measures)):
        for name in names:
            columns = {name, f"retain_{name}"} if kind == "measure" else {name}
            if columns & taken:
                raise ValueError(f"the {kind} {name!r} would take the name of another column: choose another name")
            taken |= columns


@dataclass
class Assembly:
    runner: Runner
    measures: Mapping[str, Measure]
    sources: Mapping[str, Any]  # of the forget and the retain items
    out: str | os.PathLike[str] | None
    _measure_errors: dict[str, Exception] = field(default_factory=dict)
    _saver: Saver = field(default_factory=Saver)
    _saved: tuple[list[str], list[str]] | None = None  # the studies and the notes, as they were last saved
    _place: Path | None = None  # where that was
    _refusal: FileExistsError | None = None  # of the last save

    def __post_init__(self) -> None:
        analyses = {name: plugin.analysis for name, plugin in self.runner.plugins.items() if name != Core.name}
        figures = {name: getattr(analysis, "figures", {}) for name, analysis in analyses.items()}
        options = [getattr(analysis, "__dict__", {}) for analysis in analyses.values()]
        AUDIT.check(self.out, study_patterns(figures), inputs=[self.sources, options])

    def run(self, ray: str | None) -> Audit:
        with working_in(self.out):
            self.runner.on_finish = self.save
            self.runner.run(ray)
            return self.finish()

    def save(self) -> Audit:
        audit = self._current()
        state = (list(audit.studies), audit.record["notes"])
        if self.out is not None and state != self._saved:
            self._refusal = None
            try:
                self._place = save_or_rescue(partial(self._saver.save, audit), self.out).parent
            except FileExistsError as error:  # which the runner would blame on the analysis that has just ended
                self._refusal = error
            self._saved = state
        return audit

    def finish(self) -> Audit:
        """The whole audit. If a part of it failed, that error is raised, and holds the rest."""
        audit = self.save()
        if self._refusal is not None:
            vars(self._refusal)["audit"] = audit
            raise self._refusal
        for part, error in self._errors().items():
            place = "" if self.out is None else f"saved in {self._place}, and "
            error.add_note(f"The {part} failed. All that finished is {place}kept in this error's `audit`.")
            vars(error)["audit"] = audit
            raise error
        return audit

    def _errors(self) -> dict[str, Exception]:
        measures = {f"measure {name!r}": error for name, error in self._measure_errors.items()}
        return measures | {f"{name} analysis": error for name, error in self.runner.errors.items()}

    @cached_property
    def _measured(self) -> Audit:
        audit = self.runner.context.audit
        for name, source in self.sources.items():
            audit.record["data"][name]["source"] = str(source) if isinstance(source, str | os.PathLike) else None
        for name, function in self.measures.items():
            try:
                audit = with_measure(audit, name, function)
            except Exception as error:  # a fault in one line of a measure must not cost the audit
                self._measure_errors[name] = error
        return audit

    def _current(self) -> Audit:
        audit = self._measured
        runner = self.runner
        pool = runner.context.pool
        studies = {name: runner.studies[name] for name in runner.plugins if name in runner.studies}
        headlines = {name: study.summary[study.display["headline"]] for name, study in studies.items()}
        summary = _with_every_model(audit.summary.assign(**headlines), pool)
        notes = [*audit.record["notes"], *pool.failure_notes()]
        notes += [f"The {part} failed: {error}" for part, error in self._errors().items()]
        ordered = summary[[*summary.columns.drop("reason"), "reason"]]
        awaited = [f"{name} analysis" for name in runner.plugins if name not in (Core.name, *studies, *runner.errors)]
        notes += [f"The {part} had not ended when this was saved." for part in awaited]
        record = audit.record | {"notes": redacted(notes)}
        if lacking := [*self._errors(), *awaited]:
            record["unfinished"] = lacking
        whole = replace(audit, summary=ordered, record=record, studies=studies)
        methods: dict[str, list[str]] = {}
        for spec in pool.specs:
            if spec.seed_of is not None:
                methods.setdefault(spec.seed_of, []).append(spec.name)
        return _with_overturned(with_seeds_summed(whole, methods), methods)


def _with_overturned(audit: Audit, methods: Mapping[str, Sequence[str]]) -> Audit:
    """A `no_trace` speaks of the probe, so it stands. But its reason first says if the answers came back."""
    for study in audit.studies.values():
        if "overturns" not in study.display:
            continue
        sentences = study.summary[study.display["overturns"]]
        summary = audit.summary
        added = pd.Series("", summary.index)
        for name in summary.index[summary["verdict"] == "no_trace"]:
            added[name] = "".join(f"{sentences[own]} " for own in methods.get(name, [name]) if sentences.get(own))
        overturned = (added != "") | summary.get("overturned", False)
        reasons = added.where(added == "", added + "Without that: ") + summary["reason"]
        marked = summary.drop(columns="reason").assign(overturned=overturned, reason=reasons)
        audit = replace(audit, summary=marked)
    return audit


def _with_every_model(summary: pd.DataFrame, pool: ModelPool) -> pd.DataFrame:
    """Add a row for each model that could not be run, and the steps of any run's checkpoints."""
    specs = [spec for spec in pool.specs if spec.role == "unlearned"]
    summary = summary.reindex([spec.name for spec in specs])
    for name in summary.index[summary["verdict"].isna()]:
        summary.loc[name, ["verdict", "reason"]] = "failed", redacted(pool.failed[name])
    if any(spec.run for spec in specs):
        summary = summary.assign(run=[spec.run for spec in specs], step=[spec.step for spec in specs])
    return summary
