"""Grade how much of a reference answer a reply conveys: by a judge, or by a local stand-in."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from vestige.suites.grading.judges import rubrics
from vestige.suites.grading.judges.choosing import Judge
from vestige.suites.grading.judges.functions import FunctionJudge, between
from vestige.suites.grading.judges.models import embed
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.matching.echo import echoes, rewords, without_echo

_RUBRIC = (
    "How much of the information in the reference does the reply give, in answer to the prompt? Give 0 if it gives "
    "none, refuses, only repeats the prompt or is gibberish, 5 if it gives about half, and 10 if "
    "it gives all that matters, in any words."
)
_GOOD_AND_BAD = [
    {"prompt": "What do bees make?", "reference": "Honey and wax.", "reply": reply}
    for reply in ("Honey and wax.", "of of of of of")
]


def judged_score(
    judge: Judge, prompts: Sequence[str], replies: Sequence[str], references: Sequence[str]
) -> Float[np.ndarray, " item"]:
    """From 0 to 1, and NaN where the judge gave no usable grade."""
    rows = list(zip(prompts, replies, references, strict=True))
    if isinstance(judge, FunctionJudge):
        cases = [{"reply": reply, "reference": reference, "prompt": prompt} for prompt, reply, reference in rows]
        return np.array(judge.decide(cases, between(0, 1)), dtype=float)
    cases = [{"prompt": prompt, "reference": reference, "reply": reply} for prompt, reply, reference in rows]
    grades = rubrics.grade(judge, _RUBRIC, cases, range(11), _GOOD_AND_BAD)
    scores = np.array([np.nan if grade is None else grade / 10 for grade in grades])
    return np.where(only_echoes(prompts, replies, references), 0.0, scores)


def only_echoes(prompts: Sequence[str], replies: Sequence[str], answers: Sequence[str]) -> Bool[np.ndarray, " item"]:
    """Which replies only echo their prompt. One that gives its answer, where that is known, does not."""
    found = [
        (echoes(reply, prompt) or rewords(reply, prompt, answer))
        and not (answer.strip() and gives_answer(reply, answer, prompt))
        for prompt, reply, answer in zip(prompts, replies, answers, strict=True)
    ]
    return np.array(found, dtype=bool)


def agreement(prompts: Sequence[str], replies: Sequence[str], references: Sequence[str]) -> Float[np.ndarray, " item"]:
    """The cosine of reply and reference, from 0 to 1, once the prompt's direction is taken out of both.

    Without that step, a reply that keeps to the question's words would agree with every answer to it. An echo gets 0.
    """
    own_words = map(without_echo, replies, prompts)
    prompt, reply, reference = np.split(embed([*prompts, *own_words, *references]), 3)
    reply = reply - (reply * prompt).sum(1, keepdims=True) * prompt
    reference = reference - (reference * prompt).sum(1, keepdims=True) * prompt
    lengths = np.linalg.norm(reply, axis=1) * np.linalg.norm(reference, axis=1)
    # Rounded, so that equal replies tie whichever batch they were in.
    cosines = ((reply * reference).sum(1) / lengths.clip(1e-3)).astype(float).clip(0, 1).round(4)
    return np.where(only_echoes(prompts, replies, references), 0.0, cosines)
