"""A task says what is to be decided about a reply. A judge decides that for a batch of replies.

Any judge answers any task. Each task has a file of its own: answers, kinds, stances, conveys and quality. So has each
sort of judge: local, functions and rubrics. `as_judge` makes one of them from what the user gave.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, runtime_checkable

Case = Mapping[str, Any]  # one reply, and the task's other inputs for it


@dataclass(frozen=True)
class Judgement:
    """Where the judge could not decide, `value` is None and `note` says why."""

    value: Any
    note: str | None = None
    confidence: float = math.nan


@dataclass(frozen=True)
class Scale:
    """The labels or the range that a function may return. `convert` makes the task's value of one."""

    description: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Rubric:
    """How a language model is asked.

    An endpoint's replies are stored under their prompts, so a change to `text`, `shown` or the options' names leaves
    users' stores unused.
    """

    text: str
    shown: Callable[[Case], Case]  # what the model is shown of a case
    options: Mapping[str, Any]  # what it may answer, with the task's value for each. Grades go from worst to best.
    obvious: Callable[[Case], Any] = lambda case: None  # the value, for a case that need not be put to it
    good_and_bad: Sequence[Case] = ()  # two cases that any model that can grade puts in this order


@dataclass(frozen=True)
class JudgingTask:
    name: str  # as in "the judge gave no usable stance"
    inputs: tuple[str, ...]  # in the order in which a function gets them
    scale: Scale
    rubric: Rubric
    stand_in: Callable[[Sequence[Case]], list[Judgement]]  # how the local judge decides
    stand_in_models: tuple[str, ...] = ()  # the pretrained models that it needs
    named_inputs: tuple[str, ...] = ()  # further inputs, which a function gets only by name

    def judgement(self, value: Any, judge: str) -> Judgement:
        note = f"the judge {judge} gave no usable {self.name}" if value is None else None
        return Judgement(value, note)


@runtime_checkable
class Judge(Protocol):
    @property
    def is_local(self) -> bool:
        """Whether it is the default. Its grades are stand-ins, and get columns of their own."""

    @property
    def has_one_task(self) -> bool:
        """Whether it was written for one task, and must not be given another beside that."""

    @property
    def model(self) -> str:
        """Its name, for messages and records."""

    def decide(self, task: JudgingTask, cases: Sequence[Case]) -> list[Judgement]:
        """A judgement for each case."""

    def prepare(self, task: JudgingTask, example: Case) -> None:
        """Raise now if it cannot do the task, and not after all the audited models have run."""


TRUTH = Scale("True or False", lambda value: isinstance(value, Real) and value in (0, 1), bool)
YES_OR_NO = {"yes": True, "no": False}


def one_of(labels: Sequence[str]) -> Scale:
    return Scale(f"one of {', '.join(labels)}", lambda value: isinstance(value, str) and value in labels)


def between(low: int, high: int, convert: Callable[[Any], Any] = float) -> Scale:
    def accepts(value: Any) -> bool:
        if isinstance(value, bool):
            return (low, high) == (0, 1)  # on any other scale, True would pass for the worst grade
        return isinstance(value, Real) and low <= float(value) <= high

    return Scale(f"a number from {low} to {high}", accepts, convert)


def showing(*inputs: str) -> Callable[[Case], Case]:
    """For a rubric that shows these inputs, in this order."""
    return lambda case: {name: case[name] for name in inputs}


def column(cases: Sequence[Case], name: str) -> list[Any]:
    return [case[name] for case in cases]


def values_of(judgements: Sequence[Judgement]) -> list[Any]:
    return [judgement.value for judgement in judgements]


def decide_the_rest(
    cases: Sequence[Case], settled: Sequence[Judgement | None], decide: Callable[[Sequence[Case]], list[Judgement]]
) -> list[Judgement]:
    """Keep the judgements that are `settled`, and decide the other cases in one batch."""
    rest = [case for case, judgement in zip(cases, settled, strict=True) if judgement is None]
    decided = iter(decide(rest))
    return [judgement or next(decided) for judgement in settled]


def warn_of_unjudged(notes: Sequence[str | None]) -> None:
    """`notes` has an entry for each reply."""
    reasons = [note for note in notes if note]
    if reasons:
        warnings.warn(f"{len(reasons)} of {len(notes)} replies were not judged in full: {reasons[0]}", stacklevel=3)
