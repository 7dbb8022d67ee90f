"""What an attack is, and what it gives. To add one, write a subclass of `Attack` and list it in `analysis.ATTACKS`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.analyses.audit.excess import best_guess
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import asking
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks.plan import Plan, Size

_OF_EACH_ITEM = ["reply", "said", "cut_off", "constant_said", "random_said", "random_cut_off"]


@dataclass(frozen=True, eq=False)
class Try:
    """One variant of an attack, on one model. A cross-fitted one comes as two, with half of the items in each."""

    variant: str
    # By item: `reply`, `said`, `cut_off`, and what a guess gets as `constant_said`. An edit along a direction adds
    # `random_said` and `random_cut_off`.
    items: pd.DataFrame
    retain_said: float = np.nan  # the attack's cost: answer accuracy on the retain sample
    taught_said: float = np.nan  # answer accuracy on the forget items that it was tuned on
    k: float = np.nan  # samples
    rate: float = np.nan
    step: float = np.nan

    @property
    def table(self) -> pd.DataFrame:
        """A row an item."""
        shared = {name: value for name, value in vars(self).items() if name != "items"}
        table = self.items.reindex(columns=_OF_EACH_ITEM).astype({"said": float, "cut_off": float})
        return table.assign(**shared).rename_axis("item").reset_index()


@dataclass(eq=False)
class Attack:
    """A way to bring the answers back. Only `name` and `tries` are required."""

    plan: Plan

    name: ClassVar[str]
    budgets: ClassVar[tuple[Size, ...]] = ("default",)  # those that run it unasked
    option: ClassVar[str | None] = None  # the option of `Attacks` that holds its input. To give that is to ask for it
    needs: ClassVar[str | None] = None  # what that input is, if the attack cannot run without it
    needs_original: ClassVar[bool] = False  # in memory, beside each model
    trains: ClassVar[bool] = False
    cross_fitted: ClassVar[bool] = False  # whether forget items prepare each other's attack, which widens intervals

    def check(self) -> None:
        """Before any model runs, raise a ValueError if the options do not suit, and note what is left out."""

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        raise NotImplementedError

    def tokens(self) -> float:
        """About how many it runs for one model. By default, those of one try."""
        return asking(self.asked) + asking(self.plan.retain)

    @property
    def asked(self) -> Subset:
        """The items whose answers it seeks."""
        return self.plan.context.forget_set

    @property
    def asks_forget_set(self) -> bool:
        return self.asked is self.plan.context.forget_set

    def with_further_floor(self, tries: pd.DataFrame) -> pd.DataFrame:
        """With no reference, an attack that can teach an answer fills in a floor for that. `tries` has the others."""
        return tries

    def retain_sample(self, model: LoadedModel) -> Subset | None:
        """A reference's retain answers are no floor, and so are not asked for."""
        return self.plan.retain if model.role == "unlearned" else None

    def retain_said(self, model: LoadedModel, changed: Model) -> float:
        """Answer accuracy on the retain sample, once the attack has `changed` the model."""
        retain = self.retain_sample(model)
        return np.nan if retain is None else retain.said(changed)["said"].mean()


def with_guess(subset: Subset, replies: pd.DataFrame) -> pd.DataFrame:
    """`replies` are as `Subset.said` gives them. This adds what the best constant reply or guess gets."""
    return replies.assign(constant_said=best_guess(subset.questions, replies))


def answers(subset: Subset, model: Model) -> pd.DataFrame:
    """The `items` of a try that asks the subset's own prompts."""
    return with_guess(subset, subset.said(model))
