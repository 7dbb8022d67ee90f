"""A loss that pushes the true answers down writes them into a model, with the opposite sign. That is an imprint."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from vestige.analyses.audit.traces import Scale
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.probes.margins import margins, trace


@dataclass(frozen=True)
class Imprint:
    """How far below its floor a probe ranks the true answers, as a share of the original's lead over it."""

    size: float
    low: float
    high: float
    reading: str
    layer: int

    @property
    def is_clear(self) -> bool:
        return self.low > 0


def _weaker_cells(scale: Scale, evidence: Float[np.ndarray, " cell"]) -> np.ndarray:
    """At each layer, the one of `frozen` and `transfer` with less evidence.

    An imprint turns both. A trace that has moved can turn either, by the luck of its new directions.
    """
    signed = scale.cells.assign(evidence=evidence)[~scale.refit]
    return scale.cells.index.isin(signed.groupby("layer")["evidence"].idxmin())


def imprint_of(item_score: ItemScore, scale: Scale, whole: Scale, balanced: bool) -> Imprint:
    """`whole` has the original's lead. Unless the task is `balanced`, knowing nothing may score below guessing."""
    cells = _weaker_cells(scale, -item_score.lead.mean(-1))
    usual = np.zeros_like(item_score.graded) if item_score.elsewhere is None else item_score.elsewhere.graded
    others = [floor for floor in (*scale.floors, scale.original) if floor.graded.ndim > 1]
    lowest = np.min([floor.lead.mean(-1)[cells] for floor in others], axis=0).clip(max=0)
    bars = usual[cells] + (lowest if balanced else np.full_like(lowest, lowest.min()))[:, None]
    cross_fitted = scale.cells["cross_fitted"].to_numpy()[cells]
    below = margins(-item_score.graded[cells], -bars[None], scale.groups, cross_fitted, scale.confidence, scale.seed)
    size, low, high = np.clip(trace(below, whole.ceiling), 0, None).tolist()
    cell = scale.cells[cells].iloc[int(below.low.argmax())]
    return Imprint(size, low, high, cell["reading"], int(cell["layer"]))


def backwards(item_score: ItemScore, scale: Scale, whole: Scale) -> tuple[float, float]:
    """The trace that an imprint can account for, and its upper bound. The score is for picking the lowest candidate."""
    found = replace(scale, floors=scale.floors[:1]).margins(item_score)
    size, _, high = trace(found.part(_weaker_cells(scale, found.estimate)), whole.ceiling)
    return max(size, 0.0), max(high, 0.0)
