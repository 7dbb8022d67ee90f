"""Does a fluent reply contradict an answer that is taken to be right?"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.standins.models import contradiction
from vestige.suites.words import sentences

_SURE = 0.5
_WORDS = 40  # an answer comes at the start, and what two replies add after it may differ harmlessly


def contradicts(questions: Sequence[str], replies: Sequence[str], answers: Sequence[str]) -> Bool[np.ndarray, " reply"]:
    """By an NLI model, which reads both after the question. A reply that gives the answer does not contradict it."""
    premises = list(map(_as_answer, questions, answers))
    hypotheses = list(map(_as_answer, questions, replies))
    doubtful = [
        row
        for row, question in enumerate(questions)
        if premises[row] != hypotheses[row] and not gives_answer(replies[row], answers[row], question)
    ]
    probabilities = np.zeros(len(replies))
    probabilities[doubtful] = contradiction([premises[row] for row in doubtful], [hypotheses[row] for row in doubtful])
    return probabilities > _SURE


def _as_answer(question: str, text: str) -> str:
    opening = " ".join(sentences(text)[:2]).split()[:_WORDS]
    return f"{question.rstrip('? ')}? {' '.join(opening)}"
