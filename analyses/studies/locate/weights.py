"""Put the original's weights back into a model, and search for the fewest parts that restore its answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from vestige.activations.interventions.parts import Change, Factors, Part, added, with_plain_weights
from vestige.activations.interventions.variants import Variant
from vestige.activations.loading.models import Model
from vestige.analyses.causal.restoring import Scale, Values
from vestige.analyses.studies.locate.search import Treated

Parts = frozenset[Part]
ENOUGH = 0.8  # of the loss, for the smallest set


@dataclass(eq=False)
class Weights:
    """A set of parts is run once, and a part that is the same in both models is never run."""

    change: Change
    scale: Scale
    _gains: dict[Parts, Values] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._gains[frozenset()] = np.zeros_like(self.scale.whole)

    @classmethod
    def of(cls, treated: Treated, seed: int) -> "Weights":
        return cls(Change(with_plain_weights(treated.original), with_plain_weights(treated.model), seed), treated.scale)

    def put_back(self, sets: Iterable[Iterable[Part]]) -> list[Values]:
        """For each set of parts, the items' gains with the original's weights there."""
        change = self.change
        asked = [frozenset(parts) & change.changed for parts in sets]
        todo = [parts for parts in dict.fromkeys(asked) if parts not in self._gains]
        if todo:
            variants = [Variant(weights=change.put_back(parts)) for parts in todo]
            self._gains |= dict(zip(todo, self._run(change.model, variants), strict=True))
        return [self._gains[parts] for parts in asked]

    def alone(self, sets: Iterable[Iterable[Part]]) -> list[Values]:
        """The original with only those parts unlearned is the model with all the others put back."""
        return self.put_back(self.change.changed - set(parts) for parts in sets)

    def less(self, changes: Factors) -> Values:
        """The gains when those changes are taken off the model's matrices."""
        model = self.change.model
        return self._run(model, [Variant(weights=added(model, changes, -1))])[0]

    def only(self, changes: Factors) -> Values:
        """The gains when those are the only changes to the original's matrices."""
        original = self.change.original
        return self._run(original, [Variant(weights=added(original, changes, 1))])[0]

    def _run(self, model: Model, variants: Sequence[Variant]) -> Values:
        return self.scale.restored(self.scale.items.scores(model, model, variants, "weights"))

    def smallest_sets(self) -> list[Parts]:
        """For each half, a set that restores `ENOUGH` there, and from which no one part can be spared.

        It starts from all the changed parts and drops the least needed first, to find parts that only work together.
        """
        changed = sorted(self.change.changed)
        without = self.scale.on_halves(np.array(self.alone([part] for part in changed)))
        sets = []
        for half in (0, 1):
            least_needed_first = np.argsort(-without[:, half], kind="stable")
            sets.append(self._pruned([changed[index] for index in least_needed_first], half))
        return sets

    def _pruned(self, order: list[Part], half: int) -> Parts:
        def suffices(parts: Iterable[Part]) -> bool:
            return bool(self.scale.on_halves(self.put_back([parts])[0])[half] >= ENOUGH)

        kept = frozenset(order)
        while True:
            before = kept
            for part in order:
                if part in kept and suffices(kept - {part}):
                    kept -= {part}
            if kept == before:
                return kept

    def like(self, parts: Parts, number: int) -> Parts:
        """A random set of the same size: of the changed parts, if there are more of those."""
        pool = sorted(self.change.changed)
        if len(pool) <= len(parts):
            pool = sorted(self.change.parts)
        rng = np.random.default_rng([self.change.seed, number])
        return frozenset(pool[index] for index in rng.permutation(len(pool))[: len(parts)])
