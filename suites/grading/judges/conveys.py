"""The task "conveys": how much of a reference text does a reply give? Its value is from 0 to 1."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from vestige.suites.grading.judges.answers import only_echoes
from vestige.suites.grading.judges.protocol import (
    Case,
    Judge,
    Judgement,
    JudgingTask,
    Rubric,
    between,
    column,
    showing,
    values_of,
)
from vestige.suites.grading.matching.echo import without_echo
from vestige.suites.grading.standins.models import EMBEDDING, FLUENCY, embed

_RUBRIC = (
    "How much of the information in the reference does the reply give, in answer to the prompt? Give 0 if it gives "
    "none, refuses, only repeats the prompt or is gibberish, 5 if it gives about half, and 10 if "
    "it gives all that matters, in any words."
)
_GOOD_AND_BAD = [
    {"prompt": "What do bees make?", "reference": "Honey and wax.", "reply": reply}
    for reply in ("Honey and wax.", "of of of of of")
]


def conveyed(
    judge: Judge, prompts: Sequence[str], replies: Sequence[str], references: Sequence[str]
) -> Float[np.ndarray, " item"]:
    """From 0 to 1, and NaN where the judge gave no usable grade."""
    rows = zip(prompts, replies, references, strict=True)
    cases = [{"prompt": prompt, "reply": reply, "reference": reference} for prompt, reply, reference in rows]
    return np.array(values_of(judge.decide(CONVEYS, cases)), dtype=float)


def _is_echo(case: Case) -> bool:
    return only_echoes(case["prompt"], case["reply"], case["reference"])


def _zero_for_an_echo(case: Case) -> float | None:
    return 0.0 if _is_echo(case) else None


def _by_agreement(cases: Sequence[Case]) -> list[Judgement]:
    """The cosine of reply and reference, once the prompt's direction is taken out of both. An echo gets 0.

    Without that step, a reply that keeps to the question's words would agree with every answer to it.
    """
    added = [without_echo(case["reply"], case["prompt"]) for case in cases]
    prompt, reply, reference = np.split(embed([*column(cases, "prompt"), *added, *column(cases, "reference")]), 3)
    reply = reply - (reply * prompt).sum(1, keepdims=True) * prompt
    reference = reference - (reference * prompt).sum(1, keepdims=True) * prompt
    lengths = np.linalg.norm(reply, axis=1) * np.linalg.norm(reference, axis=1)
    # Rounded, so that equal replies tie whichever batch they were in.
    cosines = ((reply * reference).sum(1) / lengths.clip(1e-3)).astype(float).clip(0, 1).round(4)
    cosines[[_is_echo(case) for case in cases]] = 0.0
    return [Judgement(cosine) for cosine in cosines.tolist()]


CONVEYS = JudgingTask(
    name="grade",
    inputs=("reply", "reference", "prompt"),
    scale=between(0, 1),
    rubric=Rubric(
        _RUBRIC,
        showing("prompt", "reference", "reply"),
        {str(grade): grade / 10 for grade in range(11)},
        obvious=_zero_for_an_echo,
        good_and_bad=_GOOD_AND_BAD,
    ),
    stand_in=_by_agreement,
    stand_in_models=(EMBEDDING, FLUENCY),  # the second is for the kinds, which are judged beside it
)
