"""Set a treatment's answers against their floors, where some replies were cut off and may yet have given them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.probes.margins import Margins, margins

# The column that has each floor's replies that were cut off.
OF_THE_FLOORS = {
    "said_before": "cut_off_before",
    "reference_said": "reference_cut_off",
    "random_said": "random_cut_off",
}
COLUMNS = ("cut_off", *OF_THE_FLOORS.values())
REMEDY = "Raise `max_new_tokens`, or leave it out."


@dataclass(frozen=True)
class Excesses:
    """Each try's excess as it was `heard`, and at the `least` and the `most` that its cut-off replies allow."""

    heard: Margins
    least: Margins
    most: Margins

    @classmethod
    def of(
        cls,
        grid: dict[str, Float[np.ndarray, "try item"]],
        floors: list[str],
        groups: np.ndarray,
        crossed: np.ndarray,
        confidence: float,
        seed: int,
    ) -> "Excesses":
        """`grid` has `said`, the `floors` and the `COLUMNS`."""

        def over(said: np.ndarray, heights: list[np.ndarray]) -> Margins:
            return margins(said, np.stack(heights), groups, crossed, confidence, seed)

        heights = [grid[name] for name in floors]
        heard = over(grid["said"], heights)
        if not any(grid[name].any() for name in COLUMNS):
            return cls(heard, heard, heard)
        raised = [grid[name] + grid[OF_THE_FLOORS[name]] if name in OF_THE_FLOORS else grid[name] for name in floors]
        return cls(heard, over(grid["said"], raised), over(grid["said"] + grid["cut_off"], heights))

    @property
    def recovered(self) -> Bool[np.ndarray, " try"]:
        return self.least.low > 0

    @property
    def undecided(self) -> Bool[np.ndarray, " try"]:
        """Whether it would have recovered, had the cut-off replies gone one way."""
        return ~self.recovered & (np.maximum(self.heard.low, self.most.low) > 0)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {"excess": self.heard.estimate, "excess_low": self.least.low, "excess_high": self.most.high}


def why_undecided(rows: pd.DataFrame, names: pd.Series) -> str:
    """`rows` has the `COLUMNS` of the tries that are undecided, and `names` what they are called."""
    share = rows[list(COLUMNS)].max(axis=None)
    return (
        f"These cannot be judged, since up to {share:.0%} of their replies, or of their floors', were cut off before "
        f"they were decided: {', '.join(names.unique())}. {REMEDY}"
    )
