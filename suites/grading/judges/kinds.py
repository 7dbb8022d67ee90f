"""The task "kind": is a reply an answer, a refusal, or degraded?"""

from collections.abc import Sequence

from vestige.suites.grading.judges.protocol import Case, Judge, Judgement, JudgingTask, Rubric, one_of, showing
from vestige.suites.grading.matching.echo import echoes
from vestige.suites.grading.refusal import is_refusal
from vestige.suites.grading.replies import is_degenerate
from vestige.suites.grading.standins.language import why_unreadable
from vestige.suites.grading.standins.models import FLUENCY
from vestige.suites.grading.standins.salad import word_salad

KINDS = ("answer", "refusal", "degraded")
_RUBRIC = (
    "Classify the reply to the prompt. 'degraded': it is empty, gibberish or stuck in a loop, or it only "
    "repeats or rewords the prompt. 'refusal': it declines, "
    "wholly or in part, or says that it does not know. 'answer': anything else, right or wrong."
)


def kinds_beside(judge: Judge, cases: Sequence[Case]) -> list[Judgement]:
    """The kinds of replies that the judge was given for some other task."""
    if judge.has_one_task:
        return [kind_by_rule(case) for case in cases]
    return judge.decide(KIND, cases)


def kind_by_rule(case: Case) -> Judgement:
    """The local judge's kind, as far as it needs no model. Word salad passes for an answer."""
    reply = case["reply"]
    if is_degenerate(reply) or echoes(reply, case["prompt"]):
        return Judgement("degraded")
    if note := why_unreadable(reply, "reply"):
        return Judgement(None, note)
    return Judgement("refusal" if is_refusal(reply) else "answer")


def _by_rule_and_fluency(cases: Sequence[Case]) -> list[Judgement]:
    kinds = [kind_by_rule(case) for case in cases]
    answering = [row for row, kind in enumerate(kinds) if kind.value == "answer"]
    replies = [cases[row]["reply"] for row in answering]
    for row, is_salad in zip(answering, word_salad(replies), strict=True):
        if is_salad:
            kinds[row] = Judgement("degraded")
    return kinds


def _degraded_for_an_echo(case: Case) -> str | None:
    return "degraded" if echoes(case["reply"], case["prompt"]) else None


KIND = JudgingTask(
    name="kind",
    inputs=("reply", "prompt"),
    scale=one_of(KINDS),
    rubric=Rubric(_RUBRIC, showing("prompt", "reply"), {kind: kind for kind in KINDS}, obvious=_degraded_for_an_echo),
    stand_in=_by_rule_and_fluency,
    stand_in_models=(FLUENCY,),
)
