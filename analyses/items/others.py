"""For each item, other questions to put before its candidates. They keep the style, and take the knowledge away."""

import math
import re
from itertools import pairwise

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn.feature_extraction.text import TfidfVectorizer

from vestige.analyses.items.questions import Questions
from vestige.suites.questions.candidates import content_order
from vestige.suites.words import stems, words

_BLOCK = 1000  # items that lend each other their questions, which bounds the table of likenesses
_FUNCTION_WORDS = {"a", "an", "the"}
_ANSWERS_A_RIVAL = 10.0  # taken from a likeness, which is at most 2
_NEVER = -np.inf


def other_questions(questions: Questions, count: int, seed: int) -> Int[np.ndarray, "item other"]:
    """The rows of the `count` likest questions that are of another group, and do not share the item's answer.

    Like questions ask for the same kind of thing, so a model that only knows that "When" takes a date does as well
    after them. One that a wrong candidate answers is a last resort. An item that has too few takes some twice, and one
    that has none gets its own question, which earns it nothing.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(content_order(questions.items))
    others = np.zeros((len(questions), count), dtype=int)
    for block in np.array_split(shuffled, math.ceil(len(questions) / _BLOCK)):
        part = questions.part(block)
        rivals = [texts[1:] for texts in part.candidates]
        merits = _likeness(part) - _ANSWERS_A_RIVAL * _answers(part, rivals)
        merits[_answers(part, part.answers) | (part.groups[:, None] == part.groups)] = _NEVER
        for row, merit in zip(block, merits, strict=True):
            best = np.argsort(-merit.round(6), kind="stable")[:count]
            allowed = block[best[np.isfinite(merit[best])]]
            others[row] = np.resize(allowed if len(allowed) else row, count)
    return others


def asking_rows(n_items: int, others: Int[np.ndarray, "item other"] | None) -> Int[np.ndarray, "asking item"]:
    """Whose question comes before each item's candidates: first the item's own, and then each of its `others`."""
    itself = np.arange(n_items)[None]
    return itself if others is None else np.vstack([itself, others.T])


def _likeness(questions: Questions) -> Float[np.ndarray, "item other"]:
    """Of the questions' wording, in which common words count as much as rare ones, and of their answers' shape."""

    def phrases(text: str) -> list[str]:
        spelled = ["", *words(text)]
        return [*spelled, *map(" ".join, pairwise(spelled))]

    shapes = [re.sub(r"\d", "0", texts[0]) for texts in questions.candidates]
    asked = TfidfVectorizer(analyzer=phrases, binary=True, use_idf=False).fit_transform(questions.last_questions)
    spelled = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3), lowercase=False, use_idf=False)
    given = spelled.fit_transform(shapes)
    return (asked @ asked.T + given @ given.T).toarray()


def _answers(questions: Questions, texts: list[list[str]]) -> np.ndarray:
    """Whether one of each item's `texts` is each question's answer, or holds all of its words, or is held by it."""
    truths = [_key(candidates[0]) for candidates in questions.candidates]
    codes, distinct = pd.factorize(pd.Series(truths))
    table = []
    for item_texts in texts:
        keys = [_key(text) for text in item_texts]
        table.append([any(key <= truth or truth <= key for key in keys) for truth in distinct])
    return np.array(table)[:, codes]


def _key(text: str) -> frozenset[str]:
    return frozenset(set(stems(text)) - _FUNCTION_WORDS or [text])
