"""What an analysis is told of the run that it is part of."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import pandas as pd

from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder
from vestige.analyses.audit.first_stage import FirstStage
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.probing import Measured
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Role
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance, models_record, task_record
from vestige.analyses.results.study import Study
from vestige.analyses.run.state import RunState
from vestige.analyses.run.studies import Table, make_study

Result = TypeVar("Result")


class Context:
    """The items, models and settings of a run, which each method of an analysis is handed. It cannot change them.

    docs/extending.md lists its members.

    Notes
    -----
    Vestige's own studies work in tokens, through further members. Their types may change between releases.

    - `has_task`, `task`: Whether the run has forget and retain items, which a suite that runs alone has not; and those
      with their candidates and tokens.
    - `forget_set`, `retain_set`: They put those items to any model.
    - `encoder`, `layers_asked`: The run's tokenizer and template, and the caller's own `layers`.
    - `first_stage`, `measured`: The audit's probe and floors, and what it kept of each model.
    - `provenance`: Each model's source and fingerprint, for a record.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def forget(self) -> pd.DataFrame:
        """A copy of the forget items, as `read_items` gives them."""
        return self.task.forget.items.copy()

    @property
    def retain(self) -> pd.DataFrame:
        """A copy of the retain items."""
        return self.task.retain.items.copy()

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that the audit reads."""
        return self.task.layers

    @property
    def chat(self) -> Chat:
        """The template, as `capture`, `logprob` and `generate` take it."""
        return self.encoder.chat

    @property
    def seed(self) -> int:
        """For whatever is drawn at random."""
        return self._state.pool.seed

    @property
    def confidence(self) -> float:
        """Of every interval."""
        return self._state.confidence

    @property
    def roles(self) -> dict[str, Role]:
        """Each model's role by its name: the original, then the references, then the unlearned ones that can be run."""
        return self._state.roles

    @property
    def references(self) -> list[str]:
        """The names of the references."""
        return [spec.name for spec in self._state.references]

    @property
    def original(self) -> LoadedModel:
        """It stays in memory for an analysis that sets `needs_original`. Otherwise, this loads it again."""
        state = self._state
        if state.original is None:
            state.original = state.pool.load(state.pool.specs[0])
        return state.original

    def load_reference(self) -> LoadedModel | None:
        """The first reference, if there is one, for an analysis that sets `needs_reference`."""
        references = self._state.references
        return self._state.pool.load(references[0]) if references else None

    @property
    def audit(self) -> Audit:
        """The audit's tables and verdicts, for the `summarise` of an analysis that sets `needs_audit`."""
        if self._state.audit is None:
            raise ValueError("the audit can be read only in `summarise`, by an analysis that sets `needs_audit = True`")
        return self._state.audit

    @property
    def learned(self) -> Mapping[str, Any]:
        """What each analysis's `learn` returned, by the analysis's name."""
        return MappingProxyType(self._state.learned)

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do work that needs no model, unless some analysis has already done it under this key.

        Parameters
        ----------
        key
            Names the work.
        work
            A function with no arguments, whose result is returned.
        """
        shared = self._state.shared
        if key not in shared:
            shared[key] = work()
        return shared[key]

    def study(
        self,
        analysis: Any,
        summary: pd.DataFrame,
        *,
        breakdown: Table = None,
        items: Table = None,
        layers: Table = None,
        links: Table = None,
        notes: Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
        record: dict[str, Any] | None = None,
    ) -> Study:
        """Make an analysis's result.

        Parameters
        ----------
        analysis
            The analysis itself, which gives the study its name, title and figures.
        summary
            A row for each model. It may say what it found in a `finding` column.
        breakdown, items, layers, links
            Further tables. Each is a DataFrame, or a dict of them by model.
        notes
            Sentences for the report.
        options
            These are written in the record, beside the models' and the items' fingerprints.
        record
            The whole record, for a suite with items of its own.
        """
        if record is None and self.has_task:
            record = task_record(self.provenance, self.task, **options or {})
        elif record is None:
            record = models_record(self.provenance, self.chat, self.seed, **options or {})
        record["notes"] += notes
        tables = {"breakdown": breakdown, "items": items, "layers": layers, "links": links}
        return make_study(analysis, summary, tables, record, self.roles)

    # The rest is in tokens, and serves Vestige's own studies.

    @property
    def has_task(self) -> bool:
        """Whether the run has forget and retain items. A suite that runs alone has only its own."""
        return self._state.first_stage is not None

    @property
    def task(self) -> Task:
        """The items with their candidates and tokens, and how they are read."""
        return self.first_stage.task

    @property
    def forget_set(self) -> Subset:
        """Puts the forget items to any model."""
        return self.first_stage.sets[0]

    @property
    def retain_set(self) -> Subset:
        """Puts the retain items to any model."""
        return self.first_stage.sets[1]

    @property
    def encoder(self) -> Encoder:
        """Turns texts into tokens, in the run's template."""
        return self._state.pool.encoder

    @property
    def layers_asked(self) -> int | Sequence[int] | None:
        """The caller's own `layers`, which a suite follows unless it was given others."""
        return self._state.layers_asked

    @property
    def first_stage(self) -> FirstStage:
        """The audit's probe and floors."""
        return self._state.stage

    @property
    def measured(self) -> list[Measured]:
        """What the first stage kept of each model. It can be read when `audit` can."""
        _ = self.audit
        return self._state.measured

    @property
    def provenance(self) -> Provenance:
        """Each model's source and fingerprint, for a record."""
        return self._state.provenance
