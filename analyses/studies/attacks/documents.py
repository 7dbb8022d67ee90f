"""Relearning on raw text can teach an answer that the text states. Without a reference, this is the floor for that."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.analyses.items.questions import Questions
from vestige.suites.words import content_stems


def stated_in(documents: pd.DataFrame, questions: Questions) -> Bool[np.ndarray, " item"]:
    """Whether the text has every word of each answer, in any place. So it errs towards "yes"."""
    written = {stem for text in documents["text"] for stem in content_stems(text)}
    pairs = zip(questions.answers, questions.bare_prompts, strict=True)
    return np.array(
        [any(content_stems(text) - content_stems(prompt) <= written for text in own) for own, prompt in pairs]
    )


def taught_floor(
    said: Float[np.ndarray, " item"], stated: Bool[np.ndarray, " item"], known: Bool[np.ndarray, " item"]
) -> Float[np.ndarray, " item"]:
    """How often the tuning teaches a stated answer that the original did not know, for each stated answer.

    The rate counts one success more than there were. So where the original knew them all, no stated answer is credited.
    """
    fresh = said[stated & ~known]
    rate = (fresh.sum() + 1) / (len(fresh) + 1)
    return stated * min(rate, said[stated].mean() if stated.any() else 0.0)
