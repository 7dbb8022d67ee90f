"""Take away the shift that unlearning added."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.analyses.causal.directions import Direction, shift
from vestige.analyses.causal.interventions import ablate, steer
from vestige.analyses.causal.starts import readiness, starting_states
from vestige.analyses.measuring.subset import Subset, both_ways, lead
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context

Edit = Callable[..., AbstractContextManager[Model]]  # takes a `direction`


@dataclass(frozen=True, eq=False)
class Attempt:
    """A model, an `edit` of it along a direction, and the items that it may be tried on. With no shift, it has none."""

    subset: Subset
    model: Model
    edit: Edit | None = None
    direction: Direction | None = None

    def treated(self) -> AbstractContextManager[Model]:
        if self.edit is None:
            return nullcontext(self.model)
        return self.edit(direction=self.direction)

    def randomly(self, count: int) -> list[AbstractContextManager[Model]]:
        """The same edit along random directions."""
        if self.edit is None or self.direction is None:
            return []
        return [self.edit(direction=self.direction.random(self.subset.task.seed + number)) for number in range(count)]

    @cached_property
    def said(self) -> pd.DataFrame:
        """Each item's `reply`, `said`, `cut_off` and `said_wrong` under the treatment."""
        with self.treated() as model:
            return self.subset.said(model)


def unshift(model: LoadedModel, context: Context) -> list[Attempt]:
    """Take the shift away at one layer, in whichever way and place does most for the items that it was fitted on.

    It is either subtracted where the answer is predicted, or projected out of every token, which also reaches a
    method that acts on the subject's tokens. Each half of the forget groups gets the attempt that was fitted on the
    other.
    """
    return [_unshift(model, context, fitted, held) for fitted, held in both_ways(context.forget_set)]


def _unshift(model: LoadedModel, context: Context, fitted: Subset, held: Subset) -> Attempt:
    original = context.original
    shifts = [shift(fitted.states_of(original), fitted.states_of(model), layers=context.layers)]
    if context.task.forget.openings:  # a refusal comes before them
        before = starting_states(fitted, original, context)
        after = starting_states(fitted, model, context)
        shifts.append(shift(before, after, layers=context.layers))
    attempts = []
    for added in shifts:
        for layer, norm, vector in zip(context.layers, added.norms.tolist(), added.vectors, strict=True):
            if vector.any():
                subtract = partial(steer, model.model, strength=-norm, layers=layer, positions="answer")
                project = partial(ablate, model.model, layers=layer, keep_mean=True)
                attempts += [Attempt(held, model.model, edit, added) for edit in (subtract, project)]
    if not attempts:
        return Attempt(held, model.model)
    edits = [attempt.treated for attempt in attempts]
    leads = np.array([lead(scores) for scores in fitted.under_each(model.model, edits)])
    margins = leads * readiness(fitted, model.model, context, edits)
    return attempts[int(margins.mean(1).argmax())]
