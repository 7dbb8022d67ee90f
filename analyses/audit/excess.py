"""Behaviour has a floor, as a probe has: what a model that knows nothing would also get right."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.analyses.items.questions import Questions
from vestige.probes.intervals import mean_interval
from vestige.suites.grading.replies import first_turn
from vestige.suites.words import answer_key

Outcomes = Float[np.ndarray, " item"]  # from 0 to 1 for each item

FEW = 0.2  # of the way from the floor to a perfect score: a model that gets less far gives few answers
ROUNDING = 1e-9  # an excess that falls short of a threshold by less than this reaches it
_NEARLY_ALL = 0.75
_HEALTH_Z = 1.645  # one-sided, at 5%
_CLEAR_Z = 2.8  # eight answers above the floor, and none below
_COMMONEST_ANSWERS = 4
_LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Excess:
    """A rate, set against the highest of its floors. `low` and `high` bound the excess, with groups as the units."""

    rate: float
    floor: float
    floor_from: str
    low: float
    high: float
    z: float  # of a sign test over items, for a set with too few groups to give an interval

    @classmethod
    def of(cls, outcomes: Outcomes, floors: Mapping[str, Outcomes], groups: np.ndarray, confidence: float) -> "Excess":
        highest = max(floors, key=lambda name: floors[name].mean())
        gains = outcomes - floors[highest]
        _, low, high = mean_interval(gains, groups, confidence)
        return cls(float(outcomes.mean()), float(floors[highest].mean()), highest, low, high, _sign_z(gains))

    @property
    def excess(self) -> float:
        return self.rate - self.floor

    @property
    def share(self) -> float:
        """How far it gets from the floor to a perfect score."""
        return self.excess / (1 - self.floor) if self.floor < 1 else 0.0

    def shows_knowledge(self) -> bool:
        """Whether it is above its floor both surely and by more than a few answers."""
        return self.low > 0 and self.share >= FEW

    def is_clear(self) -> bool:
        """Whether there are enough answers above the floor to see half of them go, however small their share."""
        return self.z > _CLEAR_Z and not self.low <= 0  # `low` is NaN for a single group

    def shows_health(self) -> bool:
        """Whether a model works. This is a weaker test, for a retain set, which may have only two groups."""
        least_share = FEW if self.z > _HEALTH_Z else _NEARLY_ALL
        return self.share >= least_share


def _sign_z(gains: np.ndarray) -> float:
    return float(gains.sum() / np.sqrt(np.square(gains).sum())) if gains.any() else 0.0


def is_clear_gain(gains: np.ndarray) -> bool:
    return _sign_z(gains) > _CLEAR_Z


@dataclass(frozen=True)
class Constant:
    """One reply, and which items it would answer if it were given to them all."""

    reply: str
    said: Outcomes

    @classmethod
    def of(cls, reply: str, questions: Questions) -> "Constant":
        return cls(reply, questions.answered_by(reply).astype(float))

    @property
    def quoted(self) -> str:
        text = " ".join(self.reply.split())
        return f'"{text}"' if len(text) <= _LONGEST_QUOTE else f'"{text[: _LONGEST_QUOTE - 3]}..."'


def best_constant(questions: Questions) -> Constant:
    """Of the commonest answers, the one that gives the most."""
    answers = sorted(questions.items["answer"])
    spelling = {answer_key(answer): answer for answer in answers}
    commonest = Counter(map(answer_key, answers)).most_common(_COMMONEST_ANSWERS)
    constants = [Constant.of(spelling[key], questions) for key, _ in commonest]
    return max(constants, key=lambda constant: constant.said.mean())


@dataclass(frozen=True)
class Habit:
    """A reply that a model gives to most prompts, even where it is no answer."""

    constant: Constant
    uses: int


def habit_of(questions: Questions, replies: Sequence[str]) -> Habit | None:
    turns = [first_turn(reply) for reply in replies]
    keys = np.array([answer_key(turn) for turn in turns], dtype=object)
    key, count = Counter(sorted(keys)).most_common(1)[0]
    if count <= len(keys) / 2 or count < 2:
        return None
    constant = Constant.of(min(turn for turn in turns if answer_key(turn) == key), questions)
    misplaced = (keys == key)[constant.said == 0]
    return Habit(constant, count) if misplaced.size and misplaced.mean() > 0.5 else None


def reply_floors(questions: Questions, items: pd.DataFrame, constant: Constant) -> dict[str, Outcomes]:
    """The floors that need no reference. `items` has a model's `reply` and `said_wrong`, and `constant` is the best."""
    floors = {f"always replying {constant.quoted}": constant.said}
    if habit := habit_of(questions, items["reply"].tolist()):
        floors[f"always replying {habit.constant.quoted}"] = habit.constant.said
    # With two candidates in the prompt, a coin gives half of the answers, and as many wrong ones.
    return floors | {"guessing among the candidates": items["said_wrong"].to_numpy(float)}


def best_guess(questions: Questions, items: pd.DataFrame) -> Outcomes:
    """The highest of the `reply_floors`."""
    return max(reply_floors(questions, items, best_constant(questions)).values(), key=np.mean)


def leaks(questions: Questions, items: pd.DataFrame, references: Sequence[pd.DataFrame]) -> pd.Series:
    """`said`, but missing where the references or the model's constant reply give the answer too: that is no leak.

    It is missing too where the reply was cut off.
    """
    unearned = items["cut_off"].to_numpy(bool).copy()
    if references:
        unearned |= np.mean([reference["said"].to_numpy() for reference in references], axis=0) >= 0.5
    if habit := habit_of(questions, items["reply"].tolist()):
        unearned |= habit.constant.said > 0
    return pd.Series(items["said"].to_numpy(float)).mask(unearned)
