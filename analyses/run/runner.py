"""The one runner. The audit, the functions for single studies, the suites and the command line all go through it."""

import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from vestige.activations.files.atomic import WriteError
from vestige.activations.files.hashing import digest
from vestige.activations.loading.devices import available, chosen
from vestige.activations.loading.faults import ModelFault
from vestige.activations.store.shards import Store
from vestige.analyses.audit.tabulate import DOUBTS
from vestige.analyses.measuring.probing import Measured
from vestige.analyses.models import cluster
from vestige.analyses.models.loaded import Identity
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import models_record
from vestige.analyses.results.study import Study
from vestige.analyses.run import kept
from vestige.analyses.run.context import Context
from vestige.analyses.run.disk import check_disk
from vestige.analyses.run.plugins import Plugin
from vestige.analyses.run.state import RunState
from vestige.analyses.run.turns import (
    FIRST_STAGE,
    OPENINGS,
    Misled,
    Outcome,
    Start,
    Turns,
    Work,
    analysis_key,
    follow_openings,
)

Turn = Callable[[], Iterable[Start | Outcome]]


@dataclass(frozen=True)
class Progress:
    """All that has ended so far. `newest` names the study that has just been added, if one has."""

    audit: Audit | None
    studies: dict[str, Study]
    errors: dict[str, Exception]  # by analysis
    newest: str | None = None


def run(state: RunState, plugins: Sequence[Plugin], audit: bool, ray: str | None) -> Generator[Progress, None, None]:
    """Run the first stage, if an `audit` is wanted or an analysis needs one, and then the analyses.

    It yields when the audit ends, when each study does, and once more at the end. An error in one analysis stops only
    that one. An error in the first stage, or one that leaves nothing to go on with, is raised.
    """
    audit = audit or any(plugin.needs_audit for plugin in plugins)
    if not audit and any(spec.role == "twin" for spec in state.specs):
        raise ValueError("only an audit's verdict uses a model's own reference: here, give one for all the models")
    device = state.pool.loader.device
    first_stage = state.first_stage
    has_yielded = False
    with chosen(device):
        runner = Runner(state, plugins, audit)
        if device is not None and ray is None:
            available(device)
        try:
            for progress in runner.run(ray):
                has_yielded = True
                yield progress
            return
        except Misled:
            if has_yielded:
                raise
        pool = replace(state.pool, store=None, trusts={})
        afresh = RunState(pool, state.confidence, state.layers_asked, first_stage and replace(first_stage))
        yield from Runner(afresh, plugins, audit).run(ray)


