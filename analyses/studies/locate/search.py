"""The state of one model's search, which each view adds to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.analyses.causal.restoring import Scale
from vestige.analyses.run.context import Context
from vestige.analyses.studies.locate.rows import Row

RANDOM_SITES = "random sites"


@dataclass
class Located:
    """All that is kept of the search, as plain data for the store."""

    stage: dict[str, Any]  # the fields of a `Stage`
    floor_from: str
    measure: str = ""
    said_before: float = np.nan
    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    notes: list[str] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)  # of either half's smallest set
    changed_parts: int = 0
    beats_random: bool = False  # whether the smallest sets clearly restore more than random ones
    hands_over: bool = False  # whether they may do as much for the reference
    frees: bool = False  # whether some part clearly does more for the model than for the reference
    ranked_sites: int = 0  # by attribution


@dataclass(frozen=True, eq=False)
class Treated:
    """A model that is given the original's weights or activations, and the scale from it to the original."""

    model: Model
    original: Model
    scale: Scale


@dataclass(eq=False)
class Search:
    """The `reference`, if there is one that can serve as a control, gets the same treatments as the model."""

    context: Context
    controls: int
    treated: Treated
    reference: Treated | None
    located: Located
    rows: list[Row] = field(default_factory=list)
    reference_rows: list[Row] = field(default_factory=list)

    def add_fixed_reference_rows(self, view: str, rows_of: Callable[[Treated], Iterable[Row]]) -> None:
        """The reference's rows for sites that are the same for every model are worked out once."""
        reference = self.reference
        if reference is not None:
            key = (reference.scale.items, view, reference.scale.measure)
            self.reference_rows += self.context.once(key, lambda: list(rows_of(reference)))
