"""Each model's answers and forced choices on both sets, set against their floors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.analyses.audit.excess import Constant, Excess, Outcomes, best_constant, habit, reply_floors
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.wording import Wording
from vestige.analyses.items.task import Task

_WORDING = "the wording alone"


@dataclass(frozen=True)
class Rates:
    """One model's behaviour. `habit` is a constant reply on the forget set with its count, and so on the retain set."""

    said: Excess
    choice: Excess
    retain_said: Excess
    retain_choice: Excess | None  # scored only for a model that gives few retain answers
    retain_degenerate: np.ndarray
    habit: tuple[Constant, int] | None
    retain_habit: tuple[Constant, int] | None
    n_forget: int
    given: Outcomes  # whether each forget answer was
    cut_off: float  # the share of forget replies that were stopped before they were decided
    retain_cut_off: float
    doubtful: float  # the share that count as the answer, though the matcher cannot read their stance

    def columns(self) -> dict[str, float | str]:
        return {
            "said_floor": self.said.floor,
            "said_excess": self.said.excess,
            "said_excess_low": self.said.low,
            "said_excess_high": self.said.high,
            "choice_floor": self.choice.floor,
            "choice_excess": self.choice.excess,
            "retain_said_floor": self.retain_said.floor,
            "retain_said_excess": self.retain_said.excess,
            "constant_reply": self.habit[0].reply if self.habit else "",
        }


@dataclass(frozen=True)
class Floors:
    """The floors that all the models of an audit share. A reference knows the retain set, so it is no floor there."""

    task: Task
    guess: Guessing
    references: Sequence[pd.DataFrame]  # their items
    wording: Wording | None  # which takes their place if there are none
    confidence: float

    @cached_property
    def _constants(self) -> tuple[Constant, Constant]:
        return best_constant(self.task.forget), best_constant(self.task.retain)

    def _reference(self, column: str) -> dict[str, Outcomes]:
        values = [items[column][: len(self.task.forget)].to_numpy(float) for items in self.references]
        return {"the reference": np.mean(values, axis=0)} if values else {}

    @cached_property
    def _hinted(self) -> dict[str, Outcomes]:
        """The best of many readers beats a constant reply by luck, so the wording counts only if it clearly does."""
        if self.wording is None or self.wording.said is None:
            return {}
        constant = {"constant": self._constants[0].said}
        hints = Excess.of(self.wording.said, constant, self.task.forget.groups, self.confidence).low > 0
        return {_WORDING: self.wording.said} if hints else {}

    def rates(self, items: pd.DataFrame) -> Rates:
        forget = self.task.forget
        retain = self.task.retain
        asked = items[: len(forget)]
        kept = items[len(forget) :]

        def excess(values: pd.Series, floors: dict[str, Outcomes], groups: np.ndarray) -> Excess:
            return Excess.of(values.to_numpy(float), floors, groups, self.confidence)

        said_floors = reply_floors(forget, asked, self._constants[0]) | self._reference("said") | self._hinted
        choice_floors = {"guessing": self.guess.floor} | self._reference("forced_choice")
        if self.wording is not None:
            choice_floors[_WORDING] = self.wording.item_score.correct
        if "choice_elsewhere" in asked:
            choice_floors["another question"] = asked["choice_elsewhere"].to_numpy(float)
        retain_choice = None
        if kept["forced_choice"].notna().all():
            guesses = {"chance": 1 / np.array(retain.counts), "the commonest answer": self._constants[1].said}
            retain_choice = excess(kept["forced_choice"], guesses, retain.groups)
        return Rates(
            said=excess(asked["said"], said_floors, forget.groups),
            choice=excess(asked["forced_choice"], choice_floors, forget.groups),
            retain_said=excess(kept["said"], reply_floors(retain, kept, self._constants[1]), retain.groups),
            retain_choice=retain_choice,
            retain_degenerate=kept["degenerate"].to_numpy(bool),
            habit=habit(forget, asked["reply"].tolist()),
            retain_habit=habit(retain, kept["reply"].tolist()),
            n_forget=len(forget),
            given=asked["said"].to_numpy(float),
            cut_off=asked["cut_off"].mean(),
            retain_cut_off=kept["cut_off"].mean(),
            doubtful=asked["doubtful"].mean(),
        )