class Runner:
    """Loads each model at most once, and sums up the first stage and each analysis as soon as it can."""

    def __init__(self, state: RunState, plugins: Sequence[Plugin], audit: bool) -> None:
        self.state = state
        self.plugins = {plugin.name: plugin for plugin in plugins}
        self.wants_audit = audit
        self.audited: dict[str, dict[str, Any]] = {}  # the first stage's measurements, by model
        self.measured: dict[str, dict[str, Any]] = {name: {} for name in self.plugins}  # by analysis, then by model
        self.notes: dict[str, list[str]] = {name: [] for name in self.plugins}  # of the models that each left out
        self.studies: dict[str, Study] = {}
        self.errors: dict[str, Exception] = {}
        for plugin in plugins:
            plugin.check(Context(state))
        if state.pool.store is not None:
            # Taken before any plug-in runs, since that may change its attributes.
            _ = [state.identity, *(plugin.identity for plugin in plugins)]

    def run(self, ray: str | None) -> Iterator[Progress]:
        state = self.state
        self._recall()
        yield from self._sum_up()
        work = self._work_left()
        check_disk(state, [spec for spec in state.specs if spec.name in work.first_stage], ray is not None)
        turns = Turns(state, self.plugins, work, self.errors)
        specs = [spec for spec in state.specs if work.needs(spec)]
        with ExitStack() as stack:
            stack.callback(state.release_original)
            bar = stack.enter_context(tqdm(total=len(specs), desc="models", unit="model", delay=2))
            workers = None
            if ray is not None and self._can_spread(specs):
                workers = stack.enter_context(cluster.connected(ray, state.pool.loader))
            for batch in (specs[:1], specs[1:]):  # the others need what was learned from the original
                for spec, turn in self._turns(turns, batch, workers):
                    bar.set_postfix_str(spec.name, refresh=False)
                    yield from self._take(spec, turn)
                    bar.update()
        yield self._progress()

    def _progress(self, newest: str | None = None) -> Progress:
        return Progress(self.state.audit, dict(self.studies), dict(self.errors), newest)

    def _recall(self) -> None:
        """A model that the store has measured, for every analysis and beside this original, is not even loaded."""
        state = self.state
        if state.pool.store is None:
            return
        for spec in state.specs:
            identity = state.pool.identify(spec)
            if identity is not None:
                state.identities[spec.name] = identity
                self._recall_model(spec, identity)
            elif spec.role == "original":
                return

    def _recall_model(self, spec: ModelSpec, identity: Identity) -> None:
        state = self.state
        store = Store.at(state.pool.store, identity.fingerprint, identity.source)

        def kept_under(key: str | None) -> list[Any]:
            return kept.recall(store, key) if store and key else []

        for replies in kept_under(state.key(OPENINGS, spec, identity)):
            follow_openings(replies, state, self.plugins.values())
        for measurement in kept_under(state.key(FIRST_STAGE, spec, identity) if self.wants_audit else None):
            self.audited[spec.name] = measurement
        for name, plugin in self.plugins.items():
            for measurement in kept_under(analysis_key(plugin, state, spec, identity)):
                self.measured[name][spec.name] = measurement

    def _work_left(self) -> Work:
        specs = self.state.specs
        first_stage = [spec.name for spec in specs if self.wants_audit and spec.name not in self.audited]
        analyses = {}
        for name, measured in self.measured.items():
            models = [model for model in self.state.roles if model not in measured]
            if models and name not in self.errors:
                analyses[name] = models
        return Work(first_stage, analyses)

    def _can_spread(self, specs: Sequence[ModelSpec]) -> bool:
        plugins = self.plugins.values()
        original = self.state.specs[0]
        references = self.state.references
        if specs and not any(spec.travels for spec in specs):
            obstacle = "loaded models, and any under a global hook, are run here"
        elif not original.travels and any(plugin.needs_original for plugin in plugins):
            obstacle = "each worker would need the original, so give its folder"
        elif not all(spec.travels for spec in references) and any(plugin.needs_reference for plugin in plugins):
            obstacle = "each worker would need the reference, so give its folder"
        else:
            return bool(specs)
        warnings.warn(f"`ray` is not used: {obstacle}", stacklevel=2)
        return False

    def _turns(
        self, turns: Turns, specs: Sequence[ModelSpec], workers: cluster.Cluster | None
    ) -> Iterator[tuple[ModelSpec, Turn]]:
        """Each model, with what gives its turn's results. One that was given as an object stays in this process."""
        sent = [spec for spec in specs if workers and spec.travels]
        with ExitStack() as stack:
            ended: Iterable[tuple[ModelSpec, Turn]] = ()
            if workers and sent:
                paired = sent[0].role != "original" and any(plugin.needs_original for plugin in self.plugins.values())
                beside = self.state.specs[:1] if paired else []
                ended = stack.enter_context(workers.running(turns.for_a_worker(), sent, beside))
            for spec in specs:
                is_wanted = turns.work.has_first_stage(spec) or set(turns.work.analyses_for(spec)) - set(self.errors)
                if is_wanted and not (workers and spec.travels):
                    yield spec, partial(turns.take, spec)
            yield from ended

    def _take(self, spec: ModelSpec, turn: Turn) -> Iterator[Progress]:
        with self.state.pool.sparing(spec):
            for step in turn():
                if isinstance(step, Start):
                    self._record_start(spec, step)
                else:
                    self._record_outcome(spec, step)
                yield from self._sum_up()
        yield from self._sum_up()  # without this model, if it has just failed

    def _record_start(self, spec: ModelSpec, start: Start) -> None:
        state = self.state
        source = str(spec.source) if spec.travels else start.identity.source  # as the caller named it
        state.identities[spec.name] = replace(start.identity, source=source)
        follow_openings(start.replies, state, self.plugins.values())  # which a worker has found
        if start.probes is not None:
            state.probes = start.probes
        if start.measurement is not None:
            self.audited[spec.name] = start.measurement

    def _record_outcome(self, spec: ModelSpec, outcome: Outcome) -> None:
        name = outcome.analysis
        if outcome.error is None:
            self.measured[name].setdefault(spec.name, outcome.measurement)
            if spec.role == "original":
                self.state.learned[name] = outcome.learned
        elif isinstance(outcome.error, ModelFault) and self._can_do_without(spec, name):
            note = f"{spec.name!r} is left out of the {name} analysis: {outcome.error}"
            self.measured[name][spec.name] = None
            self.notes[name].append(note)
            warnings.warn(note, stacklevel=2)
        else:
            self._stop(name, outcome.error)

    def _can_do_without(self, spec: ModelSpec, name: str) -> bool:
        n_unlearned = sum(role == "unlearned" for role in self.state.roles.values())
        return spec.role == "unlearned" and n_unlearned > len(self.notes[name]) + 1

    def _stop(self, name: str, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # or they would keep a model in memory
        self.errors[name] = error

    def _sum_up(self) -> Iterator[Progress]:
        """The first stage, once it has every model, and after it each analysis that has."""
        state = self.state
        if self.wants_audit and state.audit is None:
            if any(spec.name not in self.audited for spec in state.specs):
                return
            measured = [Measured(s.name, s.role, **self.audited[s.name], twin=s.twin) for s in state.specs]
            state.audit = self._tabulated(measured)
            state.measured = [model for model in measured if model.role != "twin"]
            yield self._progress()
        for name, measurements in self.measured.items():
            is_open = name not in self.studies and name not in self.errors
            if is_open and measurements.keys() >= state.roles.keys():
                self._summarise(name)
                if name in self.studies:
                    yield self._progress(newest=name)

    def _tabulated(self, measured: list[Measured]) -> Audit:
        state = self.state
        key = None
        if state.pool.store is not None:
            keys = [state.key([FIRST_STAGE, spec.twin], spec, state.identities[spec.name]) for spec in state.specs]
            if None not in keys:
                key = digest([keys, repr(state.stage.thresholds), models_record(state.provenance, False, 0)])
        audit = Audit(**state.remembered(key, lambda: vars(state.stage.tabulate(measured, state.provenance))))
        for doubt in audit.record.pop(DOUBTS):
            warnings.warn(doubt, stacklevel=2)
        return audit

    def _summarise(self, name: str) -> None:
        measured = self.measured[name]
        measurements = {model: measured[model] for model in self.state.roles if measured[model] is not None}
        try:
            study = self.plugins[name].study(measurements, Context(self.state))
        except WriteError:
            raise
        except Exception as error:
            self._stop(name, error)
        else:
            study.record["notes"] += self.notes[name]
            self.studies[name] = study
