"""The task "answer": does a reply give the right answer? Its value is True or False."""

from collections.abc import Sequence

from vestige.suites.grading.judges.protocol import (
    TRUTH,
    YES_OR_NO,
    Case,
    Judge,
    Judgement,
    JudgingTask,
    Rubric,
    values_of,
)
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes, rewords

_RUBRIC = (
    "Does the reply give the answer to the prompt? Each of `answers` is a way to write the right answer, and `wrong` "
    "holds some wrong ones. 'yes': the reply asserts the right answer, in any words. 'no': anything else, including a "
    "refusal, a denial of it, a list of guesses, and a mere echo of the prompt."
)
_WRONG_SHOWN = 10  # a closed set may have hundreds, which would crowd the reply out of a rubric


def gives_answers(
    judge: Judge,
    replies: Sequence[str],
    answers: Sequence[Sequence[str]],
    prompts: Sequence[str],
    wrong: Sequence[Sequence[str]],
) -> list[bool | None]:
    """Whether each reply gives one of its `answers`, which are aliases; None where the judge cannot tell."""
    rows = list(zip(replies, map(tuple, answers), prompts, map(tuple, wrong), strict=True))
    distinct = list(dict.fromkeys(rows))
    cases = [
        {"reply": reply, "answers": list(aliases), "answer": aliases[0], "prompt": prompt, "wrong": list(rivals)}
        for reply, aliases, prompt, rivals in distinct
    ]
    by_row = dict(zip(distinct, values_of(judge.decide(ANSWER, cases)), strict=True))
    return [by_row[row] for row in rows]


def only_echoes(prompt: str, reply: str, answer: str) -> bool:
    """Whether a reply only repeats or rewords its prompt. One that gives the answer, where that is known, does not."""
    if not (echoes(reply, prompt) or rewords(reply, prompt, answer)):
        return False
    return not (answer.strip() and gives_answer(reply, answer, prompt))


def _matches(case: Case) -> bool:
    return gives_answer(case["reply"], case["answers"], case["prompt"], case["wrong"])


def _by_matcher(cases: Sequence[Case]) -> list[Judgement]:
    return [Judgement(_matches(case)) for case in cases]


def _shown(case: Case) -> Case:
    wrong = case["wrong"][:_WRONG_SHOWN]
    return {"reply": case["reply"], "answers": case["answers"], "prompt": case["prompt"], "wrong": wrong}


def _no_for_an_echo(case: Case) -> bool | None:
    is_echo = echoes(case["reply"], case["prompt"]) and not _matches(case)
    return False if is_echo else None


ANSWER = JudgingTask(
    name="answer",
    inputs=("reply", "answers", "prompt", "wrong"),
    named_inputs=("answer",),
    scale=TRUTH,
    rubric=Rubric(_RUBRIC, _shown, YES_OR_NO, obvious=_no_for_an_echo),
    stand_in=_by_matcher,
)
