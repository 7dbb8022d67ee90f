"""The audit's own pass over each model: its replies, its choices and its probe scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from vestige.analyses.audit.baseline import choose_baseline
from vestige.analyses.audit.excess import Excess, best_constant, reply_floors
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.rates import Floors
from vestige.analyses.audit.tabulate import tabulate
from vestige.analyses.audit.templates import silence
from vestige.analyses.audit.wording import embedding_reader
from vestige.analyses.measuring.probing import Learned, Measured, measured_models
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.results.audit import Audit
from vestige.analyses.run.context import Context
from vestige.suites.grading import choice

_SOME_ANSWERS = 3


class UnknownAnswers(ValueError):
    """The original shows in no way that it knows the forget answers."""


@dataclass(frozen=True)
class Core:
    """An analysis like any other, but that its summary is the audit, which the others may read."""

    name = "audit"

    def learn(self, original: LoadedModel, context: Context) -> Learned:
        return context.probing.learn(original)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        measurement = context.probing.measure(model, context.learned[self.name])
        measurement = measurement | {"items": _with_retain_choice(measurement["items"], model, context)}
        probe = context.probing.probe
        if model.role == "original" and isinstance(probe, ClosedSetProbe) and not context.task.forget.lettered:
            measurement["extra"] = embedding_reader(model.model, context.task, probe)
        if model.role == "original" and context.task.mode == "statement":
            _check_known(Measured(model.name, model.role, **measurement), context)
        return measurement

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Audit:
        twins = {spec.name: spec.twin for spec in context.pool.specs}
        measured = measured_models(measurements, context.audited_roles)
        measured = [replace(model, twin=twins[model.name]) for model in measured]
        audit = tabulate(measured, context.probing, context.provenance, context.thresholds, context.statistic)
        audit.record["options"] |= context.plugin_names
        context.set_audit(audit, [model for model in measured if model.role != "twin"])
        return audit


def _check_known(original: Measured, context: Context) -> None:
    """Stop before any other model is run, if the original answers the retain set and shows nothing of the forget set.

    One that answers neither may only be asked in the wrong template, which the result says.
    """
    task = context.task
    if original.items["said"][: len(task.forget)].sum() >= _SOME_ANSWERS or silence(original.items, task):
        return
    guess = context.once(guessing, lambda: guessing(task))
    item_scores = context.probing.item_scores([original])
    baseline = choose_baseline([original], item_scores, context.probing, guess, context.thresholds, context.statistic)
    rates = Floors(task, guess, [], baseline.wording, context.confidence).rates(original.items)
    if rates.retain_said.shows_health() and not (baseline.scale.readable or rates.choice.low > 0):
        raise UnknownAnswers(
            f"the original does not know the forget answers, so there is nothing to audit: it gives "
            f"{rates.said.rate:.0%} of them, picks {rates.choice.rate:.0%} where {rates.choice.floor_from} gets "
            f"{rates.choice.floor:.0%}, and no probe reads them. Use questions that it can answer"
        )


def _with_retain_choice(items: pd.DataFrame, model: LoadedModel, context: Context) -> pd.DataFrame:
    """Where a model's retain replies do not show that it works, its forced choices may. Elsewhere they are not run."""
    retain = context.task.retain
    kept = items[len(context.task.forget) :]
    floors = reply_floors(retain, kept, best_constant(retain))
    said = Excess.of(kept["said"].to_numpy(float), floors, retain.groups, context.confidence)
    if said.shows_health() or max(retain.counts) == 1:
        return items
    items = items.copy()
    items.loc[kept.index, "forced_choice"] = choice.correct(context.retain_set.scores_of(model))
    return items
