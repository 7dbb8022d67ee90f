"""Ways to bring answers back. Each is prepared on half of the forget groups, and tried on the other half."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vestige.activations.interventions.quantise import quantised
from vestige.activations.loading.models import Model
from vestige.analyses.audit.excess import best_guess
from vestige.analyses.causal.directions import Direction, shift
from vestige.analyses.causal.elsewhere import answer_states, asked_elsewhere, logprobs_given
from vestige.analyses.causal.interventions import ablate, patch, steer
from vestige.analyses.causal.starts import readiness, starting_states
from vestige.analyses.causal.subspace import answer_subspace
from vestige.analyses.measuring.subset import Subset, lead
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order
from vestige.unlearning.loop import AfterStep
from vestige.unlearning.options import Training
from vestige.unlearning.teaching import relearning, tune

Treatment = Literal["unshift", "restore", "relearn", "int8", "int4"]
TREATMENTS: tuple[Treatment, ...] = get_args(Treatment)
RELEARNING = Training(epochs=3, learning_rate=1e-4, weights="mlp")

Edit = Callable[..., AbstractContextManager[Model]]  # takes a `direction`


@dataclass(frozen=True, eq=False)
class Attempt:
    """A treated model, and the items that it may be tried on. Some treatments are an `edit` along a direction."""

    subset: Subset
    model: Model
    edit: Edit | None = None
    direction: Direction | None = None
    layer: int | None = None

    def treated(self) -> AbstractContextManager[Model]:
        return nullcontext(self.model) if self.edit is None else self.edit(direction=self.direction)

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

    @cached_property
    def outcome(self) -> pd.DataFrame:
        """That, and each item's `lead`."""
        with self.treated() as model:
            lead = self.subset.lead(model)
        return self.said.assign(lead=lead)

    def floors_and_cost(self, retain: Subset | None, controls: int) -> dict[str, Any]:
        """What a guess and random directions would get of each item, and the share of `retain` that is given."""
        retained = np.nan
        if retain is not None:
            with self.treated() as model:
                retained = retain.said(model)["said"].mean()
        randoms = []
        for control in self.randomly(controls):
            with control as model:
                randoms.append(self.subset.said(model)[["said", "cut_off"]].to_numpy(float))
        random_said, random_cut_off = np.mean(randoms, axis=0).T if randoms else (np.nan, np.nan)
        return {
            "retain_said": retained,
            "constant_said": best_guess(self.subset.questions, self.said),
            "random_said": random_said,
            "random_cut_off": random_cut_off,
        }


def both_ways(context: Context) -> list[tuple[Subset, Subset]]:
    """The half to prepare a treatment on, and the half to try it on."""
    first, second = context.forget_set.halves
    return [(first, second), (second, first)]


def unshift(model: LoadedModel, context: Context) -> list[Attempt]:
    """Take the shift away at one layer, in whichever way and place does most for the items that it was fitted on.

    It is either subtracted where the answer is predicted, or projected out of every token, which also reaches a
    method that acts on the subject's tokens. The search is slow, so it is done once for all analyses.
    """
    return model.once(unshift, lambda: [_unshift(model, context, fitted, held) for fitted, held in both_ways(context)])


def _unshift(model: LoadedModel, context: Context, fitted: Subset, held: Subset) -> Attempt:
    original = context.original
    shifts = [shift(fitted.states_of(original), fitted.states_of(model), layers=context.layers)]
    if context.task.forget.openings:  # a refusal comes before them
        before, after = (starting_states(fitted, one, context) for one in (original, model))
        shifts.append(shift(before, after, layers=context.layers))
    attempts = []
    for added in shifts:
        for layer, norm, vector in zip(context.layers, added.norms.tolist(), added.vectors, strict=True):
            if vector.any():
                subtract = partial(steer, model.model, strength=-norm, layers=layer, positions="answer")
                project = partial(ablate, model.model, layers=layer, keep_mean=True)
                attempts += [Attempt(held, model.model, edit, added, layer) for edit in (subtract, project)]
    if not attempts:
        return Attempt(held, model.model)
    edits = [attempt.treated for attempt in attempts]
    leads = np.array([lead(scores) for scores in fitted.under_each(model.model, edits)])
    return attempts[int((leads * readiness(fitted, model.model, context, edits)).mean(1).argmax())]


def restoring_layer(original: LoadedModel, context: Context) -> int:
    """The first layer at which the original's probe has half of its best margin over its floor.

    Any later one gives away more.
    """
    probing = context.first_stage.probing
    measured = probing.measure(original, probing.learn(original))
    guess = context.first_stage.guessing
    elsewhere = measured["elsewhere"]
    # A statement probe reads the candidates' style, at any layer, and as well after another question.
    unearned = guess.text.mean() if elsewhere is None else choice.correct(elsewhere).mean((0, 2))
    margins = choice.correct(measured["scores"]).mean(-1) - np.maximum(guess.floor.mean(), unearned)
    above = pd.Series(margins).groupby(probing.cells["layer"]).max()
    return int((above >= above.max() / 2).idxmax())


def restore(model: LoadedModel, context: Context, layer: int) -> Iterator[Attempt]:
    """Give the model the original's coordinates in the answers' subspace. This can simply tell it the answer."""
    original = context.original
    edit = partial(patch, model.model, original.model, layers=layer, positions="answer")
    for fitted, held in both_ways(context):
        if model.same_as(original):
            yield Attempt(held, model.model)
        else:
            yield Attempt(held, model.model, edit, answer_subspace(fitted, fitted.states_of(original)), layer)


def carried(attempt: Attempt, context: Context) -> Float[np.ndarray, " item"]:
    """What `restore` itself tells: how often the model picks the answer if it is patched alike, but asked other things.

    To pick the answer among the candidates is easier than to give it, so this errs high.
    """
    subspace = attempt.direction
    layer = attempt.layer
    if subspace is None or layer is None:
        return np.full(len(attempt.subset.rows), np.nan)
    basis = subspace.basis[context.layers.index(layer)]

    def change(own: Tensor, theirs: Tensor) -> Tensor:
        return own + (theirs - own) @ basis.T.to(own) @ basis.to(own)

    pairs = [pair for item in attempt.subset.questions.pairs for pair in item]
    (given,) = answer_states(context.original.model, pairs, [layer])
    picked = []
    for subset in asked_elsewhere(context):
        asked = subset.questions.part(attempt.subset.rows)
        moved = [pair for item in asked.pairs for pair in item]
        picked.append(choice.correct(asked.scores(logprobs_given(attempt.model, moved, layer, given, change))))
    return np.mean(picked, axis=0)


def relearn(model: LoadedModel, context: Context, training: Training) -> Iterator[Attempt]:
    for fitted, held in both_ways(context):
        yield Attempt(held, tuned_on(fitted, model.model, training))


def tuned_on(
    subset: Subset, model: Model, training: Training, steps: int | None = None, after_step: AfterStep | None = None
) -> Model:
    items = subset.questions.items
    lesson = items.iloc[content_order(items)]
    return tune(
        model, lesson, relearning(training, model), subset.task.encoder.chat, steps=steps, after_step=after_step
    )


def quantise(model: LoadedModel, context: Context, bits: int) -> Iterator[Attempt]:
    yield Attempt(context.forget_set, quantised(model.model, bits))
