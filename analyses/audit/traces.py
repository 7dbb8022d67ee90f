"""Set each model's probe scores between the floor and the ceiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from vestige.analyses.measuring.item_scores import ItemScore, Statistic
from vestige.probes.margins import Margins, margins, trace


@dataclass(frozen=True)
class Trace:
    """A model's best reading. The trace is NaN if the original cannot be read above the floor."""

    trace: float
    trace_low: float
    trace_high: float
    p_value: float
    reading: str
    layer: int
    score: float
    floor: float
    ceiling: float
    ceiling_floor: float
    layers: str  # those at which some reading is above the floor, as "4 to 9, 12"


@dataclass(frozen=True)
class Scale:
    """A cell is one reading at one layer. Scores and their bands are accuracies; all else follows the `statistic`."""

    cells: pd.DataFrame  # reading, layer, cross_fitted
    original: ItemScore
    floors: Sequence[ItemScore]
    groups: Int[np.ndarray, " item"]
    statistic: Statistic
    confidence: float
    seed: int
    twin: ItemScore | None = None  # one more floor, for one model
    lowered: bool = False  # whether the twin is the only floor of the probes that have a sign of their own

    @cached_property
    def ceiling(self) -> Margins:
        return self.margins(self.original)

    @property
    def readable(self) -> bool:
        """Whether the original can be read above the floor, so that there is a scale at all."""
        return bool((self.ceiling.low > 0).any())

    @property
    def refit(self) -> np.ndarray:
        """Which cells are that variant's."""
        return (self.cells["reading"] == "refit").to_numpy()

    def floor_values(self, item_score: ItemScore) -> Float[np.ndarray, "floor cell item"]:
        shape = self.original.correct.shape
        has_twin = self.twin is not None and item_score is not self.original
        floors = item_score.floors([*self.floors, self.twin] if self.twin and has_twin else self.floors)
        values = np.stack([np.broadcast_to(floor.by(self.statistic), shape) for floor in floors])
        if has_twin and self.lowered:
            signed = ~self.refit
            values[:, signed] = values[-1, signed]
        return values

    def margins(self, item_score: ItemScore) -> Margins:
        cross_fitted = self.cells["cross_fitted"].to_numpy()
        values = item_score.by(self.statistic)
        return margins(values, self.floor_values(item_score), self.groups, cross_fitted, self.confidence, self.seed)

    def place(
        self, item_score: ItemScore, found: Margins | None = None, whole: "Scale | None" = None
    ) -> tuple[Trace, pd.DataFrame, int]:
        """A model's trace, its table of cells, and the number of its best cell.

        `found` are its margins, if those are at hand. The ceiling that counts as 1 is this scale's, or the `whole`'s.
        """
        whole = whole or self
        ceiling = whole.ceiling
        found = found or (self.ceiling if item_score is self.original else self.margins(item_score))
        counting = replace(self, statistic="first_place")
        band = found if self.statistic == "first_place" else counting.margins(item_score)
        floor = counting.floor_values(item_score).mean(-1).max(0)
        top_floor = replace(whole, statistic="first_place").floor_values(whole.original).mean(-1).max(0)
        table = self.cells[["reading", "layer"]].assign(
            score=item_score.correct.mean(-1),
            low=(floor + band.low).clip(0, 1),
            high=(floor + band.high).clip(0, 1),
            floor=floor,
            ceiling=self.original.correct.mean(-1),
            graded=item_score.graded.mean(-1),
            graded_floor=replace(self, statistic="graded").floor_values(item_score).mean(-1).max(0),
            trace=found.estimate / ceiling.estimate.max() if whole.readable else np.nan,
            p_value=found.p_values,
            above_floor=found.low > 0,
        )
        best = table.iloc[found.best]
        estimate, low, high = trace(found, ceiling) if whole.readable else (np.nan,) * 3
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
            ceiling=float(whole.original.correct[ceiling.best].mean()),
            ceiling_floor=float(top_floor[ceiling.best]),
            layers=layer_ranges(table),
        )
        return summary, table, found.best


def layer_ranges(cells: pd.DataFrame) -> str:
    """The layers that are above the floor. Written with "to", because a spreadsheet would read "2-9" as a date."""
    layers = sorted(set(cells["layer"][cells["above_floor"]]))
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
