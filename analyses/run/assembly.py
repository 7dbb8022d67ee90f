"""Put an audit together with its measures and the studies that have ended so far, and save it each time."""

import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from vestige.activations.files.atomic import WriteError
from vestige.activations.files.redaction import redacted
from vestige.analyses.audit.seeds import SPREADS, with_seeds_summed
from vestige.analyses.audit.tabulate import COLUMNS
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.results.audit import Audit, Saver
from vestige.analyses.results.folders import save_or_rescue
from vestige.analyses.results.study import Study
from vestige.analyses.run.measures import Measure, with_measure
from vestige.analyses.run.runner import Progress
from vestige.analyses.run.settings import Settings


def check_names(analyses: Sequence[str], measures: Sequence[str]) -> None:
    """Each becomes a column, and none may take another's place."""
    taken = {*COLUMNS, "audit", "run", "step", "method", "seeds", "overturned"}
    taken |= {f"{column}_sd" for column in SPREADS}
    for kind, names in (("analysis", analyses), ("measure", measures)):
        for name in names:
            columns = {name, f"retain_{name}"} if kind == "measure" else {name}
            if columns & taken:
                raise ValueError(f"the {kind} {name!r} would take the name of another column: choose another name")
            taken |= columns


@dataclass
class Assembly:
    pool: ModelPool
    settings: Settings
    analyses: Sequence[str]
    measures: Mapping[str, Measure]
    saver: Saver
    _first_stage: Audit | None = None  # with the measures
    _whole: Audit | None = None  # and with the studies
    _errors: dict[str, Exception] = field(default_factory=dict)  # by part, such as "lens analysis"
    _saved: tuple[list[str], list[str]] | None = None  # the studies and the notes, as they were last saved
    _place: Path | None = None  # where that was
    _refusal: FileExistsError | None = None  # of the last save

    def add(self, progress: Progress) -> None:
        """Save all that has ended. A study whose figures cannot be drawn counts as failed."""
        assert progress.audit is not None
        if self._first_stage is None:
            self._first_stage = self._with_measures(progress.audit)
        self._errors |= {_part(name): error for name, error in progress.errors.items()}
        try:
            self._whole = self._with_studies(self._first_stage, progress.studies)
            self._save(self._whole)
        except Exception as error:
            if progress.newest is None or isinstance(error, WriteError):
                raise
            traceback.clear_frames(error.__traceback__)
            self._errors[_part(progress.newest)] = error

    def finish(self) -> Audit:
        """The whole audit. If a part of it failed, that error is raised, and holds the rest."""
        assert self._whole is not None
        if self._refusal is not None:
            vars(self._refusal)["audit"] = self._whole
            raise self._refusal
        for part, error in self._errors.items():
            place = "" if self.settings.out is None else f"saved in {self._place}, and "
            error.add_note(f"The {part} failed. All that finished is {place}kept in this error's `audit`.")
            vars(error)["audit"] = self._whole
            raise error
        return self._whole

    def _save(self, audit: Audit) -> None:
        content = (list(audit.studies), audit.record["notes"])
        if self.settings.out is None or content == self._saved:
            return
        self._refusal = None
        try:
            self._place = save_or_rescue(partial(self.saver.save, audit), self.settings.out).parent
        except FileExistsError as error:  # which is no fault of the study that has just ended
            self._refusal = error
        self._saved = content

    def _with_measures(self, audit: Audit) -> Audit:
        for name, source in (("forget", self.settings.forget), ("retain", self.settings.retain)):
            audit.record["data"][name]["source"] = str(source) if isinstance(source, str | os.PathLike) else None
        for name, function in self.measures.items():
            try:
                audit = with_measure(audit, name, function)
            except Exception as error:  # a fault in one line of a measure must not cost the audit
                self._errors[f"measure {name!r}"] = error
        return audit

    def _with_studies(self, audit: Audit, ended: Mapping[str, Study]) -> Audit:
        sound = [name for name in self.analyses if _part(name) not in self._errors]
        studies = {name: ended[name] for name in sound if name in ended}
        awaited = [_part(name) for name in sound if name not in ended]
        headlines = {name: study.summary[study.display["headline"]] for name, study in studies.items()}
        summary = _with_every_model(audit.summary.assign(**headlines), self.pool)
        summary = summary[[*summary.columns.drop("reason"), "reason"]]

        notes = [*audit.record["notes"], *self.pool.failure_notes()]
        notes += [f"The {part} failed: {error}" for part, error in self._errors.items()]
        notes += [f"The {part} had not ended when this was saved." for part in awaited]
        record = audit.record | {"notes": redacted(notes)}
        if self._errors or awaited:
            record["unfinished"] = [*self._errors, *awaited]

        methods: dict[str, list[str]] = {}
        for spec in self.pool.specs:
            if spec.seed_of is not None:
                methods.setdefault(spec.seed_of, []).append(spec.name)
        whole = replace(audit, summary=summary, record=record, studies=studies)
        return _with_overturned(with_seeds_summed(whole, methods), methods)


def _part(analysis: str) -> str:
    return f"{analysis} analysis"


def _with_overturned(audit: Audit, methods: Mapping[str, Sequence[str]]) -> Audit:
    """A `no_trace` speaks of the probe, so it stands. But its reason first says if the answers came back."""
    for study in audit.studies.values():
        if "overturns" not in study.display:
            continue
        sentences = study.summary[study.display["overturns"]]
        summary = audit.summary
        added = pd.Series("", summary.index)
        for name in summary.index[summary["verdict"] == "no_trace"]:
            added[name] = "".join(f"{sentences[seed]} " for seed in methods.get(name, [name]) if sentences.get(seed))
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
