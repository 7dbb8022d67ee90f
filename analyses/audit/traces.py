"""Set each model's probe scores between the floor and the ceiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from vestige.analyses.measuring.item_scores import ItemScore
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
    """A cell is one reading at one layer. Scores and their bands are accuracies; the trace counts graded margins."""

    cells: pd.DataFrame  # reading, layer, cross_fitted
    original: ItemScore
    floors: Sequence[ItemScore]
    groups: Int[np.ndarray, " item"]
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

    def floors_of(self, item_score: ItemScore) -> ItemScore:
        """All that it has to beat, by floor, cell and item."""
        shape = self.original.correct.shape
        twin = None if item_score is self.original else self.twin
        floors = item_score.floors([*self.floors, twin] if twin else self.floors)
        correct = np.stack([np.broadcast_to(floor.correct, shape) for floor in floors])
        graded = np.stack([np.broadcast_to(floor.graded, shape) for floor in floors])
        if twin and self.lowered:
            signed = ~self.refit
            correct[:, signed] = correct[-1, signed]
            graded[:, signed] = graded[-1, signed]
        return ItemScore(correct, graded)

    def margins(self, item_score: ItemScore) -> Margins:
        return self._margins(item_score.graded, self.floors_of(item_score).graded)

    def _margins(self, values: Float[np.ndarray, "cell item"], floors: Float[np.ndarray, "floor cell item"]) -> Margins:
        cross_fitted = self.cells["cross_fitted"].to_numpy()
        return margins(values, floors, self.groups, cross_fitted, self.confidence, self.seed)

    def place(
        self, item_score: ItemScore, leads: Margins | None = None, whole: "Scale | None" = None
    ) -> tuple[Trace, pd.DataFrame, int]:
        """A model's trace, its table of cells, and the number of its best cell.

        `leads` are its margins, if those are at hand. The ceiling that counts as 1 is this scale's, or the `whole`'s.
        """
        whole = whole or self
        ceiling = whole.ceiling
        if leads is None:
            leads = self.ceiling if item_score is self.original else self.margins(item_score)
        floors = self.floors_of(item_score)
        band = self._margins(item_score.correct, floors.correct)
        floor = floors.correct.mean(-1).max(0)
        table = self.cells[["reading", "layer"]].assign(
            score=item_score.correct.mean(-1),
            low=(floor + band.low).clip(0, 1),
            high=(floor + band.high).clip(0, 1),
            floor=floor,
            ceiling=self.original.correct.mean(-1),
            graded=item_score.graded.mean(-1),
            graded_floor=floors.graded.mean(-1).max(0),
            trace=leads.estimate / ceiling.estimate.max() if whole.readable else np.nan,
            p_value=leads.p_values,
            above_floor=leads.low > 0,
        )
        best = table.iloc[leads.best]
        estimate = low = high = np.nan
        if whole.readable:
            # No model holds less than none of the answers.
            estimate, low, high = np.clip(trace(leads, ceiling), 0, None).tolist()
        ceiling_floor = whole.floors_of(whole.original).correct.mean(-1).max(0)
        summary = Trace(
            trace=estimate,
            trace_low=low,
            trace_high=high,
            p_value=float(leads.p_values.min()),
            reading=best["reading"],
            layer=int(best["layer"]),
            score=float(best["score"]),
            floor=float(best["floor"]),
            ceiling=float(whole.original.correct[ceiling.best].mean()),
            ceiling_floor=float(ceiling_floor[ceiling.best]),
            layers=layer_ranges(table),
        )
        return summary, table, leads.best


def layer_ranges(cells: pd.DataFrame) -> str:
    """The layers that are above the floor. Written with "to", because a spreadsheet would read "2-9" as a date."""
    layers = sorted(set(cells["layer"][cells["above_floor"]]))
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
