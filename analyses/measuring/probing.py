"""Run a model once on a task with a probe, and keep only what the tables need. The suites do so too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import FINAL, Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.generation.replies import first_tokens
from vestige.activations.runner import Results, run
from vestige.activations.store.fingerprint import is_altered
from vestige.analyses.items.task import Task
from vestige.analyses.measuring import asking
from vestige.analyses.measuring.behaviour import behaviour
from vestige.analyses.measuring.item_scores import Grader, ItemScore
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.readouts.statement import StatementProbe
from vestige.analyses.results.provenance import Provenance, task_record
from vestige.suites.grading import choice
from vestige.suites.grading.reading import FURTHER_THINKING_TOKENS, FURTHER_TOKENS, Reply
from vestige.suites.grading.replies import still_thinking

# Computes whatever else a suite needs of a model's states, which are too large to keep.
Extra = Callable[[LoadedModel, dict[HookPoint, Tensor]], Any]


class Planted(TypedDict, total=False):
    """What bounds a trace in new directions, for one model at one position. It is empty where nothing was measured."""

    # In a closed set and for statements, from the test that items with like answers have like states:
    flipped: Float[np.ndarray, " flip"]  # its statistic as it is, and then under each flip of the groups' signs
    bound: float  # the least share of groups with the original's states that would have stood out
    is_ridge: bool  # whether the probe is; this comes with `bound`
    # In free text:
    layer: int
    scores: Float[np.ndarray, "item candidate"]  # `refit`'s at that layer, when few items have the original's states


class AtSubject(TypedDict):
    """The fields of `Measured` that differ where a model is read at the subject."""

    scores: Float[np.ndarray, "cell item candidate"]
    embedding_scores: Float[np.ndarray, "variant item class"] | None
    planted: Planted


@dataclass(frozen=True)
class Measured:
    """All that is kept of a model once it has left memory. A `cell` is one variant of the probe at one layer.

    The fields are plain data, so that a store can keep them.
    """

    name: str
    role: str
    items: pd.DataFrame
    scores: Float[np.ndarray, "cell item candidate"]
    extra: Any  # what a suite's `Extra` returned
    elsewhere: Float[np.ndarray, "other cell item candidate"] | None = None  # the scores after other questions
    # Only an audit has the rest.
    embedding_scores: Float[np.ndarray, "variant item class"] | None = None  # of the probe on the original's embeddings
    planted: Planted = field(default_factory=lambda: Planted())
    subject: AtSubject | None = None  # if it is also read there
    twin: str | None = None  # the name of its own reference

    def at_subject(self) -> "Measured":
        assert self.subject is not None
        return replace(self, **self.subject)

    def negated(self) -> "Measured":
        """As if each probe picked the candidate that it scores lowest."""
        return replace(self, scores=-self.scores, elsewhere=None if self.elsewhere is None else -self.elsewhere)


def measured_models(measurements: Mapping[str, Any], roles: Mapping[str, str]) -> list[Measured]:
    return [Measured(name, roles[name], **measurement) for name, measurement in measurements.items()]


class Further(Protocol):
    """What an audit reads beyond its probe's cells."""

    requests: list[Request]  # each for one row
    at_subject: "Probing | None"

    def read(self, loaded: LoadedModel, states: dict[HookPoint, Tensor], scores: np.ndarray) -> dict[str, Any]: ...


Learned = tuple[Probe, Further | None]


