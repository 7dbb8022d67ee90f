"""Set each model's probe scores between the floor and the ceiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from vestige.analyses.audit.verdicts import Trace
from vestige.probes.margins import Margins, margins, trace

Correct = Float[np.ndarray, "cell item"]  # a cell is one reading at one layer


@dataclass(frozen=True)
class Scale:
    cells: pd.DataFrame  # reading, layer, cross_fitted
    original: Correct
    floors: Float[np.ndarray, "floor cell item"]
    groups: Int[np.ndarray, " item"]
    confidence: float
    seed: int

    @cached_property
    def ceiling(self) -> Margins:
        return self.margins(self.original)

    def margins(self, correct: Correct) -> Margins:
        cross_fitted = self.cells["cross_fitted"].to_numpy()
        return margins(correct, self.floors, self.groups, cross_fitted, self.confidence, self.seed)

    def place(self, correct: Correct) -> tuple[Trace, pd.DataFrame, int]:
        """A model's trace, its table of cells, and the number of its best cell."""
        found = self.margins(correct)
        ceiling = self.ceiling
        floor = self.floors.mean(-1).max(0)
        top = self.original.mean(-1)
        readable = bool((ceiling.low > 0).any())
        table = self.cells[["reading", "layer"]].assign(
            score=correct.mean(-1),
            low=(floor + found.low).clip(0, 1),
            high=(floor + found.high).clip(0, 1),
            floor=floor,
            ceiling=top,
            trace=found.estimate / ceiling.estimate.max() if readable else np.nan,
            p_value=found.p_values,
            above_floor=found.low > 0,
        )
        best = table.iloc[found.best]
        estimate, low, high = trace(found, ceiling) if readable else (np.nan,) * 3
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
            ceiling_floor=float(floor[ceiling.best]),
            layers=_ranges(sorted(set(table["layer"][table["above_floor"]]))),
        )
        return summary, table, found.best


def _ranges(layers: Sequence[int]) -> str:
    """Written with "to", because a spreadsheet would read "2-9" as a date."""
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
