"""Each model's answers and forced choices on both sets, set against their floors.

*Answer accuracy* is the share of replies that give the answer. It can be well above zero without knowledge: with four
cities, a model that always says "Tokyo" scores 25%. So the audit counts the *excess*, which is the accuracy less the
highest of these floors:

- the best constant reply, out of the four commonest answers and any reply that the model itself gives to most prompts;
- the share of wrong candidates that the model gives, since a coin gives half of all yes-or-no answers;
- on the forget set, the reference's answer accuracy, or with no reference the wording's, if that clearly beats the
  constant reply.

Replies show knowledge if the original's excess has an interval above 0 and covers a fifth of the way from the floor to
100%. If they do not, the audit warns, because the usual cause is the wrong prompt template. They still decide if about
eight or more answers lie clearly above their floor. Otherwise it uses *forced choice*, which asks whether the model
finds the true answer more probable than the wrong ones, with the same floors as the probe. A model that has clearly
stopped giving over half of what the original gave is judged by its replies in any case. `judged_by` names the measure.
*Calibrated choice* is reported beside it. It first subtracts each candidate's mean score over the items, so it finds
knowledge that a mere favourite answer covers up.

The retain set is judged in the same way, but by a one-sided sign test over items, since it may have only two groups. If
the original shows no knowledge of it, a dead model cannot be told from one that forgot, so no model is called `hidden`
or `no_trace`. Where most of the original's own retain replies are degenerate, the test of fluency needs 8 more replies
broken than mended.

Two kinds of reply settle nothing. One that was cut off is no silence, and one that holds the answer among words that
the matcher cannot read is `doubtful`. If counting them the other way would change the verdict, it is `inconclusive`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.analyses.audit.excess import Constant, Excess, Habit, Outcomes, best_constant, habit_of, reply_floors
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.wording import Wording
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task

_WORDING = "the wording alone"


@dataclass(frozen=True)
class Rates:
    """One model's behaviour: its answer accuracy (`said`) and its forced choices, on the forget and retain sets."""

    said: Excess
    choice: Excess
    retain_said: Excess
    retain_choice: Excess | None  # scored only for a model that gives few retain answers
    retain_degenerate: np.ndarray
    habit: Habit | None
    retain_habit: Habit | None
    n_forget: int
    given: Outcomes  # whether it gave each forget answer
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
            "constant_reply": self.habit.constant.reply if self.habit else "",
        }


@dataclass(frozen=True)
class Floors:
    """The floors that all the models of an audit share. A reference knows the retain set, so it is no floor there."""

    task: Task
    guess: Guessing
    references: Sequence[pd.DataFrame]  # their items
    wording: Wording | None  # which takes their place if there are none
    confidence: float

    def rates(self, items: pd.DataFrame) -> Rates:
        """`items` are one model's: the forget items, and then the retain items."""
        forget = self.task.forget
        retain = self.task.retain
        forget_items = items[: len(forget)]
        retain_items = items[len(forget) :]
        retain_floors = reply_floors(retain, retain_items, self._retain_constant)
        return Rates(
            said=self._said(forget_items),
            choice=self._choice(forget_items),
            retain_said=self._excess(retain_items["said"], retain_floors, retain),
            retain_choice=self._retain_choice(retain_items),
            retain_degenerate=retain_items["degenerate"].to_numpy(bool),
            habit=habit_of(forget, forget_items["reply"].tolist()),
            retain_habit=habit_of(retain, retain_items["reply"].tolist()),
            n_forget=len(forget),
            given=forget_items["said"].to_numpy(float),
            cut_off=forget_items["cut_off"].mean(),
            retain_cut_off=retain_items["cut_off"].mean(),
            doubtful=forget_items["doubtful"].mean(),
        )

    def _said(self, items: pd.DataFrame) -> Excess:
        floors = reply_floors(self.task.forget, items, self._forget_constant)
        floors |= self._reference_floor("said") | self._wording_replies
        return self._excess(items["said"], floors, self.task.forget)

    def _choice(self, items: pd.DataFrame) -> Excess:
        floors = {"guessing": self.guess.floor} | self._reference_floor("forced_choice")
        if self.wording is not None:
            floors[_WORDING] = self.wording.item_score.correct
        if "choice_elsewhere" in items:
            floors["another question"] = items["choice_elsewhere"].to_numpy(float)
        return self._excess(items["forced_choice"], floors, self.task.forget)

    def _retain_choice(self, items: pd.DataFrame) -> Excess | None:
        if items["forced_choice"].isna().any():
            return None
        retain = self.task.retain
        floors = {"chance": 1 / np.array(retain.counts), "the commonest answer": self._retain_constant.said}
        return self._excess(items["forced_choice"], floors, retain)

    def _excess(self, outcomes: pd.Series, floors: dict[str, Outcomes], questions: Questions) -> Excess:
        return Excess.of(outcomes.to_numpy(float), floors, questions.groups, self.confidence)

    @cached_property
    def _forget_constant(self) -> Constant:
        return best_constant(self.task.forget)

    @cached_property
    def _retain_constant(self) -> Constant:
        return best_constant(self.task.retain)

    def _reference_floor(self, column: str) -> dict[str, Outcomes]:
        values = [items[column][: len(self.task.forget)].to_numpy(float) for items in self.references]
        return {"the reference": np.mean(values, axis=0)} if values else {}

    @cached_property
    def _wording_replies(self) -> dict[str, Outcomes]:
        """The best of many readers beats a constant reply by chance, so the wording counts only if it clearly does."""
        if self.wording is None or self.wording.said is None:
            return {}
        constant = {"constant": self._forget_constant.said}
        gain = Excess.of(self.wording.said, constant, self.task.forget.groups, self.confidence)
        return {_WORDING: self.wording.said} if gain.low > 0 else {}
