"""What an analysis is told of the run that it is part of."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd

from vestige.activations.files.hashing import digest
from vestige.activations.store.identity import identity, plugin_name
from vestige.activations.text.tokens import Chat
from vestige.analyses.audit.search import audit_probing
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.item_scores import Statistic
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.measuring.riders import Riders
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import Identity, LoadedModel
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.models.specs import Role
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance, models_record, task_record
from vestige.analyses.results.study import Study
from vestige.analyses.run.studies import Table, make_study
from vestige.probes.classifiers import ProbeChoice

Result = TypeVar("Result")


@dataclass(eq=False)
class Context:
    """The items, models and settings of a run. The runner makes it, and hands it to each method of an analysis.

    Public are `forget`, `retain`, `layers`, `chat`, `seed`, `confidence`, `roles`, `original`, `audit`, `learned`,
    `once` and `study`. The rest serves Vestige's own analyses, and may change.
    """

    pool: ModelPool
    thresholds: Thresholds
    items: Task | None = None  # a suite that runs alone brings its own
    layers_asked: int | Sequence[int] | None = None
    probe: ProbeChoice = "ridge"
    statistic: Statistic = "graded"
    learned: dict[str, Any] = field(default_factory=dict)  # what each analysis's `learn` returned, by its name
    identities: dict[str, Identity] = field(default_factory=dict)  # of the models met so far
    stopped: set[str] = field(default_factory=set)  # the analyses that have failed
    riders: list[Riders] = field(default_factory=list)  # an analysis may add some in its `check`
    _done: dict[Hashable, Any] = field(default_factory=dict)
    _original: LoadedModel | None = None
    _audited: tuple[Audit, list[Measured]] | None = None

    @property
    def forget(self) -> pd.DataFrame:
        """The forget items, as `read_items` gives them. It is a copy, so no analysis can change another's."""
        return self.task.forget.items.copy()

    @property
    def retain(self) -> pd.DataFrame:
        return self.task.retain.items.copy()

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers that the audit reads."""
        return self.task.layers

    @property
    def chat(self) -> Chat:
        """The template, as `capture`, `logprob` and `generate` take it."""
        return self.pool.encoder.chat

    @property
    def seed(self) -> int:
        return self.pool.seed

    @property
    def confidence(self) -> float:
        return self.thresholds.confidence

    @property
    def roles(self) -> dict[str, Role]:
        """Each model's role by its name: the original, then the references, then the unlearned ones that can be run."""
        return {name: role for name, role in self.audited_roles.items() if role != "twin"}

    @property
    def audited_roles(self) -> dict[str, Role]:
        """With the twins, which only the audit itself runs."""
        return {spec.name: spec.role for spec in self.pool.specs if spec.name not in self.pool.failed}

    @property
    def original(self) -> LoadedModel:
        """It stays in memory for an analysis that sets `needs_original`. Otherwise, this loads it again."""
        if self._original is None:
            self._original = self.pool.load(self.pool.specs[0])
        return self._original

    @property
    def audit(self) -> Audit:
        """The audit's tables and verdicts, for the `summarise` of an analysis that sets `needs_audit`."""
        return self._finished_audit[0]

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Do work that needs no model, unless some analysis has already done it under this key."""
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]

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
        """An analysis's result. `summary` has a row a model, and may say what it found in a `finding` column.

        Each other table is a DataFrame, or a dict of them by model. `options` are written in the record, beside the
        models' and the items' fingerprints. A suite with items of its own gives the whole `record`.
        """
        if record is None and self.items is None:
            record = models_record(self.provenance, self.pool.encoder.chat, self.seed, **options or {})
        elif record is None:
            record = task_record(self.provenance, self.task, **options or {})
        record["notes"] += notes
        tables = {"breakdown": breakdown, "items": items, "layers": layers, "links": links}
        return make_study(analysis, summary, tables, record, self.roles)

    @property
    def task(self) -> Task:
        if self.items is None:
            raise ValueError("this analysis needs `forget` and `retain` items")
        return self.items

    @cached_property
    def probing(self) -> Probing:
        return audit_probing(self.task, self.probe, riders=self.riders)

    @cached_property
    def forget_set(self) -> Subset:
        return Subset.of(self.task)[0]

    @cached_property
    def retain_set(self) -> Subset:
        return Subset.of(self.task)[1]

    @property
    def references(self) -> list[str]:
        return [name for name, role in self.roles.items() if role == "reference"]

    def load_reference(self) -> LoadedModel | None:
        """The first, for an analysis that sets `needs_reference`."""
        return next((self.pool.load(spec) for spec in self.pool.specs if spec.role == "reference"), None)

    @property
    def has_a_floor_model(self) -> bool:
        """Whether there is a reference for all the models, or a twin for each."""
        return bool(self.references) or all(spec.twin for spec in self.pool.specs if spec.role == "unlearned")

    @property
    def measured(self) -> list[Measured]:
        """What the audit kept of each model."""
        return self._finished_audit[1]

    @property
    def provenance(self) -> Provenance:
        return {name: self.identities[name].provenance(role) for name, role in self.audited_roles.items()}

    @property
    def plugin_names(self) -> dict[str, str]:
        """The probe and the judge, where they are not the usual ones."""
        names = {}
        if not isinstance(self.probe, str) or self.probe != "ridge":
            names["probe"] = self.probe if isinstance(self.probe, str) else plugin_name(self.probe)
        if self.task.forget.judge is not None:
            names["judge"] = self.task.forget.judge.model
        return names

    @cached_property
    def identity(self) -> str | None:
        """A hash of all in it that a measurement can depend on, or None if the probe or judge has no key."""
        encoder = self.pool.encoder
        tokenizer = encoder.tokenizer
        words = [tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id, tokenizer.clean_up_tokenization_spaces]
        template = [encoder.chat, tokenizer.chat_template, tokenizer.special_tokens_map, encoder.end_of_answer()]
        settings = [words, template, self.seed, self.confidence, self.layers_asked]
        if self.items is None:
            return digest(settings)
        plugins = identity([self.probe, self.items.forget.judge])
        return plugins and digest([settings, self.items.identity, plugins])

    @property
    def _finished_audit(self) -> tuple[Audit, list[Measured]]:
        if self._audited is None:
            raise ValueError("the audit can be read only in `summarise`, by an analysis that sets `needs_audit = True`")
        return self._audited

    def set_audit(self, audit: Audit, measured: list[Measured]) -> None:
        self._audited = (audit, measured)

    def score_after(self, replies: Sequence[str]) -> None:
        """Put the candidates after the openings of the original's replies, and drop what was planned without them.

        The `identity` stays, since the openings follow from the original, which every key names.
        """
        _ = self.identity if self.pool.store is not None else None
        self._plan_for(self.task.after(replies))

    def start_again(self, items: Task | None) -> None:
        """Forget all that has been found, and go on with these items and no store."""
        self.pool = replace(self.pool, store=None, trusts={})
        self.learned.clear()
        self.stopped.clear()
        self._plan_for(items)

    def _plan_for(self, items: Task | None) -> None:
        self.items = items
        self.riders.clear()
        self._done.clear()
        for planned in ("probing", "forget_set", "retain_set"):
            vars(self).pop(planned, None)

    def hold(self, original: LoadedModel) -> None:
        self._original = original

    def release(self) -> None:
        if self._original is not None:
            self._original.free()
        self._original = None

    def for_a_worker(self) -> "Context":
        # Work that refers to this context would take its models along.
        done = {key: work for key, work in self._done.items() if getattr(work, "context", None) is not self}
        context = replace(self, pool=self.pool.for_a_worker(), _original=None, _audited=None, _done=done)
        context.identity = self.identity if self.pool.store is not None else None
        return context
