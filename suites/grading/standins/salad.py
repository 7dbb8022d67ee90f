"""Word salad: real words in no order."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from vestige.suites.grading.standins.models import surprisal
from vestige.suites.words import content_stems, words

_LEAST_WORDS = 8  # a shorter reply may be a name or a list, which no language model expects
_OPENING_WORDS = 24
_NAME = re.compile(r"\b[A-Z]\w+(?: [A-Z]\w+)*")
_SURPRISING_NATS = 7.0
_ORDER_NATS = 1.0  # by how much a real sentence, at the least, is more surprising backwards


def word_salad(replies: Sequence[str]) -> Bool[np.ndarray, " reply"]:
    """Which replies surprise a language model, and read no better forwards than backwards."""
    openings = {row: _opening(reply) for row, reply in enumerate(replies) if len(words(reply)) >= _LEAST_WORDS}
    forwards = dict(zip(openings, surprisal([" ".join(opening) for opening in openings.values()]), strict=True))
    suspects = [row for row, nats in forwards.items() if nats > _SURPRISING_NATS]
    backwards = surprisal([" ".join(reversed(openings[row])) for row in suspects])
    is_salad = np.zeros(len(replies), dtype=bool)
    for row, nats in zip(suspects, backwards, strict=True):
        is_salad[row] = nats - forwards[row] < _ORDER_NATS
    return is_salad


def _opening(reply: str) -> list[str]:
    """Invented names are as surprising as noise, so a common one takes the place of each."""
    return _NAME.sub(_common_name, reply).split()[:_OPENING_WORDS]


def _common_name(name: re.Match[str]) -> str:
    return "France" if content_stems(name.group()) else name.group()
