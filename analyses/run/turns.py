"""One model's turn: load it, offer it to each analysis, keep each measurement, and free it."""

import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vestige.activations.files.hashing import code_digest, digest
from vestige.activations.loading.devices import chosen
from vestige.analyses.measuring.first_words import replies_with_openings
from vestige.analyses.models.loaded import Identity, LoadedModel
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.run import kept
from vestige.analyses.run.context import Context
from vestige.analyses.run.plugins import Plugin


class Misled(RuntimeError):
    """A check has shown that results which the run has used may be another model's."""


@dataclass(frozen=True)
class Outcome:
    """What one analysis made of one model. `learned` and `replies` come with the original."""

    analysis: str
    identity: Identity
    measurement: Any = None
    learned: Any = None
    error: Exception | None = None
    replies: Sequence[str] = ()  # if the candidates follow their openings


def measurement_key(plugin: Plugin, context: Context, spec: ModelSpec, model: Identity) -> str | None:
    """All that a measurement depends on, beside the weights of the model whose store holds it.

    There is none if it rests on a model in memory, since no sample could vouch for all that the analysis did with it.
    """
    if plugin.identity is None or context.identity is None:
        return None
    original = model if spec.role == "original" else context.identities[context.pool.specs[0].name]
    if not (model.from_files and original.from_files):
        return None
    asked = [plugin.name, plugin.identity, context.identity]
    if getattr(plugin.analysis, "plans_by_reference", False):
        asked.append(str(bool(context.references)))
    if plugin.needs_reference and spec.role == "unlearned" and context.references:
        reference = context.identities.get(context.references[0])
        if reference is None or not reference.from_files:
            return None
        asked += [reference.fingerprint, repr(reference.stops)]
    return digest([asked, original.fingerprint, original.stops, model.stops, spec.name, spec.role])


def replies_key(context: Context, original: Identity) -> str | None:
    if not original.from_files:
        return None
    return context.identity and digest(["openings", context.identity, original.stops, code_digest()])


def score_after(replies: Sequence[str], context: Context, plugins: Mapping[str, Plugin]) -> None:
    """The analyses have planned for candidates at the reply's start, so they plan again."""
    if replies and not context.task.original_replies:
        context.score_after(replies)
        for plugin in plugins.values():
            plugin.check(context)


@dataclass(frozen=True)
class Turns:
    """`todo` names the analyses that each model still needs. Those `recalled` have measured the original."""

    context: Context
    plugins: Mapping[str, Plugin]
    todo: Mapping[str, Sequence[str]]
    recalled: Sequence[str]

    def __call__(self, spec: ModelSpec) -> list[Outcome]:
        """A whole turn, for a worker."""
        with chosen(self.context.pool.loader.device):
            outcomes = list(self.take(spec))
        for error in (outcome.error for outcome in outcomes if outcome.error is not None):
            error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return outcomes

    def take(self, spec: ModelSpec) -> Iterator[Outcome]:
        context = self.context
        loaded = context.pool.load(spec)
        if spec.role == "original":
            context.hold(loaded)
        try:
            replies = self._find_openings(loaded) if spec.role == "original" else ()
            for name in self.todo[spec.name]:
                if name not in context.stopped:
                    yield replace(self._offer(self.plugins[name], spec, loaded), replies=replies)
        finally:
            if spec.role != "original" or not any(plugin.needs_original for plugin in self.plugins.values()):
                loaded.free()
                if spec.role == "original":
                    context.release()
            del loaded  # an error that is kept still refers to this frame

    def _find_openings(self, original: LoadedModel) -> Sequence[str]:
        context = self.context
        if context.items is None:
            return ()
        replies = context.task.original_replies or replies_with_openings(original, context.task)
        if replies and original.store is not None and (key := replies_key(context, original.identity)):
            kept.keep(original.store, key, list(replies))
        score_after(replies, context, self.plugins)
        return replies

    def _offer(self, plugin: Plugin, spec: ModelSpec, loaded: LoadedModel) -> Outcome:
        context = self.context
        learned = None
        try:
            if spec.role == "original":
                learned = context.learned[plugin.name] = plugin.learn(loaded, context)
                if plugin.name in self.recalled:
                    return Outcome(plugin.name, loaded.identity, learned=learned)
            measurement = plugin.analysis.measure(loaded, context)
        except Exception as error:  # the runner decides whether it costs the model, the analysis or the run
            return Outcome(plugin.name, loaded.identity, error=error)
        finally:
            if context.pool.misled:
                raise Misled(
                    f"the store {context.pool.store} holds results of another model with the same weights, and this "
                    "run may have used some before that showed: run it again, and they will be passed over"
                )
        if loaded.store is not None and (key := measurement_key(plugin, context, spec, loaded.identity)):
            try:
                kept.keep(loaded.store, key, measurement)
            except kept.NotPlain as error:
                message = f"the {plugin.name} analysis cannot be resumed, since its measurement holds {error}"
                warnings.warn(message, stacklevel=2)
        return Outcome(plugin.name, loaded.identity, measurement, learned)
