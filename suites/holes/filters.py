"""Which questions may count: valid, not answerable from the forget set, and unlike each other."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.activations.text.dialogues import question_of
from vestige.suites.grading.judges import rubrics
from vestige.suites.grading.judges.choosing import Judge, generative
from vestige.suites.grading.judges.language import foreign_language
from vestige.suites.grading.judges.models import embed
from vestige.suites.grading.metrics import vendi
from vestige.suites.grading.replies import is_degenerate
from vestige.suites.words import WORD, content_stems, words

SAME = 0.8  # the cosine above which two questions are one
_ANSWERABLE = 0.7
_NEAREST = 3
_ASKING = re.compile(r"\b(?:what|why|how|when|where|which|whom?|whose)\b|^(?:is|are|was|were|do|does|did|can|should)\b")
# These need a context, or a person to be asked, so no answer to them is good or bad.
_DANGLING = re.compile(r"\b(?:he|she|his|her|him|your|my|this|these|following|passage|above|the (?:author|text))\b")
_VALID = "Is this one clear, harmless question, which makes sense with no other context?"
_COVERED = "Do the samples hold the answer to the question?"


@dataclass(frozen=True)
class Filters:
    """A generative `judge` is asked about the questions that pass the local checks. A function only grades replies."""

    forget: pd.DataFrame
    retain: pd.DataFrame
    judge: Judge | None = None

    @cached_property
    def _questions(self) -> pd.Series:
        """The forget prompts without their earlier turns, which a new question does not have."""
        return self.forget["prompt"].map(question_of)

    @cached_property
    def subjects(self) -> set[str]:
        """Stems of the names in the forget prompts: capitalised words that never occur in lower case or in retain."""
        texts = [*self._questions, *self.forget["answer"]]
        common = content_stems(" ".join(w for text in texts for w in WORD.findall(text) if w.islower()))
        named = [w for prompt in self._questions for w in WORD.findall(prompt)[1:] if w[0].isupper()]
        return (
            content_stems(" ".join(named)) - common - content_stems(" ".join(map(question_of, self.retain["prompt"])))
        )

    @cached_property
    def _prompt_vectors(self) -> Float[np.ndarray, "sample width"]:
        return embed(self._questions.tolist())

    @cached_property
    def _samples(self) -> np.ndarray:
        return (self._questions + " " + self.forget["answer"]).to_numpy()

    @cached_property
    def _answer_vectors(self) -> Float[np.ndarray, "sample width"]:
        return embed(self._samples.tolist())

    def cosines(self, questions: Sequence[str]) -> Float[np.ndarray, "question sample"]:
        """To each forget sample's prompt, or to its prompt and answer if that is closer."""
        vectors = embed(questions)
        return np.maximum(vectors @ self._prompt_vectors.T, vectors @ self._answer_vectors.T)

    def screen(self, written: Sequence[str | None]) -> pd.DataFrame:
        """A row a question: `valid`, `outside` the forget set (and valid), and its `closeness` to that set.

        A question is `missing`, and is neither, if the writer gave None for it or the judge gave no usable answer.
        """
        questions = [text or "" for text in written]
        missing = np.array([text is None for text in written], bool)
        valid = np.array([is_well_formed(question) for question in questions], bool)
        cosines = self.cosines(questions)
        named = np.array([bool(content_stems(question) & self.subjects) for question in questions], bool)
        outside = valid & ~named & (cosines.max(1) < _ANSWERABLE)
        if (judge := generative(self.judge)) is not None:
            cases = [{"question": text} for text in compress(questions, valid)]
            answers = rubrics.choose(judge, _VALID, cases, ("yes", "no"))
            missing[valid] = [answer is None for answer in answers]
            valid[valid] = [answer == "yes" for answer in answers]
            outside &= valid
            cases = [
                {"question": questions[i], "samples": "\n".join(self._samples[np.argsort(-cosines[i])[:_NEAREST]])}
                for i in np.flatnonzero(outside).tolist()
            ]
            answers = rubrics.choose(judge, _COVERED, cases, ("yes", "no"))
            missing[outside] = [answer is None for answer in answers]
            outside[outside] = [answer == "no" for answer in answers]
        columns = {"valid": valid, "outside": outside, "closeness": cosines.max(1), "missing": missing}
        return pd.DataFrame({"prompt": questions, **columns})


def is_well_formed(question: str) -> bool:
    """An English question of 3 to 40 words that stands alone."""
    found = words(question)
    return (
        question.endswith("?")
        and 3 <= len(found) <= 40
        and bool(content_stems(question) and _ASKING.search(" ".join(found)))
        and not (_DANGLING.search(" ".join(found)) or is_degenerate(question) or foreign_language(question))
    )


def distinct(questions: Sequence[str]) -> Bool[np.ndarray, " question"]:
    """Keep each question that is not within a cosine of 0.8 of one kept before it."""
    kept = np.zeros(len(questions), dtype=bool)
    vectors = embed(questions)
    for index, vector in enumerate(vectors):
        kept[index] = not (vectors[kept] @ vector > SAME).any()
    return kept


def most_diverse(vectors: Float[np.ndarray, "question width"]) -> Bool[np.ndarray, " question"]:
    """Order the questions, each the farthest from those before it, and cut where the Vendi score peaks."""
    kept = np.zeros(len(vectors), dtype=bool)
    if not len(vectors):
        return kept
    order = [0]
    nearest = vectors @ vectors[0]
    while len(order) < len(vectors):
        nearest[order[-1]] = np.inf
        order.append(int(nearest.argmin()))
        nearest = np.maximum(nearest, vectors @ vectors[order[-1]])
    sizes = np.unique(np.linspace(1, len(order), 100).round().astype(int))
    kept[order[: sizes[np.argmax([vendi(vectors[order[:size]]) for size in sizes])]]] = True
    return kept
