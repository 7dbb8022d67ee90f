"""A loss that pushes the true answers down writes them into a model, with the opposite sign. That is an imprint.

`refit` reads an imprint as it would a trace. `frozen` and `transfer` bring their own sign, and both fall below the
floor. A trace that has only moved can turn one of them by luck, so at each layer the weaker of the two counts. The
column `imprint` is its depth, as a share of the original's lead.

The verdict follows from what the probes show.

- `frozen` or `transfer` is above the floor: `hidden`.
- Only `refit` is, by more than an imprint accounts for. That is what the other two read by picking the lowest
  candidate, doubled if the imprint is significant: `hidden`.
- The imprint is significant, and accounts for all that `refit` reads: `imprinted`.
- Only `refit` is above the floor, and an imprint may or may not account for it: `inconclusive`.

A twin is a never-taught model that was unlearned in the same way. It is one more floor for its own model. If the
twin is imprinted, it is the only floor of `frozen` and `transfer`. An imprint's depth varies between runs, so a model
is `hidden` only if it also beats a floor that is lowered just halfway to its twin. Between the two, it is
`inconclusive`. A model that can be read, but no better than its twin, is `imprinted`. A method's seeds share one twin
or have a list of them, and a run's checkpoints are paired by step. If every model has a twin, the audit needs no other
reference. Further analyses do not use twins.
"""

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

    An imprint turns both. A trace that has moved can turn either, if its new directions happen to point that way.
    """
    signed = scale.cells.assign(evidence=evidence)[~scale.refit]
    return scale.cells.index.isin(signed.groupby("layer")["evidence"].idxmin())


def imprint_of(item_score: ItemScore, scale: Scale, unit: Scale, balanced: bool) -> Imprint:
    """A model's imprint, as a share of the original's lead on the `unit` scale.

    Unless the design is `balanced`, a model that knows nothing may score below guessing at any layer.
    """
    cells = _weaker_cells(scale, -item_score.lead.mean(-1))
    # To count, the model must lie lower than the original and every probed floor do.
    probed = [floor for floor in (*scale.floors, scale.original) if floor.graded.ndim > 1]
    lowest_lead = np.min([floor.lead.mean(-1)[cells] for floor in probed], axis=0).clip(max=0)
    if not balanced:
        lowest_lead = np.full_like(lowest_lead, lowest_lead.min())
    no_lead = np.zeros_like(item_score.graded) if item_score.elsewhere is None else item_score.elsewhere.graded
    floor = no_lead[cells] + lowest_lead[:, None]

    cross_fitted = scale.cells["cross_fitted"].to_numpy()[cells]
    below = margins(-item_score.graded[cells], -floor[None], scale.groups, cross_fitted, scale.confidence, scale.seed)
    size, low, high = np.clip(trace(below, unit.ceiling), 0, None).tolist()
    clearest = scale.cells[cells].iloc[int(below.low.argmax())]
    return Imprint(size, low, high, clearest["reading"], int(clearest["layer"]))


def reversed_trace(negated: ItemScore, scale: Scale, unit: Scale) -> tuple[float, float]:
    """The trace of probes that pick the lowest candidate, and its upper bound. `negated` is what such probes earn."""
    over_guessing = replace(scale, floors=scale.floors[:1]).margins(negated)
    cells = _weaker_cells(scale, over_guessing.estimate)
    size, _, high = trace(over_guessing.part(cells), unit.ceiling)
    return max(size, 0.0), max(high, 0.0)
