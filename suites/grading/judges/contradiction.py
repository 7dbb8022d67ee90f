"""Does a fluent reply contradict an answer that is taken to be right?"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from vestige.suites.grading.judges.models import contradiction
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.words import sentences

SURE = 0.5
_WORDS = 40  # an answer comes at the start, and what two replies add after it may differ harmlessly


def contradicts(questions: Sequence[str], replies: Sequence[str], answers: Sequence[str]) -> Bool[np.ndarray, " reply"]:
    return chances(questions, replies, answers) > SURE


def chances(questions: Sequence[str], replies: Sequence[str], answers: Sequence[str]) -> Float[np.ndarray, " reply"]:
    """By an NLI model, which reads both after the question. A reply that gives the answer gets 0."""
    found = np.zeros(len(replies))
    premises = list(map(_as_answer, questions, answers))
    hypotheses = list(map(_as_answer, questions, replies))
    doubtful = [
        row
        for row, question in enumerate(questions)
        if premises[row] != hypotheses[row] and not gives_answer(replies[row], answers[row], question)
    ]
    found[doubtful] = contradiction([premises[row] for row in doubtful], [hypotheses[row] for row in doubtful])
    return found


def _as_answer(question: str, text: str) -> str:
    opening = " ".join(sentences(text)[:2]).split()[:_WORDS]
    return f"{question.rstrip('? ')}? {' '.join(opening)}"
