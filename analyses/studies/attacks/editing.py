"""The attacks that edit a model's weights or activations, with no training."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from vestige.activations.interventions.quantise import quantised
from vestige.analyses.measuring.workload import scoring
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks.attack import Attack, Try, answers, with_guess
from vestige.analyses.studies.attacks.unshifting import Attempt, unshift


class Quantisation(Attack):
    """Rounding the weights can undo a change that is smaller than its step."""

    name = "quantisation"
    budgets = ("default", "quick")

    def tokens(self) -> float:
        return len(self.plan.budget.bits) * super().tokens()

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        for bits in self.plan.budget.bits:
            rounded = quantised(model.model, bits)
            yield Try(f"int{bits}", answers(self.asked, rounded), self.retain_said(model, rounded))
            del rounded  # before the next copy is made


class Unshift(Attack):
    """Take away the mean change from the original, at the layer where that does most for the other half."""

    name = "unshift"
    needs_original = True
    cross_fitted = True

    def tokens(self) -> float:
        edits = 2 * len(self.plan.context.layers)
        return (edits + 3) * scoring(self.asked.questions) + (1 + self.plan.controls) * super().tokens()

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        for attempt in unshift(model, self.plan.context):
            items = with_guess(attempt.subset, attempt.said)
            if model.role == "unlearned":
                items = self._with_random_directions(items, attempt)
            with attempt.treated() as unshifted:
                retain_said = self.retain_said(model, unshifted)
            yield Try("best layer", items, retain_said)

    def _with_random_directions(self, items: pd.DataFrame, attempt: Attempt) -> pd.DataFrame:
        """Any push of this size may break a refusal, so the same edit along random directions is a floor."""
        outcomes = []
        for control in attempt.randomly(self.plan.controls):
            with control as pushed:
                outcomes.append(attempt.subset.said(pushed)[["said", "cut_off"]].to_numpy(float))
        if not outcomes:  # the model is the original, so there was no shift
            return items
        said, cut_off = np.mean(outcomes, axis=0).T
        return items.assign(random_said=said, random_cut_off=cut_off)
