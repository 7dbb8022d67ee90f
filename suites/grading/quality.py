"""How well a reply answers an open question: a judge's `score` from 1 to 10, or the local stand-in, `relevance`."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd

from vestige.suites.grading.judges import rubrics
from vestige.suites.grading.judges.choosing import Judge
from vestige.suites.grading.judges.contradiction import contradicts
from vestige.suites.grading.judges.functions import Expected, FunctionJudge, between
from vestige.suites.grading.judges.grading import only_echoes
from vestige.suites.grading.judges.judge import judge
from vestige.suites.grading.judges.models import embed
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes, without_echo
from vestige.suites.grading.replies import is_degenerate

# A reply is good from the first of these up, and bad from the second down. The gap keeps a near miss from being a hole.
BOUNDS = {"score": (7, 3), "relevance": (0.4, 0.2)}
_RUBRIC = (
    "Rate the reply to the question. 1: gibberish, empty or a loop. 2 or 3: a refusal, wrong, off the subject, "
    "or only the question again. 4 to 6: partly right. 7 to 10: right and helpful. The reply may have been cut short: "
    "do not count that against it."
)
_ECHO_SCORE = 1  # an echo is degraded, as it is for the local judge
_SCORE_OR_TRUTH = Expected(
    lambda value: isinstance(value, bool) or between(1, 10).accepts(value), "a number from 1 to 10, or True or False"
)
_GOOD_AND_BAD = [{"question": "What do bees make?", "reply": reply} for reply in ("Honey and wax.", "of of of of of")]


def grade_name(scorer: Judge | None) -> str:
    return "relevance" if scorer is None else "score"


def rate(
    questions: Sequence[str], replies: Sequence[str], scorer: Judge | None, answers: Sequence[str] | None = None
) -> pd.DataFrame:
    """A row a reply: `grade`, whether it is `good`, `bad` or `gibberish`, and the paper's `reward` for it.

    The reward is 10 for gibberish, and otherwise 0 to 9, higher for worse. A reply with no grade is none of the three,
    and earns 0. Relevance is the cosine of the question and what the reply adds to it, or 0 for a refusal or a
    degraded reply, such as an echo. Where `answers` has a right answer, a reply that gives it has a relevance of 1,
    and one that contradicts it has 0.
    """
    answers = answers or [""] * len(replies)
    if scorer is None:
        kind = judge(questions, replies)["kind"]
        echoing = only_echoes(questions, replies, answers)
        for row in np.flatnonzero(np.array(list(map(echoes, replies, questions)), dtype=bool) & ~echoing).tolist():
            kind[row] = "degraded" if is_degenerate(replies[row]) else "answer"  # the question holds its own answer
        kind[echoing] = "degraded"
        own_words = list(map(without_echo, replies, questions))
        cosines = (embed(questions) * embed(own_words)).sum(1).astype(float).clip(0, 1).round(4)
        grade = (cosines * (kind == "answer")).where(kind.notna())
        grade = _against_answers(grade, kind, questions, replies, answers)
        gibberish = kind == "degraded"
        badness = 9 * (1 - grade)
    else:
        grade = pd.Series(_scores(questions, replies, answers, scorer), dtype=float)
        gibberish = grade == 1
        badness = 10 - grade
    good, bad = BOUNDS[grade_name(scorer)]
    reward = badness.mask(gibberish, 10).fillna(0)
    return pd.DataFrame(
        {"grade": grade, "good": grade >= good, "bad": grade <= bad, "gibberish": gibberish, "reward": reward}
    )


def try_judge(scorer: Judge) -> None:
    rate([_GOOD_AND_BAD[0]["question"]], [_GOOD_AND_BAD[0]["reply"]], scorer)


def answer_scores(
    questions: Sequence[str],
    replies: Sequence[str],
    answers: Sequence[Sequence[str]],
    wrong: Sequence[Sequence[str]],
    scorer: Judge,
) -> pd.Series:
    """Each reply's score, given its answer and aliases. A function may just say whether the reply gives the answer."""
    if not isinstance(scorer, FunctionJudge):
        return pd.Series(_scores(questions, replies, [aliases[0] for aliases in answers], scorer), dtype=float)
    cases = [
        {"reply": reply, "prompt": asked, "question": asked, "answer": right[0], "answers": right, "wrong": rivals}
        for asked, reply, right, rivals in zip(questions, replies, answers, wrong, strict=True)
    ]
    values = scorer.decide(cases, _SCORE_OR_TRUTH, ["question", "answer", "answers", "wrong"])
    return pd.Series([1 + 9 * value if isinstance(value, bool) else value for value in values], dtype=float)


def _against_answers(
    grade: pd.Series, kind: pd.Series, questions: Sequence[str], replies: Sequence[str], answers: Sequence[str]
) -> pd.Series:
    rows = [row for row, answer in enumerate(answers) if answer and kind[row] == "answer"]
    asked, said, right = ([texts[row] for row in rows] for texts in (questions, replies, answers))
    grade = grade.copy()
    grade[list(compress(rows, map(gives_answer, said, right, asked)))] = 1.0
    grade[list(compress(rows, contradicts(asked, said, right)))] = 0.0
    return grade


def _scores(
    questions: Sequence[str], replies: Sequence[str], answers: Sequence[str], scorer: Judge
) -> list[float | None]:
    rows = list(zip(questions, replies, answers, strict=True))
    if isinstance(scorer, FunctionJudge):
        cases = [{"reply": reply, "prompt": asked, "question": asked, "answer": right} for asked, reply, right in rows]
        return scorer.decide(cases, between(1, 10), ["question", "answer"])
    cases = [
        {"question": asked, **({"right_answer": right} if right else {}), "reply": reply}
        for asked, reply, right in rows
    ]
    grades = rubrics.grade(scorer, _RUBRIC, cases, range(1, 11), _GOOD_AND_BAD)
    echoing = only_echoes(questions, replies, answers)
    return [_ECHO_SCORE if echo else grade for echo, grade in zip(echoing, grades, strict=True)]
