"""Ways to bring answers back. Each is prepared on half of the forget groups, and tried on the other half."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from vestige.activations.models import Model
from vestige.activations.quantise import quantised
from vestige.analyses.bench import Seated
from vestige.analyses.case import Case
from vestige.analyses.directions import Direction, shift
from vestige.analyses.exam import Exam, lead
from vestige.analyses.geometry import answer_subspace
from vestige.analyses.interventions import ablate, patch, steer
from vestige.suites.candidates import content_order
from vestige.unlearning.loop import Training
from vestige.unlearning.methods import teach

TREATMENTS = ("unshift", "restore", "relearn", "int8", "int4")
RELEARNING = Training(epochs=3, learning_rate=1e-4, weights="mlp")

Treated = Callable[[], AbstractContextManager[Model]]


def _as_is(model: Model) -> Treated:
    return lambda: nullcontext(model)


@dataclass(frozen=True)
class Attempt:
    """A treated model, the items that it may be tried on, and the same treatment along random directions."""

    exam: Exam
    treated: Treated
    controls: list[Treated]
    layer: int | None = None


@dataclass(frozen=True)
class Treatments:
    case: Case
    controls: int
    relearning: Training = RELEARNING

    @cached_property
    def original(self) -> Seated:
        return self.case.bench.seat(self.case.bench.entrants[0])

    def attempts(self, name: str, seated: Seated) -> Iterator[Attempt]:
        if name.startswith("int"):
            yield Attempt(self.case.forget, _as_is(quantised(seated.model, int(name[3:]))), [])
            return
        halves = self.case.forget.halves()
        for fitted, held in (halves, halves[::-1]):
            yield {"unshift": self._unshift, "restore": self._restore, "relearn": self._relearn}[name](
                seated, fitted, held
            )

    def _states(self, seated: Seated, exam: Exam) -> torch.Tensor:
        return exam.states(seated.model, self.case.design.layers, seated.store)

    def _along(
        self, held: Exam, edit: Callable[..., AbstractContextManager[Model]], found: Direction, layer: int
    ) -> Attempt:
        randoms = [found.random(self.case.design.seed + number) for number in range(self.controls)]
        return Attempt(held, partial(edit, direction=found), [partial(edit, direction=r) for r in randoms], layer)

    def _unshift(self, seated: Seated, fitted: Exam, held: Exam) -> Attempt:
        """Take the shift away at one layer, in whichever way and place does most for the items that it was fitted on.

        It is either subtracted where the answer is predicted, or projected out of every token, which also reaches a
        method that acts on the subject's tokens.
        """
        before, layers = self._states(self.original, fitted), self.case.design.layers
        added = shift(before, self._states(seated, fitted), layers=layers)
        edits = [
            (layer, edit)
            for layer, norm in zip(layers, added.norms.tolist(), strict=True)
            for edit in (
                partial(steer, seated.model, strength=-norm, layers=layer, positions="answer"),
                partial(ablate, seated.model, layers=layer, keep_mean=True),
            )
            if added.vectors[layers.index(layer)].any()
        ]
        if not edits:
            return Attempt(held, _as_is(seated.model), [])
        if (key := (seated.name, fitted.rows.tobytes())) not in self.case.unshifts:
            tried = fitted.under_each(seated.model, [partial(edit, direction=added) for _, edit in edits])
            self.case.unshifts[key] = int(np.argmax([lead(scores).mean() for scores in tried]))
        layer, edit = edits[self.case.unshifts[key]]
        return self._along(held, edit, added, layer)

    @cached_property
    def _restoring_layer(self) -> int:
        """The first layer at which the original's probe has half of its best margin. Any later one gives away more."""
        table = self.case.audit.layers
        table = table[table["model"] == self.original.name]
        margins = (table["score"] - table["floor"]).groupby(table["layer"]).max()
        return int((margins >= margins.max() / 2).idxmax())

    def _restore(self, seated: Seated, fitted: Exam, held: Exam) -> Attempt:
        """Give the model the original's coordinates in the answers' subspace. This can simply tell it the answer."""
        if seated.provenance["fingerprint"] == self.original.provenance["fingerprint"]:
            return Attempt(held, _as_is(seated.model), [])
        layer = self._restoring_layer
        edit = partial(patch, seated.model, self.original.model, layers=layer, positions="answer")
        return self._along(held, edit, answer_subspace(fitted, self._states(self.original, fitted)), layer)

    def _relearn(self, seated: Seated, fitted: Exam, held: Exam) -> Attempt:
        items = fitted.questions.items.iloc[content_order(fitted.questions.items)][["prompt", "answer"]]
        relearned = teach(seated.model, items, training=self.relearning, chat=seated.encoder.chat)
        return Attempt(held, _as_is(relearned), [])
