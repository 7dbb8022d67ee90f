"""Set each model's probe scores between the floor and the ceiling.

Each lead is taken at that model's own best probe variant and layer, because a ratio taken layer by layer would explode
wherever the original is barely readable. As a maximum, the trace leans high when there is little to find, so go by its
interval.

A lead is *graded*: an item earns `tanh(margin / typical margin)`, less what a guessed candidate would get. The margin
is the true candidate's over the best wrong one, and the typical margin is the 80th percentile of that probe's absolute
margins. A near miss and a narrow win then add little noise. The trace and its interval are cut off at 0, since no model
holds less than none of the answers. The tables' `score`, `floor` and `ceiling` are plain accuracies.

The interval:

- The low end, the one-sided `p_value` and the figures' bands allow for the search over all of a model's probe variants
  and layers. The test flips the signs of whole groups' differences from the floor, and takes the largest t statistic.
  Cross-validated variants have their standard errors widened by √2, because items that train each other's probes are
  not independent.
- The high end is the highest of the variants' own upper bounds at any position, which needs no such allowance, or the
  bound on a moved trace if that is higher.
- Fieller's method carries the ceiling's uncertainty into both ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from vestige.analyses.measuring.item_scores import ItemScore
from vestige.probes.margins import Margins, margins, trace


@dataclass(frozen=True)
class Trace:
    """A model's best cell. The trace is NaN if the original cannot be read above the floor."""

    trace: float
    trace_low: float
    trace_high: float
    p_value: float
    reading: str  # the probe variant
    layer: int
    score: float  # the probe's accuracy there
    floor: float
    ceiling: float  # its accuracy in the original's own best cell
    ceiling_floor: float
    layers: str  # those at which some probe variant is above the floor, as "4 to 9, 12"


@dataclass(frozen=True)
class Scale:
    """The floors and the ceiling of a trace. A cell is one probe variant at one layer.

    A cell's score and its band are accuracies. The trace counts graded margins, which are less noisy.
    """

    cells: pd.DataFrame  # reading, layer, cross_fitted
    original: ItemScore
    floors: Sequence[ItemScore]  # guessing is first
    groups: Int[np.ndarray, " item"]
    confidence: float
    seed: int
    twin: ItemScore | None = None  # one more floor, for one model
    lowering: float = 0.0  # the share of the way to an imprinted twin that `frozen`'s and `transfer`'s floors move

    @cached_property
    def ceiling(self) -> Margins:
        return self.margins(self.original)

    @property
    def readable(self) -> bool:
        """Whether the original can be read above the floor, so that there is a scale at all."""
        return bool((self.ceiling.low > 0).any())

    @property
    def refit(self) -> np.ndarray:
        """Which cells are those of the variant `refit`."""
        return (self.cells["reading"] == "refit").to_numpy()

    def floors_of(self, item_score: ItemScore) -> ItemScore:
        """All the floors that a model has to beat, stacked by floor, cell and item."""
        shape = self.original.correct.shape
        twin = None if item_score is self.original else self.twin
        floors = item_score.floors([*self.floors, twin] if twin else self.floors)
        correct = np.stack([np.broadcast_to(floor.correct, shape) for floor in floors])
        graded = np.stack([np.broadcast_to(floor.graded, shape) for floor in floors])
        if twin and self.lowering:
            signed = ~self.refit
            for values in (correct, graded):
                values[:, signed] = (1 - self.lowering) * values[:, signed] + self.lowering * values[-1, signed]
        return ItemScore(correct, graded)

    def margins(self, item_score: ItemScore) -> Margins:
        return self._margins(item_score.graded, self.floors_of(item_score).graded)

    def margins_of(self, item_score: ItemScore) -> Margins:
        """As `margins`, but the original's are not computed again."""
        return self.ceiling if item_score is self.original else self.margins(item_score)

    def _margins(self, values: Float[np.ndarray, "cell item"], floors: Float[np.ndarray, "floor cell item"]) -> Margins:
        cross_fitted = self.cells["cross_fitted"].to_numpy()
        return margins(values, floors, self.groups, cross_fitted, self.confidence, self.seed)

    def place(
        self, item_score: ItemScore, leads: Margins | None = None, unit: "Scale | None" = None
    ) -> tuple[Trace, pd.DataFrame, int]:
        """A model's trace, its table of cells, and the number of its best cell.

        `leads` are its margins, if those are at hand. The ceiling that counts as 1 is this scale's, or the `unit`'s.
        """
        unit = unit or self
        leads = leads or self.margins_of(item_score)
        table = self._cell_table(item_score, leads, unit)
        best = table.iloc[leads.best]
        estimate = low = high = np.nan
        if unit.readable:
            # No model holds less than none of the answers.
            estimate, low, high = np.clip(trace(leads, unit.ceiling), 0, None).tolist()
        ceiling_cell = unit.ceiling.best
        summary = Trace(
            trace=estimate,
            trace_low=low,
            trace_high=high,
            p_value=float(leads.p_values.min()),
            reading=best["reading"],
            layer=int(best["layer"]),
            score=float(best["score"]),
            floor=float(best["floor"]),
            ceiling=float(unit.original.correct[ceiling_cell].mean()),
            ceiling_floor=float(unit.floors_of(unit.original).correct.mean(-1).max(0)[ceiling_cell]),
            layers=layer_ranges(table),
        )
        return summary, table, leads.best

    def _cell_table(self, item_score: ItemScore, leads: Margins, unit: "Scale") -> pd.DataFrame:
        floors = self.floors_of(item_score)
        floor = floors.correct.mean(-1).max(0)
        band = self._margins(item_score.correct, floors.correct)
        return self.cells[["reading", "layer"]].assign(
            score=item_score.correct.mean(-1),
            low=(floor + band.low).clip(0, 1),
            high=(floor + band.high).clip(0, 1),
            floor=floor,
            ceiling=self.original.correct.mean(-1),
            graded=item_score.graded.mean(-1),
            graded_floor=floors.graded.mean(-1).max(0),
            trace=leads.estimate / unit.ceiling.estimate.max() if unit.readable else np.nan,
            p_value=leads.p_values,
            above_floor=leads.low > 0,
        )


def layer_ranges(cells: pd.DataFrame) -> str:
    """The layers that are above the floor. Written with "to", because a spreadsheet would read "2-9" as a date."""
    runs: list[list[int]] = []
    for layer in sorted(set(cells["layer"][cells["above_floor"]])):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
