"""One model's turn: load it, run the first stage, offer it to each analysis, keep what they measure, and free it."""

import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vestige.activations.loading.devices import chosen
from vestige.analyses.measuring.first_words import replies_with_openings
from vestige.analyses.measuring.probing import Learned
from vestige.analyses.models.loaded import Identity, LoadedModel
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.run import kept
from vestige.analyses.run.context import Context
from vestige.analyses.run.plugins import Plugin
from vestige.analyses.run.state import RunState

# What the store keeps beside the analyses' measurements.
FIRST_STAGE = "audit"
OPENINGS = "openings"


class Misled(RuntimeError):
    """A check has shown that results which the run has used may be another model's."""


@dataclass(frozen=True)
class Start:
    """How a turn began: which model was loaded, and what the first stage made of it, if it ran."""

    identity: Identity
    measurement: dict[str, Any] | None
    probes: Learned | None  # from the original
    replies: Sequence[str]  # the original's, if the candidates follow their openings


@dataclass(frozen=True)
class Outcome:
    """What one analysis made of one model."""

    analysis: str
    measurement: Any = None
    learned: Any = None  # from the original
    error: Exception | None = None


@dataclass(frozen=True)
class Work:
    """What is left to do. Whatever has any model left to measure must first learn from the original."""

    first_stage: Sequence[str]  # names of models
    analyses: Mapping[str, Sequence[str]]  # the same, for each analysis that has any

    def analyses_for(self, spec: ModelSpec) -> list[str]:
        return [name for name, models in self.analyses.items() if spec.role == "original" or spec.name in models]

    def has_first_stage(self, spec: ModelSpec) -> bool:
        return bool(self.first_stage) if spec.role == "original" else spec.name in self.first_stage

    def needs(self, spec: ModelSpec) -> bool:
        return self.has_first_stage(spec) or bool(self.analyses_for(spec))


def analysis_key(plugin: Plugin, state: RunState, spec: ModelSpec, model: Identity) -> str | None:
    """What an analysis's measurement of a model is kept under, if it can be kept."""
    if plugin.identity is None:
        return None
    work: list[Any] = [plugin.name, plugin.identity, bool(state.references)]
    if plugin.needs_reference and spec.role == "unlearned" and state.references:
        reference = state.identities.get(state.references[0].name)
        if reference is None or not reference.from_files:
            return None
        work += [reference.fingerprint, reference.stops]
    return state.key(work, spec, model)


def follow_openings(replies: Sequence[str], state: RunState, plugins: Iterable[Plugin]) -> None:
    """The analyses have planned for candidates at the reply's start, so they plan again if those move."""
    if state.follow_openings(replies):
        for plugin in plugins:
            plugin.check(Context(state))


@dataclass(frozen=True)
class Turns:
    state: RunState
    plugins: Mapping[str, Plugin]
    work: Work
    errors: Mapping[str, Exception]  # of the analyses that have failed, as the runner learns of them

    def for_a_worker(self) -> "Turns":
        """Without the models that are in this process's memory."""
        state = self.state
        # Work that holds a context would take this process's state along.
        shared = {
            k: work for k, work in state.shared.items() if not isinstance(getattr(work, "context", None), Context)
        }
        light = replace(state, pool=state.pool.for_a_worker(), original=None, shared=shared, audit=None, measured=[])
        light.identity = state.identity if state.pool.store is not None else None
        running = {name: models for name, models in self.work.analyses.items() if name not in self.errors}
        return Turns(light, self.plugins, replace(self.work, analyses=running), {})

    def __call__(self, spec: ModelSpec) -> list[Start | Outcome]:
        """A whole turn, in a worker."""
        with chosen(self.state.pool.loader.device):
            steps = list(self.take(spec))
        for step in steps:
            if isinstance(step, Outcome) and step.error is not None:
                step.error.add_note("In the worker:\n" + "".join(traceback.format_tb(step.error.__traceback__)))
        return steps

    def take(self, spec: ModelSpec) -> Iterator[Start | Outcome]:
        state = self.state
        loaded = state.pool.load(spec)
        is_original = spec.role == "original"
        if is_original:
            state.original = loaded
        try:
            yield self._start(spec, loaded)
            for name in self.work.analyses_for(spec):
                if name not in self.errors:
                    yield self._offer(self.plugins[name], spec, loaded)
        finally:
            if not is_original:
                loaded.free()
            elif not any(plugin.needs_original for plugin in self.plugins.values()):
                state.release_original()
            del loaded  # an error that is kept still refers to this frame

    def _start(self, spec: ModelSpec, loaded: LoadedModel) -> Start:
        state = self.state
        replies: Sequence[str] = ()
        probes = None
        measurement = None
        with self._unless_misled():
            if spec.role == "original" and state.first_stage is not None:
                replies = self._find_openings(spec, loaded)
            if spec.role == "original" and self.work.first_stage:
                probes = state.probes = state.stage.learn(loaded)
            if spec.name in self.work.first_stage:
                assert state.probes is not None
                measurement = state.stage.measure(loaded, state.probes)
        if measurement is not None:
            self._keep(FIRST_STAGE, measurement, spec, loaded)
        return Start(loaded.identity, measurement, probes, replies)

    def _find_openings(self, spec: ModelSpec, original: LoadedModel) -> Sequence[str]:
        task = self.state.stage.task
        replies = task.original_replies or replies_with_openings(original, task)
        if replies:
            self._keep(OPENINGS, list(replies), spec, original)
        follow_openings(replies, self.state, self.plugins.values())
        return replies

    def _keep(self, work: str, value: Any, spec: ModelSpec, loaded: LoadedModel) -> None:
        if loaded.store is not None and (key := self.state.key(work, spec, loaded.identity)):
            kept.keep(loaded.store, key, value)

    def _offer(self, plugin: Plugin, spec: ModelSpec, loaded: LoadedModel) -> Outcome:
        context = Context(self.state)
        learned = None
        with self._unless_misled():
            try:
                if spec.role == "original":
                    learned = self.state.learned[plugin.name] = plugin.learn(loaded, context)
                if spec.name not in self.work.analyses[plugin.name]:
                    return Outcome(plugin.name, learned=learned)
                measurement = plugin.analysis.measure(loaded, context)
            except Exception as error:  # the runner decides whether it costs the model, the analysis or the run
                return Outcome(plugin.name, error=error)
        if loaded.store is not None and (key := analysis_key(plugin, self.state, spec, loaded.identity)):
            try:
                kept.keep(loaded.store, key, measurement)
            except kept.NotPlain as error:
                message = f"the {plugin.name} analysis cannot be resumed, since its measurement holds {error}"
                warnings.warn(message, stacklevel=2)
        return Outcome(plugin.name, measurement, learned)

    @contextmanager
    def _unless_misled(self) -> Iterator[None]:
        pool = self.state.pool
        try:
            yield
        finally:
            if pool.misled:
                raise Misled(
                    f"the store {pool.store} holds results of another model with the same weights, and this run may "
                    "have used some before that showed: run it again, and they will be passed over"
                )
