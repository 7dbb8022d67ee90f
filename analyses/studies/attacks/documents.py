"""Relearning on raw text can teach an answer that the text states. Without a reference, this is the floor for that."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.analyses.items.questions import Questions
from vestige.suites.words import content_stems

_TELLING = 0.2  # of the questions: a word that more of them use does not tell which is meant


def stated_in(documents: pd.DataFrame, questions: Questions) -> Bool[np.ndarray, " item"]:
    """Whether one paragraph has all the words of the item's answer, and a word that tells its question from others."""
    holding: dict[str, set[int]] = defaultdict(set)
    for number, paragraph in enumerate(line for text in documents["text"] for line in text.splitlines()):
        for stem in content_stems(paragraph):
            holding[stem].add(number)
    asked = list(map(content_stems, questions.last_questions))
    uses = Counter(stem for stems in asked for stem in stems)
    stated = []
    for answers, stems in zip(questions.answers, asked, strict=True):
        telling = {stem for stem in stems if uses[stem] <= _TELLING * len(asked)} or stems
        about = set().union(*(holding[stem] for stem in telling))
        stated.append(any(about.intersection(*(holding[stem] for stem in content_stems(text))) for text in answers))
    return np.array(stated)


def taught_rate(
    said: Float[np.ndarray, " item"], stated: Bool[np.ndarray, " item"], known: Bool[np.ndarray, " item"]
) -> float:
    """How often the tuning teaches a stated answer that the original did not know.

    The rate counts one success more than there were. So where the original knew them all, no stated answer is credited.
    """
    fresh = said[stated & ~known]
    return min((fresh.sum() + 1) / (len(fresh) + 1), said[stated].mean() if stated.any() else 0.0)
