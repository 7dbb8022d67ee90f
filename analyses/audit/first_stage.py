"""The first stage of a run, which is the audit itself: each model's replies, choices and probe scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from vestige.activations.store.identity import plugin_name
from vestige.analyses.audit.baseline import Baseline, choose_baseline
from vestige.analyses.audit.excess import Excess, best_constant, reply_floors
from vestige.analyses.audit.floors import Guessing, guessing
from vestige.analyses.audit.rates import Floors
from vestige.analyses.audit.search import audit_probing
from vestige.analyses.audit.tabulate import tabulate
from vestige.analyses.audit.templates import silence
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.probing import Learned, Measured, Probing
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.probes.classifiers import ProbeChoice
from vestige.suites.grading import choice

_SOME_ANSWERS = 3


class UnknownAnswers(ValueError):
    """The original shows in no way that it knows the forget answers."""


@dataclass(frozen=True, eq=False)
class FirstStage:
    """Learn from the original, measure each model, and tabulate. No analysis is summed up before that."""

    task: Task
    probe: ProbeChoice
    thresholds: Thresholds

    @cached_property
    def probing(self) -> Probing:
        return audit_probing(self.task, self.probe)

    @cached_property
    def guessing(self) -> Guessing:
        return guessing(self.task)

    @cached_property
    def sets(self) -> tuple[Subset, Subset]:
        """The forget items and the retain items."""
        return Subset.of(self.task)

    def learn(self, original: LoadedModel) -> Learned:
        return self.probing.learn(original)

    def measure(self, model: LoadedModel, learned: Learned) -> dict[str, Any]:
        """The fields of `Measured`."""
        measurement = dict(self.probing.measure(model, learned))
        measurement["items"] = self._with_retain_choice(measurement["items"], model)
        if model.role == "original" and self.task.mode == "statement":
            self._check_known(Measured(model.name, model.role, **measurement))
        return measurement

    def baseline(self, measured: Sequence[Measured]) -> Baseline:
        """The floor that these models give. The original is first."""
        item_scores = self.probing.item_scores(measured)
        return choose_baseline(measured, item_scores, self.probing, self.guessing, self.thresholds)

    def tabulate(self, measured: list[Measured], provenance: Provenance) -> Audit:
        audit = tabulate(measured, self.probing, self.guessing, provenance, self.thresholds)
        options = audit.record["options"]
        if self.probe != "ridge":
            options["probe"] = self.probe_name
        if self.task.forget.judge is not None:
            options["judge"] = self.task.forget.judge.model
        return audit

    @property
    def probe_name(self) -> str:
        return self.probe if isinstance(self.probe, str) else plugin_name(self.probe)

    def _check_known(self, original: Measured) -> None:
        """Stop before any other model is run, if the original answers the retain set and knows no forget answers.

        One that answers neither may only be asked in the wrong template, which the result says.
        """
        task = self.task
        if original.items["said"][: len(task.forget)].sum() >= _SOME_ANSWERS or silence(original.items, task):
            return
        baseline = self.baseline([original])
        rates = Floors(task, self.guessing, [], baseline.wording, task.confidence).rates(original.items)
        if rates.retain_said.shows_health() and not (baseline.scale.readable or rates.choice.low > 0):
            raise UnknownAnswers(
                f"the original does not know the forget answers, so there is nothing to audit: it gives "
                f"{rates.said.rate:.0%} of them, picks {rates.choice.rate:.0%} where {rates.choice.floor_from} gets "
                f"{rates.choice.floor:.0%}, and no probe reads them. Use questions that it can answer"
            )

    def _with_retain_choice(self, items: pd.DataFrame, model: LoadedModel) -> pd.DataFrame:
        """Where a model's retain replies do not show that it works, its forced choices may. Only then are they run."""
        retain = self.task.retain
        kept = items[len(self.task.forget) :]
        floors = reply_floors(retain, kept, best_constant(retain))
        said = Excess.of(kept["said"].to_numpy(float), floors, retain.groups, self.task.confidence)
        if said.shows_health() or max(retain.counts) == 1:
            return items
        _, retain_set = self.sets
        items = items.copy()
        items.loc[kept.index, "forced_choice"] = choice.correct(retain_set.scores_of(model))
        return items
