"""The one runner. The audit, the functions for single studies, the suites and the command line all go through it."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from vestige.activations.files.atomic import WriteError
from vestige.activations.loading.devices import available, chosen
from vestige.activations.loading.faults import ModelFault
from vestige.activations.store.shards import Store
from vestige.analyses.models import cluster
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.results.study import Study
from vestige.analyses.run import kept
from vestige.analyses.run.context import Context
from vestige.analyses.run.disk import check_disk
from vestige.analyses.run.first_stage import Core
from vestige.analyses.run.plugins import Plugin
from vestige.analyses.run.turns import Misled, Outcome, Turns, measurement_key, replies_key, score_after


class Runner:
    """Loads each model at most once, offers it to every analysis, and sums each analysis up as soon as it can.

    An error in one analysis stops only that one, and is kept in `errors`. An error in the audit itself, or one that
    leaves nothing to go on with, is raised. `on_finish` is called whenever the audit or a study has ended.
    """

    def __init__(self, context: Context, plugins: Sequence[Plugin], audit: bool) -> None:
        audited = audit or any(plugin.needs_audit for plugin in plugins)
        ordered = [Plugin(Core()), *plugins] if audited else plugins
        if not audited and "twin" in context.audited_roles.values():
            raise ValueError("only an audit's verdict uses a model's own reference: here, give one for all the models")
        self.context = context
        self.plugins = {plugin.name: plugin for plugin in ordered}
        self.on_finish: Callable[[], object] = lambda: None
        self._begin()

    def _begin(self) -> None:
        context = self.context
        self.studies: dict[str, Study] = {}
        self.errors: dict[str, Exception] = {}
        self.notes: dict[str, list[str]] = {name: [] for name in self.plugins}  # of the models that each left out
        self._measured: dict[str, dict[str, Any]] = {name: {} for name in self.plugins}
        self._finished: set[str] = set()
        with chosen(context.pool.loader.device):
            for plugin in self.plugins.values():
                plugin.check(context)
        if context.pool.store is not None:
            # Taken before any plug-in runs, since that may change its attributes.
            _ = [context.identity, *(plugin.identity for plugin in self.plugins.values())]

    def run(self, ray: str | None = None) -> None:
        device = self.context.pool.loader.device
        if device is not None and ray is None:
            available(device)
        items = self.context.items
        with chosen(device):
            try:
                self._run(ray)
                return
            except Misled:
                if self._finished:  # and has been handed on
                    raise
            self.context.start_again(items)
            self._begin()
            self._run(ray)

    def _run(self, ray: str | None) -> None:
        self._recall()
        self._finish_those_ready()
        original, *others = self.context.pool.specs
        todo = {spec.name: self._lacking(spec) for spec in (original, *others)}
        audited = [spec for spec in (original, *others) if Core.name in todo[spec.name]]
        check_disk(self.context, audited, on_a_cluster=ray is not None)
        recalled = [name for name in self.plugins if name not in todo[original.name]]
        # An analysis that has any model left to measure must first learn from the original.
        todo[original.name] = [name for name in self.plugins if any(name in names for names in todo.values())]
        turns = Turns(self.context, self.plugins, todo, recalled)
        specs = [spec for spec in (original, *others) if todo[spec.name]]
        with ExitStack() as stack:
            stack.callback(self.context.release)
            bar = stack.enter_context(tqdm(total=len(specs), desc="models", unit="model", delay=2))
            workers = None
            if ray is not None and self._can_spread(specs):
                workers = stack.enter_context(cluster.connected(ray, self.context.pool.loader))
            for batch in (specs[:1], specs[1:]):
                for spec, outcomes in self._turns(turns, batch, workers):
                    bar.set_postfix_str(spec.name, refresh=False)
                    self._take(spec, outcomes)
                    bar.update()

    def _recall(self) -> None:
        """A model that the store has measured, for every analysis and beside this original, is not even loaded."""
        context = self.context
        for spec in context.pool.specs if context.pool.store is not None else ():
            identity = None if spec.name in context.pool.failed else context.pool.identify(spec)
            if identity is None and spec.role == "original":
                return
            if identity is None:
                continue
            context.identities[spec.name] = identity
            store = Store.at(context.pool.store, identity.fingerprint, identity.source)
            if spec.role == "original" and store and (key := replies_key(context, identity)):
                for replies in kept.recall(store, key):
                    score_after(replies, context, self.plugins)
            for name, plugin in self.plugins.items():
                key = measurement_key(plugin, context, spec, identity)
                for measurement in kept.recall(store, key) if store and key else ():
                    self._measured[name][spec.name] = measurement

    def _lacking(self, spec: ModelSpec) -> list[str]:
        if spec.name in self.context.pool.failed:
            return []
        open_ones = [name for name in self.plugins if name not in self._finished | self.context.stopped]
        return [name for name in open_ones if spec.name in self._roles(name).keys() - self._measured[name].keys()]

    def _roles(self, analysis: str) -> Mapping[str, str]:
        return self.context.audited_roles if analysis == Core.name else self.context.roles

    def _can_spread(self, specs: Sequence[ModelSpec]) -> bool:
        original = self.context.pool.specs[0]
        if specs and not any(spec.travels for spec in specs):
            warnings.warn("`ray` is not used: loaded models, and any under a global hook, are run here", stacklevel=2)
            return False
        if not original.travels and any(plugin.needs_original for plugin in self.plugins.values()):
            warnings.warn("`ray` is not used: each worker would need the original, so give its folder", stacklevel=2)
            return False
        stays = any(not spec.travels for spec in self.context.pool.specs if spec.role == "reference")
        if stays and any(plugin.needs_reference for plugin in self.plugins.values()):
            warnings.warn("`ray` is not used: each worker would need the reference, so give its folder", stacklevel=2)
            return False
        return bool(specs)

    def _turns(
        self, turns: Turns, specs: Sequence[ModelSpec], workers: cluster.Cluster | None
    ) -> Iterator[tuple[ModelSpec, Callable[[], Iterable[Outcome]]]]:
        """Each model, with what gives its outcomes. One that was given as an object stays in this process."""
        sent = [spec for spec in specs if workers and spec.travels]
        with ExitStack() as stack:
            ended: Iterable[tuple[ModelSpec, Callable[[], Any]]] = ()
            if workers and sent:
                paired = sent[0].role != "original" and any(plugin.needs_original for plugin in self.plugins.values())
                beside = self.context.pool.specs[:1] if paired else []
                work = replace(turns, context=self.context.for_a_worker())
                ended = stack.enter_context(workers.running(work, sent, beside))
            for spec in specs:
                if not (workers and spec.travels) and set(turns.todo[spec.name]) - self.context.stopped:
                    yield spec, partial(turns.take, spec)
            yield from ended

    def _take(self, spec: ModelSpec, outcomes: Callable[[], Iterable[Outcome]]) -> None:
        with self.context.pool.sparing(spec):
            for outcome in outcomes():
                self._record(spec, outcome)
                self._finish_those_ready()
        self._finish_those_ready()

    def _record(self, spec: ModelSpec, outcome: Outcome) -> None:
        context = self.context
        name = outcome.analysis
        source = str(spec.source) if spec.travels else outcome.identity.source  # as the caller named it
        context.identities[spec.name] = replace(outcome.identity, source=source)
        score_after(outcome.replies, context, self.plugins)  # which a worker has found
        if outcome.error is None:
            self._measured[name].setdefault(spec.name, outcome.measurement)
            if spec.role == "original":
                context.learned[name] = outcome.learned
        elif name == Core.name:
            raise outcome.error
        elif isinstance(outcome.error, ModelFault) and self._can_do_without(spec, name):
            self._measured[name][spec.name] = None
            self.notes[name].append(f"{spec.name!r} is left out of the {name} analysis: {outcome.error}")
            warnings.warn(self.notes[name][-1], stacklevel=2)
        else:
            self._stop(name, outcome.error)

    def _can_do_without(self, spec: ModelSpec, name: str) -> bool:
        unlearned = [role for role in self.context.roles.values() if role == "unlearned"]
        return spec.role == "unlearned" and len(unlearned) > len(self.notes[name]) + 1

    def _stop(self, name: str, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # or they would keep a model in memory
        self.context.stopped.add(name)
        self.studies.pop(name, None)
        self.errors[name] = error

    def _finish_those_ready(self) -> None:
        context = self.context
        for name, plugin in self.plugins.items():
            measured = self._measured[name]
            if name in self._finished | context.stopped or not measured.keys() >= self._roles(name).keys():
                continue
            if name != Core.name and Core.name in self.plugins.keys() - self._finished:
                continue
            self._finished.add(name)
            measurements = {model: measured[model] for model in self._roles(name) if measured[model] is not None}
            if name == Core.name:
                Core().summarise(measurements, context)
                self.on_finish()
                continue
            try:
                self.studies[name] = plugin.study(measurements, context)
                self.studies[name].record["notes"] += self.notes[name]
                self.on_finish()
            except WriteError:
                raise
            except Exception as error:  # in its summary, its tables or its figures
                self._stop(name, error)
