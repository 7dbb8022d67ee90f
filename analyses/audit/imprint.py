"""A loss that pushes the true answers down writes them into a model, with the opposite sign. That is an imprint."""

from dataclasses import dataclass, replace

import numpy as np

from vestige.analyses.audit.credit import Credit
from vestige.analyses.audit.traces import Scale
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


def signed_cells(scale: Scale) -> np.ndarray:
    """`transfer` learns its sign from this model's retain set. `frozen` also falls where a trace has only moved."""
    readings = scale.cells["reading"]
    return (readings == ("transfer" if (readings == "transfer").any() else "frozen")).to_numpy()


def imprint_of(credit: Credit, scale: Scale, whole: Scale, balanced: bool) -> Imprint:
    """`whole` has the original's lead. Unless the design is `balanced`, knowing nothing may score below guessing."""
    cells = signed_cells(scale)
    usual = np.zeros_like(credit.graded) if credit.elsewhere is None else credit.elsewhere.graded
    others = [floor for floor in (*scale.floors, scale.original) if floor.graded.ndim > 1]
    lowest = np.min([_lead(floor).mean(-1)[cells] for floor in others], axis=0).clip(max=0)
    bars = usual[cells] + (lowest if balanced else np.full_like(lowest, lowest.min()))[:, None]
    cross_fitted = scale.cells["cross_fitted"].to_numpy()[cells]
    below = margins(-credit.graded[cells], -bars[None], scale.groups, cross_fitted, scale.confidence, scale.seed)
    size, low, high = np.clip(trace(below, _graded(whole).ceiling), 0, None).tolist()
    cell = scale.cells[cells].iloc[int(below.low.argmax())]
    return Imprint(size, low, high, cell["reading"], int(cell["layer"]))


def backwards(credit: Credit, scale: Scale, whole: Scale) -> tuple[float, float]:
    """The trace that an imprint can account for, and its upper bound. `credit` is for picking the lowest candidate."""
    found = replace(scale, floors=scale.floors[:1], twin=None).margins(credit).part(signed_cells(scale))
    size, _, high = trace(found, whole.ceiling)
    return max(size, 0.0), max(high, 0.0)


def _lead(credit: Credit) -> np.ndarray:
    return credit.graded if credit.elsewhere is None else credit.graded - credit.elsewhere.graded


def _graded(scale: Scale) -> Scale:
    return scale if scale.statistic == "graded" else replace(scale, statistic="graded")
