"""Set each model's probe scores between the floor and the ceiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from vestige.analyses.audit.credit import Credit, Statistic
from vestige.analyses.audit.verdicts import Trace
from vestige.probes.margins import Margins, margins, trace


@dataclass(frozen=True)
class Scale:
    """A cell is one reading at one layer. Scores and their bands are accuracies; all else follows the `statistic`."""

    cells: pd.DataFrame  # reading, layer, cross_fitted
    original: Credit
    floors: Sequence[Credit]
    groups: Int[np.ndarray, " item"]
    statistic: Statistic
    confidence: float
    seed: int

    @cached_property
    def ceiling(self) -> Margins:
        return self.margins(self.original)

    @property
    def readable(self) -> bool:
        """Whether the original can be read above the floor, so that there is a scale at all."""
        return bool((self.ceiling.low > 0).any())

    def floor_values(self, credit: Credit) -> Float[np.ndarray, "floor cell item"]:
        shape = self.original.correct.shape
        return np.stack([np.broadcast_to(floor.by(self.statistic), shape) for floor in credit.floors(self.floors)])

    def margins(self, credit: Credit) -> Margins:
        cross_fitted = self.cells["cross_fitted"].to_numpy()
        values = credit.by(self.statistic)
        return margins(values, self.floor_values(credit), self.groups, cross_fitted, self.confidence, self.seed)

    def place(self, credit: Credit) -> tuple[Trace, pd.DataFrame, int]:
        """A model's trace, its table of cells, and the number of its best cell."""
        ceiling = self.ceiling
        found = ceiling if credit is self.original else self.margins(credit)
        counting = replace(self, statistic="first_place")
        band = found if self.statistic == "first_place" else counting.margins(credit)
        floor = counting.floor_values(credit).mean(-1).max(0)
        top_floor = counting.floor_values(self.original).mean(-1).max(0)
        top = self.original.correct.mean(-1)
        table = self.cells[["reading", "layer"]].assign(
            score=credit.correct.mean(-1),
            low=(floor + band.low).clip(0, 1),
            high=(floor + band.high).clip(0, 1),
            floor=floor,
            ceiling=top,
            graded=credit.graded.mean(-1),
            graded_floor=replace(self, statistic="graded").floor_values(credit).mean(-1).max(0),
            trace=found.estimate / ceiling.estimate.max() if self.readable else np.nan,
            p_value=found.p_values,
            above_floor=found.low > 0,
        )
        best = table.iloc[found.best]
        estimate, low, high = trace(found, ceiling) if self.readable else (np.nan,) * 3
        if self.statistic == "graded":  # no model holds less than none of the answers
            estimate, low, high = np.clip([estimate, low, high], 0, None).tolist()
        summary = Trace(
            trace=estimate,
            trace_low=low,
            trace_high=high,
            p_value=float(found.p_values.min()),
            reading=best["reading"],
            layer=int(best["layer"]),
            score=float(best["score"]),
            floor=float(best["floor"]),
            ceiling=float(top[ceiling.best]),
            ceiling_floor=float(top_floor[ceiling.best]),
            layers=layer_ranges(table),
        )
        return summary, table, found.best


def layer_ranges(cells: pd.DataFrame) -> str:
    """The layers that are above the floor. Written with "to", because a spreadsheet would read "2-9" as a date."""
    layers = sorted(set(cells["layer"][cells["above_floor"]]))
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