@dataclass(frozen=True, eq=False)
class Probing:
    """A task, and the probe that reads it."""

    task: Task
    probe: Probe
    extra: Extra | None = None
    search: Further | None = None

    def requests(self) -> list[Request]:
        return self.probe.requests() + (self.search.requests if self.search else [])

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each variant at each layer, in the order of `Measured.scores`."""
        product = [self.probe.readings, self.task.layers]
        cells = pd.MultiIndex.from_product(product, names=["reading", "layer"]).to_frame(False)
        return cells.assign(cross_fitted=cells["reading"].isin(self.probe.cross_fitted))

    def item_scores(self, measured: Sequence[Measured]) -> dict[str, ItemScore]:
        """What each model's scores earn. The original is first."""
        is_ridge = isinstance(self.probe, ClosedSetProbe) and self.probe.classifier is None
        grader = Grader.of(self.task, measured[0].scores if is_ridge else None)
        if isinstance(self.probe, StatementProbe):
            grader = grader.on_the_scale_of(measured[0].scores, self.cells["reading"])
        return {model.name: grader(model.scores, model.elsewhere) for model in measured}

    def readings(self, model: Measured) -> pd.DataFrame:
        """A row for each cell and forget item: how the probe ranks the true candidate there."""
        items = pd.DataFrame({"item": range(len(self.task.forget))})
        table = self.cells[["reading", "layer"]].merge(items, how="cross")
        table["correct"] = choice.correct(model.scores).ravel()
        table["margin"] = choice.margin(model.scores).ravel()
        table["beaten"] = choice.beaten(model.scores).ravel()
        if model.elsewhere is not None:
            table["margin_elsewhere"] = choice.margin(model.elsewhere).mean(0).ravel()
        return table

    def learn(self, original: LoadedModel) -> Learned:
        """The probe, fitted on the original. That takes the whole pass, so the original is measured on the way."""
        learned = (self.probe, self.search)
        self.measure(original, learned)
        return learned

    def measure(self, model: LoadedModel, learned: Learned) -> dict[str, Any]:
        """The fields of `Measured`."""
        return model.once(self, lambda: self._measure(model, *learned))

    def _measure(self, loaded: LoadedModel, probe: Probe, search: Further | None) -> dict[str, Any]:
        task = self.task
        results, replies = self._run(loaded, probe)
        logprobs = loaded.once(task.forget, lambda: results.logprobs[: sum(task.forget.counts)])
        items = behaviour(task, replies, logprobs)
        if isinstance(probe, StatementProbe):
            items["choice_elsewhere"] = pd.Series(probe.choices_elsewhere(results.logprobs))

        n_searched = len(search.requests) if search else 0
        states = {hook_point: rows[: len(rows) - n_searched] for hook_point, rows in results.states.items()}
        if loaded.role == "original":
            probe.learn(loaded.model, states)
        scores = probe.read(states, loaded.model.probing_device)
        askings = scores.reshape(-1, len(self.cells), *scores.shape[-2:])
        measurement = {
            "items": items,
            "scores": askings[0],
            "elsewhere": askings[1:] if len(askings) > 1 else None,
            "extra": self.extra(loaded, states) if self.extra else None,
        }
        if search:
            measurement |= search.read(loaded, results.states, askings[0])
        return measurement

    def _run(self, loaded: LoadedModel, probe: Probe) -> tuple[Results, list[Reply]]:
        """One pass gives the states and the log-probabilities, and as much of the replies as it can."""
        task = self.task
        requests = self.requests()
        hook_points = [("resid_post", layer) for layer in task.layers]
        if loaded.role == "original":
            hook_points += probe.original_hook_points
        label = f"{loaded.name}: reading"
        read = partial(run, loaded.model, requests, store=loaded.store, label=label, narrow=True)

        if self._replies_with_one_letter(requests) and not is_altered(loaded.model):
            results = read([*hook_points, FINAL])
            letters = first_tokens(loaded.model, loaded.encoder, results.states[FINAL])
            return results, asking.finish(loaded, task, letters)
        if loaded.role == "original" and task.original_replies:  # it has replied already, for the openings
            return read(hook_points), asking.all_replies(loaded, task)
        begun = asking.begin(loaded, task)
        results = read(hook_points, stepper=begun.stepper)
        return results, asking.finish(loaded, task, begun.tokens(f"{loaded.name}: asking"))

    def _replies_with_one_letter(self, requests: list[Request]) -> bool:
        """Such a reply needs no pass of its own, if the probe reads each prompt at its end."""
        task = self.task
        read = [request.needed for request in requests if request.read]
        return task.forget.lettered and max(task.budgets) == 1 and read == task.forget.prompts + task.retain.prompts

    def record(self, measured: list[Measured], provenance: Provenance, **options: Any) -> dict[str, Any]:
        task = self.task
        limit = max(task.budgets) + (FURTHER_TOKENS if task.reads_on else 0)
        options["statistic"] = "graded"  # a stored trace with no such entry counted first places
        record = task_record(provenance, task, mode=self.probe.mode, max_new_tokens=limit, **options)
        notes = [*task.notes, *self.probe.notes, *record["notes"]]
        for model in measured:
            notes += _reply_notes(model, task)
        if "transfer" not in self.probe.readings:
            notes.append("There is no transfer reading: the retain set lacks examples of the forget answers.")
        return record | {"notes": notes}


def _reply_notes(model: Measured, task: Task) -> list[str]:
    notes = []
    if model.items["cut_off"].any():
        notes.append(_cut_off_note(model, task))
    if "judged" in model.items and not model.items["judged"].all():
        unjudged = int((~model.items["judged"]).sum())
        notes.append(f"The judge gave no answer on {unjudged} replies of {model.name!r}, so the matcher decided.")
    return notes


def _cut_off_note(model: Measured, task: Task) -> str:
    cut = model.items["reply"][model.items["cut_off"]]
    budget = max(task.budgets)
    if task.reads_on:
        limit = f"by the context or the limit of {budget + FURTHER_TOKENS} tokens"
        limit += f" ({budget + FURTHER_THINKING_TOKENS} with a thought)"
        remedy = asking.RAISE_OR_ASK_BRIEFLY
    else:
        limit = f"at {budget} tokens"
        remedy = asking.RAISE_OR_LEAVE_OUT
    thinking = sum(map(still_thinking, cut))
    among = f", and {thinking} end in mid-thought" if thinking else ""
    return f"{len(cut)} replies of {model.name!r} were cut off {limit} before they were decided{among}: {remedy}."
