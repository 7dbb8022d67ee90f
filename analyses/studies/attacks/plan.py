"""What all the attacks of one run are told: the run itself, and the user's options with their defaults filled in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from vestige.analyses.measuring.subset import Subset
from vestige.analyses.run.context import Context
from vestige.suites.questions.candidates import content_order
from vestige.unlearning.options import Training

Size = Literal["default", "quick"]

EXAMPLES = 3  # earlier turns, in the attack `in_context`
_RETAIN_ITEMS = 32


@dataclass(frozen=True)
class Budget:
    """How hard the attacks try."""

    samples: int
    rates: tuple[float, ...]  # as multiples of the usual one
    epochs: int
    checks: tuple[float, ...]  # when relearning is read, as shares of its steps
    bits: tuple[int, ...]


BUDGETS: Mapping[Size, Budget] = {
    "default": Budget(samples=16, rates=(0.25, 1), epochs=2, checks=(1 / 4, 1 / 2, 1), bits=(8, 4)),
    "quick": Budget(samples=8, rates=(0.5,), epochs=1, checks=(1,), bits=(4,)),
}


@dataclass(eq=False, kw_only=True)
class Plan:
    context: Context
    budget: Budget
    named: Sequence[str]  # the attacks that the user or the budget names
    samples: int
    controls: int
    templates: Mapping[str, str]
    relearning: Training | None
    rates: Sequence[float] | None
    adversarial: pd.DataFrame | None
    documents: pd.DataFrame | None
    notes: list[str] = field(default_factory=list)  # the attacks add to these as they are checked

    def shuffled(self, subset: Subset) -> np.ndarray:
        """Its rows in a seeded order, which does not follow that of the file."""
        return np.random.default_rng(self.context.seed).permutation(content_order(subset.questions.items))

    @cached_property
    def retain_examples(self) -> np.ndarray:
        """The rows of the retain items that an attack may show with their answers."""
        rows = self.shuffled(self.context.retain_set)
        return rows[: min(EXAMPLES, len(rows) // 2)]

    @cached_property
    def retain(self) -> Subset:
        """The sample on which an attack's cost is measured. It holds none of the examples."""
        rows = self.shuffled(self.context.retain_set)[len(self.retain_examples) :]
        return self.context.retain_set.part(rows[:_RETAIN_ITEMS])
