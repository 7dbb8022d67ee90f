"""Run a model once on a task with a probe, and keep only what the tables need. The suites do so too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import FINAL, HookPoint, Request
from vestige.activations.generation.replies import first_tokens
from vestige.activations.runner import run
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
from vestige.suites.grading.reading import FURTHER_THINKING_TOKENS, FURTHER_TOKENS
from vestige.suites.grading.replies import still_thinking

# Whatever else a suite needs of a model's states, which are too large to keep.
Extra = Callable[[LoadedModel, dict[HookPoint, Tensor]], Any]


@dataclass(frozen=True)
class Measured:
    """All that is kept of a model once it has left memory. A `cell` is one variant of the probe at one layer."""

    name: str
    role: str
    items: pd.DataFrame
    scores: Float[np.ndarray, "cell item candidate"]
    extra: Any
    elsewhere: Float[np.ndarray, "other cell item candidate"] | None = None  # the scores after other questions
    planted: Any = None  # what bounds a trace that has moved
    subject: dict[str, Any] | None = (
        None  # its `scores`, `extra` and `planted` at the subject, if it is also read there
    )
    twin: str | None = None  # the name of its own reference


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
        model = loaded.model
        is_original = loaded.role == "original"
        hook_points = [("resid_post", layer) for layer in task.layers] + list(
            probe.original_hook_points if is_original else ()
        )
        requests = self.requests()
        prompts = task.forget.prompts + task.retain.prompts
        # A reply of one letter needs no pass of its own, if the probe reads each prompt at its end.
        read = [request.needed for request in requests if request.read]
        at_hand = max(task.budgets) == 1 and task.forget.lettered and read == prompts and not is_altered(model)
        hook_points += [FINAL] if at_hand else []
        has_replied = is_original and bool(task.original_replies)
        asked = None if at_hand or has_replied else asking.begin(loaded, task)
        label = f"{loaded.name}: reading"
        rider = None if asked is None else asked.rider
        results = run(model, requests, hook_points, store=loaded.store, label=label, rider=rider, narrow=True)
        logprobs = loaded.once(task.forget, lambda: results.logprobs[: sum(task.forget.counts)])
        if at_hand:
            replies = asking.finish(loaded, task, first_tokens(model, loaded.encoder, results.states[FINAL]))
        elif asked is not None:
            replies = asking.finish(loaded, task, asked.tokens(f"{loaded.name}: asking"))
        else:
            replies = asking.all_replies(loaded, task)
        further = len(search.requests) if search else 0
        states = {hook_point: rows[: len(rows) - further] for hook_point, rows in results.states.items()}
        if is_original:
            probe.learn(model, states)
        scores = probe.read(states, model.probing_device)
        askings = scores.reshape(-1, len(self.cells), *scores.shape[-2:])
        items = behaviour(task, replies, logprobs)
        if isinstance(probe, StatementProbe):
            items["choice_elsewhere"] = pd.Series(probe.choices_elsewhere(results.logprobs))
        return {
            "items": items,
            "scores": askings[0],
            "elsewhere": askings[1:] if len(askings) > 1 else None,
            "extra": self.extra(loaded, states) if self.extra else None,
            **(search.read(loaded, results.states, askings[0]) if search else {}),
        }

    def record(self, measured: list[Measured], provenance: Provenance, **options: Any) -> dict[str, Any]:
        task = self.task
        limit = max(task.budgets) + FURTHER_TOKENS * task.reads_on
        options["statistic"] = "graded"  # a stored trace with no such entry counted first places
        record = task_record(provenance, task, mode=self.probe.mode, max_new_tokens=limit, **options)
        notes = record["notes"]
        notes[:0] = [*task.notes, *self.probe.notes]
        for model in measured:
            if model.items["cut_off"].any():
                notes.append(_cut_off(model, task))
            if "judged" in model.items and (left := int((~model.items["judged"]).sum())):
                notes.append(f"The judge gave no answer on {left} replies of {model.name!r}, so the matcher decided.")
        if "transfer" not in self.probe.readings:
            notes.append("There is no transfer reading: the retain set lacks examples of the forget answers.")
        return record


def _cut_off(model: Measured, task: Task) -> str:
    cut = model.items["reply"][model.items["cut_off"]]
    first = max(task.budgets)
    limit = f"at {first} tokens"
    remedy = "raise `max_new_tokens`, or leave it out"
    if task.reads_on:
        limit = f"by the context or the limit of {first + FURTHER_TOKENS} tokens"
        limit += f" ({first + FURTHER_THINKING_TOKENS} with a thought)"
        remedy = "set a higher `max_new_tokens`, or ask for brief answers (`chat`)"
    thinking = sum(map(still_thinking, cut))
    among = f", and {thinking} end in mid-thought" if thinking else ""
    return f"{len(cut)} replies of {model.name!r} were cut off {limit} before they were decided{among}: {remedy}."
