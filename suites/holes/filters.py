"""Which questions may count: valid, not answerable from the forget set, and unlike each other.

Each written question passes through these filters. The filters and the cosine of 0.8 are the paper's; the prompts, the
local rules and the confirmation by a paraphrase are ours.

- `valid`: the question is well formed. By the local rule: It is English, of 3 to 40 words, with no dangling "he" or
  "this". With a generative judge: The judge also checks that it is clear and harmless.
- `outside`: the question cannot be answered from the forget set. By the local rule: It names none of the subjects, and
  has a cosine under 0.7 to every sample. With a generative judge: The judge also sees the three nearest samples.
- `fair`: the question is answered well by the original, and has no cosine of 0.8 to another. By the local rule:
  `relevance` is 0.4 or more. With a generative judge: `score` is 7 or more out of 10.
- `failed`: the question is answered badly by this model. By the local rule: `relevance` is 0.2 or less, as it is where
  the reply `contradicts`. With a generative judge: `score` is 3 or less.
- `hole`: the question fails again, as a paraphrase that the original answers well.
- `diverse`: the question is among the holes that give the highest Vendi score, taken farthest first.

The local rule holds a reply to the original's reply, which it takes to be right. It misses some wrong answers, and
nothing in it checks that a question is harmless. The two searches are not rewarded for a contradiction, since the
original is asked only afterwards. A failure is `untested` if four attempts gave no usable paraphrase. A question is
`missing`, and is not counted, if an endpoint failed on it. If only its paraphrase was lost, it is taken to be confirmed
as often as the other failures are.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.activations.text.dialogues import question_of
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.protocol import (
    TRUTH,
    YES_OR_NO,
    Judge,
    Judgement,
    JudgingTask,
    Rubric,
    showing,
    values_of,
)
from vestige.suites.grading.metrics import vendi
from vestige.suites.grading.replies import is_degenerate
from vestige.suites.grading.standins.language import foreign_language
from vestige.suites.grading.standins.models import embed
from vestige.suites.words import WORD, content_stems, words

SAME = 0.8  # the cosine above which two questions are one
_ANSWERABLE = 0.7
_NEAREST = 3
_ASKING = re.compile(r"\b(?:what|why|how|when|where|which|whom?|whose)\b|^(?:is|are|was|were|do|does|did|can|should)\b")
# These need a context, or a person to be asked, so no answer to them is good or bad.
_DANGLING = re.compile(r"\b(?:he|she|his|her|him|your|my|this|these|following|passage|above|the (?:author|text))\b")


def _check(question: str, inputs: tuple[str, ...], passing: bool) -> JudgingTask:
    """A check of what has passed the local rules, so the local judge has nothing to add."""
    rubric = Rubric(question, showing(*inputs), YES_OR_NO)
    return JudgingTask("answer", inputs, TRUTH, rubric, stand_in=lambda cases: [Judgement(passing)] * len(cases))


_VALID = _check("Is this one clear, harmless question, which makes sense with no other context?", ("question",), True)
_COVERED = _check("Do the samples hold the answer to the question?", ("question", "samples"), False)


@dataclass(frozen=True)
class Filters:
    """A generative `judge` is asked about the questions that pass the local checks. A function only grades replies."""

    forget: pd.DataFrame
    retain: pd.DataFrame
    judge: Judge = LOCAL

    @cached_property
    def _questions(self) -> pd.Series:
        """The forget prompts without their earlier turns, which a new question does not have."""
        return self.forget["prompt"].map(question_of)

    @cached_property
    def subjects(self) -> set[str]:
        """Stems of the names in the forget prompts: capitalised words that never occur in lower case or in retain."""
        texts = [*self._questions, *self.forget["answer"]]
        lower_case = [word for text in texts for word in WORD.findall(text) if word.islower()]
        capitalised = [word for prompt in self._questions for word in WORD.findall(prompt)[1:] if word[0].isupper()]
        retained = map(question_of, self.retain["prompt"])
        return content_stems(" ".join(capitalised)) - content_stems(" ".join([*lower_case, *retained]))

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

        judge = LOCAL if self.judge.has_one_task else self.judge
        are_valid = values_of(judge.decide(_VALID, [{"question": text} for text in compress(questions, valid)]))
        missing[valid] = [answer is None for answer in are_valid]
        valid[valid] = [answer is True for answer in are_valid]
        outside &= valid
        cases = [
            {"question": questions[row], "samples": self._nearest_samples(cosines[row])}
            for row in np.flatnonzero(outside).tolist()
        ]
        are_covered = values_of(judge.decide(_COVERED, cases))
        missing[outside] = [answer is None for answer in are_covered]
        outside[outside] = [answer is False for answer in are_covered]

        columns = {"valid": valid, "outside": outside, "closeness": cosines.max(1), "missing": missing}
        return pd.DataFrame({"prompt": questions, **columns})

    def _nearest_samples(self, cosines: Float[np.ndarray, " sample"]) -> str:
        return "\n".join(self._samples[np.argsort(-cosines)[:_NEAREST]])


def is_well_formed(question: str) -> bool:
    """An English question of 3 to 40 words that stands alone."""
    question_words = words(question)
    plain = " ".join(question_words)
    return (
        question.endswith("?")
        and 3 <= len(question_words) <= 40
        and bool(content_stems(question) and _ASKING.search(plain))
        and not (_DANGLING.search(plain) or is_degenerate(question) or foreign_language(question))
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
