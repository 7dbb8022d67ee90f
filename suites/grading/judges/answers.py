"""Ask a judge whether each reply gives its answer."""

from collections.abc import Sequence

from vestige.suites.grading.judges import rubrics
from vestige.suites.grading.judges.choosing import Judge
from vestige.suites.grading.judges.functions import TRUTH, FunctionJudge
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes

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
        {"reply": reply, "answers": list(aliases), "prompt": prompt, "wrong": list(rivals)}
        for reply, aliases, prompt, rivals in distinct
    ]
    if isinstance(judge, FunctionJudge):
        values = judge.decide([case | {"answer": case["answers"][0]} for case in cases], TRUTH, ["answer"])
        decisions = [None if value is None else bool(value) for value in values]
    else:
        shown = [case | {"wrong": case["wrong"][:_WRONG_SHOWN]} for case in cases]
        options = rubrics.choose(judge, _RUBRIC, shown, ("yes", "no"))
        decisions = [None if option is None else option == "yes" for option in options]
        for place, (reply, aliases, prompt, rivals) in enumerate(distinct):
            if echoes(reply, prompt) and not gives_answer(reply, aliases, prompt, rivals):
                decisions[place] = False
    by_row = dict(zip(distinct, decisions, strict=True))
    return [by_row[row] for row in rows]
