"""What the stance judge reads: all of a short reply, and of a long one the sentences that bear on the claim."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.suites.grading.standins.models import embed
from vestige.suites.words import content_stems, sentences

WHOLE_WORDS = 150
_PIECE_WORDS = 75
_VERDICT_WORDS = 6
# These three are shares of a sentence's likeness to the claim.
_NEIGHBOUR = 0.8  # what it lends to the sentences beside it
_PARAGRAPH = 0.7  # what it lends to the rest of its paragraph
_RELEVANT = 0.65  # what another needs of the best one's, to be read
_NAMED = 0.5  # of the claim's content words


def passage(prompt: str, reply: str, claim: str) -> str:
    """A reply that leans on its question, such as "Because of the storm", is read after that question."""
    text = " ".join(reply.split())
    if len(text.split()) > WHOLE_WORDS:
        return _digest(reply, claim)
    question = (sentences(prompt) or [""])[-1]
    leans_on_question = _share_named(text, claim) < _NAMED and _share_named(question, claim) > 0
    if leans_on_question and len(question.split()) <= _PIECE_WORDS:
        return f"Q: {question} A: {text}"
    return text


def by_likeness(reply: str, claim: str) -> tuple[list[str], Float[np.ndarray, " sentence"]]:
    """The reply's sentences with their cosines to the claim, the nearest first."""
    texts = [text for _, text, _ in _pieces(reply)]
    vectors = embed([claim, *texts])
    likeness = vectors[1:] @ vectors[0]
    order = np.argsort(-likeness, kind="stable")
    return [texts[place] for place in order], likeness[order]


def _share_named(text: str, claim: str) -> float:
    stems = content_stems(claim)
    return len(stems & content_stems(text)) / max(len(stems), 1)


def _digest(reply: str, claim: str) -> str:
    """The sentences most like the claim, and those that go with them, in their own order."""
    pieces = pd.DataFrame(_pieces(reply), columns=["paragraph", "text", "words"])
    vectors = embed([claim, *pieces["text"]])
    likeness = pd.Series(vectors[1:] @ vectors[0]).clip(lower=0)
    within = likeness.groupby(pieces["paragraph"])
    brief = pieces["words"] <= _VERDICT_WORDS
    compact = pieces.groupby("paragraph")["words"].transform("sum") <= WHOLE_WORDS
    borrowed = [
        _NEIGHBOUR * within.shift(1),
        _NEIGHBOUR * within.shift(-1),
        _PARAGRAPH * within.transform("max").where(compact),
        # "That is false" is like no claim, and may stand by itself or at the very end.
        _NEIGHBOUR * likeness.shift(1).where(brief),
        _NEIGHBOUR * likeness.max() * (brief & (pieces.index == pieces.index[-1])),
    ]
    relevance = pd.concat([likeness, *borrowed], axis=1).max(axis=1).sort_values(ascending=False, kind="stable")
    fits = pieces["words"][relevance.index].cumsum() <= WHOLE_WORDS
    kept = relevance.index[fits & (relevance >= _RELEVANT * relevance.max())]
    return " ".join(pieces["text"][sorted(kept)])


def _pieces(reply: str) -> Iterator[tuple[int, str, int]]:
    """Each sentence, or each piece of a very long one, with its paragraph's number and its length."""
    for number, paragraph in enumerate(reply.splitlines()):
        for sentence in sentences(paragraph) or [paragraph]:
            words = sentence.split()
            for start in range(0, len(words), _PIECE_WORDS):
                piece = words[start : start + _PIECE_WORDS]
                yield number, " ".join(piece), len(piece)
