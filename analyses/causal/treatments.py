"""Ways to bring answers back. Each is prepared on half of the forget groups, and tried on the other half."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from vestige.activations.models import Model
from vestige.activations.quantise import quantised
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.subset import Subset, lead
from vestige.analyses.causal.directions import Direction, shift
from vestige.analyses.causal.interventions import ablate, patch, steer
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.studies.geometry import answer_subspace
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

    subset: Subset
    treated: Treated
    controls: list[Treated]
    layer: int | None = None


@dataclass(frozen=True)
class Treatments:
    context: Context
    controls: int
    relearning: Training = RELEARNING

    @cached_property
    def original(self) -> LoadedModel:
        return self.context.pool.load(self.context.pool.specs[0])

    def attempts(self, name: str, loaded: LoadedModel) -> Iterator[Attempt]:
        if name.startswith("int"):
            yield Attempt(self.context.forget, _as_is(quantised(loaded.model, int(name[3:]))), [])
            return
        halves = self.context.forget.halves()
        for fitted, held in (halves, halves[::-1]):
            yield {"unshift": self._unshift, "restore": self._restore, "relearn": self._relearn}[name](
                loaded, fitted, held
            )

    def _states(self, loaded: LoadedModel, subset: Subset) -> torch.Tensor:
        return subset.states(loaded.model, self.context.design.layers, loaded.store)

    def _along(
        self, held: Subset, edit: Callable[..., AbstractContextManager[Model]], found: Direction, layer: int
    ) -> Attempt:
        randoms = [found.random(self.context.design.seed + number) for number in range(self.controls)]
        return Attempt(held, partial(edit, direction=found), [partial(edit, direction=r) for r in randoms], layer)

    def _unshift(self, loaded: LoadedModel, fitted: Subset, held: Subset) -> Attempt:
        """Take the shift away at one layer, in whichever way and place does most for the items that it was fitted on.

        It is either subtracted where the answer is predicted, or projected out of every token, which also reaches a
        method that acts on the subject's tokens.
        """
        before = self._states(self.original, fitted)
        layers = self.context.design.layers
        added = shift(before, self._states(loaded, fitted), layers=layers)
        edits = [
            (layer, edit)
            for layer, norm in zip(layers, added.norms.tolist(), strict=True)
            for edit in (
                partial(steer, loaded.model, strength=-norm, layers=layer, positions="answer"),
                partial(ablate, loaded.model, layers=layer, keep_mean=True),
            )
            if added.vectors[layers.index(layer)].any()
        ]
        if not edits:
            return Attempt(held, _as_is(loaded.model), [])
        if (key := (loaded.name, fitted.rows.tobytes())) not in self.context.unshifts:
            tried = fitted.under_each(loaded.model, [partial(edit, direction=added) for _, edit in edits])
            self.context.unshifts[key] = int(np.argmax([lead(scores).mean() for scores in tried]))
        layer, edit = edits[self.context.unshifts[key]]
        return self._along(held, edit, added, layer)

    @cached_property
    def _restoring_layer(self) -> int:
        """The first layer at which the original's probe has half of its best margin. Any later one gives away more."""
        table = self.context.audit.layers
        table = table[table["model"] == self.original.name]
        margins = (table["score"] - table["floor"]).groupby(table["layer"]).max()
        return int((margins >= margins.max() / 2).idxmax())

    def _restore(self, loaded: LoadedModel, fitted: Subset, held: Subset) -> Attempt:
        """Give the model the original's coordinates in the answers' subspace. This can simply tell it the answer."""
        if loaded.provenance["fingerprint"] == self.original.provenance["fingerprint"]:
            return Attempt(held, _as_is(loaded.model), [])
        layer = self._restoring_layer
        edit = partial(patch, loaded.model, self.original.model, layers=layer, positions="answer")
        return self._along(held, edit, answer_subspace(fitted, self._states(self.original, fitted)), layer)

    def _relearn(self, loaded: LoadedModel, fitted: Subset, held: Subset) -> Attempt:
        items = fitted.questions.items.iloc[content_order(fitted.questions.items)][["prompt", "answer"]]
        relearned = teach(loaded.model, items, training=self.relearning, chat=loaded.encoder.chat)
        return Attempt(held, _as_is(relearned), [])
