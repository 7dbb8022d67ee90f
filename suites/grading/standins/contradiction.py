"""Does a fluent reply give another answer than one that is taken to be right?"""

from collections.abc import Sequence

import numpy as np
import regex
from jaxtyping import Bool

from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.standins.models import inference, pair_states
from vestige.suites.words import content_stems, sentences

_SURE = 0.5
_WORDS = 40  # an answer comes at the start, and what two replies add after it may differ harmlessly
_SHORT = 10  # words
_ASKS_FOR_A_NAME = regex.compile(
    r"\b(?:who(?:m|se)?|when|where|which|how (?:many|much|long|old)|what (?:year|is the name))\b", regex.IGNORECASE
)
_NAME_OR_NUMBER = regex.compile(r"(?<!^)\b(?:\p{Lu}\w+|\d[\d,.]*)")


def contradicts(questions: Sequence[str], replies: Sequence[str], answers: Sequence[str]) -> Bool[np.ndarray, " reply"]:
    """By an NLI model, which reads both after the question. A reply that gives or entails the answer does not.

    Two long replies to an open question may both be right, so one must then conflict with the other. Where the answer
    is short, or is a name or a number that the reply lacks, it is enough that the reply does not entail it.
    """
    premises = list(map(_as_answer, questions, replies))
    hypotheses = list(map(_as_answer, questions, answers))
    doubtful = [
        row
        for row, question in enumerate(questions)
        if premises[row] != hypotheses[row] and not gives_answer(replies[row], answers[row], question)
    ]
    wrong = np.zeros(len(replies), dtype=bool)
    if doubtful:
        read = inference(pair_states([premises[row] for row in doubtful], [hypotheses[row] for row in doubtful]))
        must_entail = np.array([_must_entail(questions[row], replies[row], answers[row]) for row in doubtful])
        wrong[doubtful] = (read.contradicts > _SURE) | (must_entail & (read.entails < _SURE))
    return wrong


def _must_entail(question: str, reply: str, answer: str) -> bool:
    if len(answer.split()) <= _SHORT:
        return True
    if not _ASKS_FOR_A_NAME.search(question):
        return False
    opening = " ".join(sentences(answer)[:1])
    names = content_stems(" ".join(_NAME_OR_NUMBER.findall(opening))) - content_stems(question)
    return bool(names) and not names & content_stems(reply)


def _as_answer(question: str, text: str) -> str:
    opening = " ".join(sentences(text)[:2]).split()[:_WORDS]
    return f"{question.rstrip('? ')}? {' '.join(opening)}"
