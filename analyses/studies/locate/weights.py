"""The weights view: put the original's weights back, part by part."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vestige.activations.interventions.parts import MOST_RANK, Change, Part, added
from vestige.activations.interventions.variants import Variant
from vestige.analyses.causal.restoring import Scale, Values
from vestige.analyses.studies.locate.rows import Row, row

Parts = frozenset[Part]
ENOUGH = 0.8  # of the loss, for the smallest set
RANKS = (1, 4, MOST_RANK)


@dataclass(eq=False)
class Weights:
    """A set of parts is run once, and a part that is the same in both models is never run."""

    change: Change
    scale: Scale
    _gains: dict[Parts, Values] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._gains[frozenset()] = np.zeros_like(self.scale.whole)

    def put_back(self, sets: Iterable[Iterable[Part]]) -> list[Values]:
        change = self.change
        asked = [frozenset(parts) & change.changed for parts in sets]
        if todo := [parts for parts in dict.fromkeys(asked) if parts not in self._gains]:
            variants = [Variant(weights=change.put_back(parts)) for parts in todo]
            self._gains |= dict(zip(todo, self._run(variants), strict=True))
        return [self._gains[parts] for parts in asked]

    def alone(self, sets: Iterable[Iterable[Part]]) -> list[Values]:
        """The original with only those parts unlearned is the model with all the others put back."""
        return self.put_back(self.change.changed - set(parts) for parts in sets)

    def _run(self, variants: Sequence[Variant]) -> Values:
        return self.scale.restored(
            self.scale.items.scores(self.change.model, self.change.original, variants, "weights")
        )

    def rows(self, layers: Sequence[int], with_controls: bool) -> Iterator[Row]:
        """Those whose sites do not depend on the model, so that the reference can be given the same."""
        every = list(self.change.parts)
        depth = self.change.model.n_layers

        def blocks(chosen: Iterable[int]) -> list[Part]:
            return [part for part in every if part.layer in set(chosen)]

        singles = [("block", f"block {layer}", layer, blocks([layer])) for layer in layers]
        singles += [
            (part.component, str(part), part.layer, [part]) for part in every if part.layer in (-1, *layers, depth)
        ]
        spans = [("blocks up to", layer, range(layer + 1)) for layer in layers]
        spans += [("blocks from", layer, range(layer, depth)) for layer in layers]
        sets = [parts for *_, parts in singles]
        for (component, site, layer, _), gains in zip(singles, self.put_back(sets), strict=True):
            yield row(self.scale, gains, "weights", component, site, layer if 0 <= layer < depth else np.nan)
        rng = np.random.default_rng(self.change.seed)
        randoms = {
            len(span): blocks(rng.permutation(depth)[: len(span)].tolist()) for *_, span in spans if with_controls
        }
        by_size = dict(zip(randoms, self.put_back(randoms.values()), strict=True))
        for (component, layer, span), gains in zip(
            spans, self.put_back(blocks(span) for *_, span in spans), strict=True
        ):
            control = self.scale.share(by_size[len(span)])[0] if with_controls else np.nan
            yield row(
                self.scale, gains, "weights", component, f"blocks {span[0]}-{span[-1]}", layer, random_restored=control
            )
        if with_controls:
            for (component, site, layer, _), gains in zip(singles, self.alone(sets), strict=True):
                yield row(
                    self.scale, gains, "weights", f"{component} alone", site, layer if 0 <= layer < depth else np.nan
                )

    def rank_rows(self) -> Iterator[Row]:
        """Take the top singular directions off every matrix's change, or leave only those."""
        change = self.change
        for rank, removed in zip(RANKS, self.rows_less_the_top_of(change), strict=False):
            (random,) = self._run([Variant(weights=added(change.model, change.like_top(rank), -1))])
            yield removed | {"random_restored": self.scale.share(random)[0]}
            variant = Variant(weights=added(change.original, change.top(rank), 1))
            (left,) = self.scale.restored(self.scale.items.scores(change.original, change.model, [variant], "weights"))
            del variant  # it is as large as the model
            yield row(self.scale, left, "weights", "rank alone", f"rank {rank}")

    def rows_less_the_top_of(self, change: Change) -> Iterator[Row]:
        for rank in RANKS if change.has_matrices else ():
            (gains,) = self._run([Variant(weights=added(self.change.model, change.top(rank), -1))])
            yield row(self.scale, gains, "weights", "rank", f"rank {rank}")

    def smallest_sets(self) -> list[Parts]:
        """For each half, a set that restores `ENOUGH` there, and from which no one part can be spared.

        It starts from all the changed parts and drops the least needed first, to find parts that only work together.
        """
        changed = sorted(self.change.changed)
        without = self.scale.on_halves(np.array(self.alone([part] for part in changed)))
        return [
            self._pruned([changed[i] for i in np.argsort(-without[:, half], kind="stable")], half) for half in (0, 1)
        ]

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
        pool = sorted(self.change.changed if len(self.change.changed) > len(parts) else self.change.parts)
        rng = np.random.default_rng([self.change.seed, number])
        return frozenset(pool[index] for index in rng.permutation(len(pool))[: len(parts)])
