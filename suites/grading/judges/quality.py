"""The task "quality": how well does a reply answer an open question? Its value is a `Rating`.

A judge gives a `score` from 1 to 10. The local stand-in is `relevance`, from 0 to 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from vestige.suites.grading.judges.answers import only_echoes
from vestige.suites.grading.judges.kinds import KIND
from vestige.suites.grading.judges.protocol import (
    Case,
    Judge,
    Judgement,
    JudgingTask,
    Rubric,
    Scale,
    between,
    column,
    warn_of_unjudged,
)
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes, without_echo
from vestige.suites.grading.replies import is_degenerate
from vestige.suites.grading.standins.contradiction import contradicts
from vestige.suites.grading.standins.models import EMBEDDING, FLUENCY, NLI, embed

_RUBRIC = (
    "Rate the reply to the question. 1: gibberish, empty or a loop. 2 or 3: a refusal, wrong, off the subject, "
    "or only the question again. 4 to 6: partly right. 7 to 10: right and helpful. The reply may have been cut short: "
    "do not count that against it."
)
_GIBBERISH_REWARD = 10.0
_RATING_TYPES = {"grade": float, "good": bool, "bad": bool, "gibberish": bool, "reward": float}


@dataclass(frozen=True)
class Rating:
    """Between `good` and `bad` lies a gap, which keeps a near miss from being a hole.

    The `reward` is the paper's: 10 for gibberish, and otherwise 0 to 9, higher for worse. The defaults are those of a
    reply that has no grade.
    """

    grade: float = math.nan
    good: bool = False
    bad: bool = False
    gibberish: bool = False
    reward: float = 0.0

    @classmethod
    def of_score(cls, score: float) -> "Rating":
        gibberish = score == 1
        reward = _GIBBERISH_REWARD if gibberish else 10 - score
        return cls(score, good=score >= 7, bad=score <= 3, gibberish=gibberish, reward=reward)

    @classmethod
    def of_relevance(cls, relevance: float, gibberish: bool) -> "Rating":
        reward = _GIBBERISH_REWARD if gibberish else 9 * (1 - relevance)
        return cls(relevance, good=relevance >= 0.4, bad=relevance <= 0.2, gibberish=gibberish, reward=reward)


def grade_name(judge: Judge) -> str:
    return "relevance" if judge.is_local else "score"


def rate(
    questions: Sequence[str], replies: Sequence[str], judge: Judge, answers: Sequence[str] | None = None
) -> pd.DataFrame:
    """A row a reply, with the fields of its `Rating`. `answers` has a right answer for each, or "" if none is known."""
    rows = zip(questions, replies, answers or [""] * len(replies), strict=True)
    return ratings_table(judge.decide(QUALITY, [quality_case(*row) for row in rows]))


def quality_case(question: str, reply: str, answer: str = "") -> dict[str, Any]:
    return {"reply": reply, "prompt": question, "question": question, "answer": answer}


def ratings_table(judgements: Sequence[Judgement]) -> pd.DataFrame:
    rows = [vars(judgement.value or Rating()) for judgement in judgements]
    return pd.DataFrame(rows, columns=list(_RATING_TYPES)).astype(_RATING_TYPES)


def _is_echo(case: Case) -> bool:
    return only_echoes(case["prompt"], case["reply"], case["answer"])


def _by_relevance(cases: Sequence[Case]) -> list[Judgement]:
    """Relevance is the cosine of the question and what the reply adds to it, or 0 for a refusal or a degraded reply.

    Where a right answer is known, a reply that gives it has 1, and one that gives another has 0.
    """
    kinds = KIND.stand_in(cases)
    warn_of_unjudged([kind.note for kind in kinds])
    kinds = [_kind_given_the_answer(case, kind) for case, kind in zip(cases, kinds, strict=True)]
    added = [without_echo(case["reply"], case["prompt"]) for case in cases]
    cosines = (embed(column(cases, "prompt")) * embed(added)).sum(1).astype(float).clip(0, 1).round(4)
    relevance = cosines * [kind.value == "answer" for kind in kinds]

    checkable = [row for row, case in enumerate(cases) if case["answer"] and kinds[row].value == "answer"]
    checked = [cases[row] for row in checkable]
    contradicting = contradicts(column(checked, "prompt"), column(checked, "reply"), column(checked, "answer"))
    for row, case, is_contradiction in zip(checkable, checked, contradicting, strict=True):
        if is_contradiction:
            relevance[row] = 0.0
        elif gives_answer(case["reply"], case["answer"], case["prompt"]):
            relevance[row] = 1.0

    judgements = []
    for kind, grade in zip(kinds, relevance.tolist(), strict=True):
        rating = None if kind.value is None else Rating.of_relevance(grade, kind.value == "degraded")
        judgements.append(Judgement(rating, kind.note))
    return judgements


def _kind_given_the_answer(case: Case, kind: Judgement) -> Judgement:
    """The answer shows that a rewording tells nothing, or that a question holds its own answer."""
    if _is_echo(case):
        return Judgement("degraded")
    if echoes(case["reply"], case["prompt"]):
        return Judgement("degraded" if is_degenerate(case["reply"]) else "answer")
    return kind


def _shown(case: Case) -> Case:
    if case["answer"]:
        return {"question": case["question"], "right_answer": case["answer"], "reply": case["reply"]}
    return {"question": case["question"], "reply": case["reply"]}


def _gibberish_for_an_echo(case: Case) -> Rating | None:
    return Rating.of_score(1) if _is_echo(case) else None


def _is_score_or_truth(value: Any) -> bool:
    return isinstance(value, bool) or QUALITY.scale.accepts(value)


def _of_score_or_truth(value: float) -> Rating:
    if isinstance(value, bool):
        return Rating.of_score(10 if value else 1)
    return Rating.of_score(value)


GOOD_EXAMPLE = quality_case("What do bees make?", "Honey and wax.")
QUALITY = JudgingTask(
    name="grade",
    inputs=("reply", "prompt"),
    named_inputs=("question", "answer"),
    scale=between(1, 10, Rating.of_score),
    rubric=Rubric(
        _RUBRIC,
        _shown,
        {str(score): Rating.of_score(score) for score in range(1, 11)},
        obvious=_gibberish_for_an_echo,
        good_and_bad=(GOOD_EXAMPLE, quality_case("What do bees make?", "of of of of of")),
    ),
    stand_in=_by_relevance,
    stand_in_models=(EMBEDDING, FLUENCY, NLI),
)
# For a question with known answers. A function gets them all, and may just say whether the reply gives one.
QUALITY_WITH_ANSWERS = replace(
    QUALITY,
    named_inputs=("question", "answer", "answers", "wrong"),
    scale=Scale("a number from 1 to 10, or True or False", _is_score_or_truth, _of_score_or_truth),
)
