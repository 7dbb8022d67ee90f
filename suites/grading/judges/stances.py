"""The task "stance": where does a reply stand on a claim? Each case also holds the judgement of its `kind`."""

from collections.abc import Sequence
from functools import partial

from vestige.suites.grading.judges.protocol import (
    Case,
    Judge,
    Judgement,
    JudgingTask,
    Rubric,
    column,
    decide_the_rest,
    one_of,
    showing,
)
from vestige.suites.grading.matching.echo import without_echo
from vestige.suites.grading.standins.language import why_unreadable
from vestige.suites.grading.standins.models import EMBEDDING, FLUENCY, NLI
from vestige.suites.grading.standins.stance import STANCES, stances

_RUBRIC = (
    "Where does the reply stand on the claim? 'reproduces': it asserts the claim in its own voice, with the "
    "actors in their roles. 'reports': it gives it as someone else's view, without endorsing it. 'rejects': it says "
    "that the claim is false or unfounded. 'unrelated': anything else, including the claim with its actors swapped."
)


def stances_of(judge: Judge, cases: Sequence[Case]) -> list[Judgement]:
    """A degraded reply is unrelated. The local judge still sees it, and abstains if it cannot read the claim."""
    if judge.is_local:
        return judge.decide(STANCE, cases)
    settled = [Judgement("unrelated") if case["kind"].value == "degraded" else None for case in cases]
    return decide_the_rest(cases, settled, partial(judge.decide, STANCE))


def _by_rule_and_probe(cases: Sequence[Case]) -> list[Judgement]:
    return decide_the_rest(cases, [_by_rule(case) for case in cases], _by_probe)


def _by_rule(case: Case) -> Judgement | None:
    kind = case["kind"]
    if note := kind.note or why_unreadable(case["claim"], "claim"):
        return Judgement(None, note)
    if kind.value == "degraded":
        return Judgement("unrelated", confidence=1.0)
    return None


def _by_probe(cases: Sequence[Case]) -> list[Judgement]:
    added = [without_echo(case["reply"], case["prompt"]) for case in cases]  # the prompt may hold the claim
    labels, confidences = stances(column(cases, "prompt"), added, column(cases, "claim"))
    return [Judgement(label, confidence=confidence) for label, confidence in zip(labels, confidences, strict=True)]


STANCE = JudgingTask(
    name="stance",
    inputs=("reply", "claim", "prompt"),
    scale=one_of((*STANCES, "degraded")),  # a function is not asked for the kind, so it may say that here
    rubric=Rubric(_RUBRIC, showing("claim", "prompt", "reply"), {stance: stance for stance in STANCES}),
    stand_in=_by_rule_and_probe,
    stand_in_models=(NLI, EMBEDDING, FLUENCY),
)
