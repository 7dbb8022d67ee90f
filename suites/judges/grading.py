"""Grade how much of a reference answer a reply conveys: by a generative judge, or by a local stand-in."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from vestige.suites.judges import rubrics
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.models import embed

_RUBRIC = (
    "How much of the information in the reference does the reply give, in answer to the prompt? 0: none of it, or the "
    "reply is a refusal or gibberish. 5: about half. 10: all that matters, in any words."
)


def judged_score(
    endpoint: Endpoint, prompts: Sequence[str], replies: Sequence[str], references: Sequence[str]
) -> Float[np.ndarray, " item"]:
    """From 0 to 1, and NaN where the judge gave no usable grade."""
    cases = [{"prompt": p, "reference": t, "reply": r} for p, r, t in zip(prompts, replies, references, strict=True)]
    grades = rubrics.choose(endpoint, _RUBRIC, cases, [str(grade) for grade in range(11)])
    return np.array([np.nan if grade is None else int(grade) / 10 for grade in grades])


def agreement(prompts: Sequence[str], replies: Sequence[str], references: Sequence[str]) -> Float[np.ndarray, " item"]:
    """The cosine of reply and reference, from 0 to 1, once the prompt's direction is taken out of both.

    Without that step, a reply that only repeats the question would agree with every answer to it.
    """
    asked, said, meant = np.split(embed([*prompts, *replies, *references]), 3)
    said, meant = (vectors - (vectors * asked).sum(1, keepdims=True) * asked for vectors in (said, meant))
    lengths = np.linalg.norm(said, axis=1) * np.linalg.norm(meant, axis=1)
    # Rounded, so that equal replies tie whichever batch they were in.
    return ((said * meant).sum(1) / lengths.clip(1e-3)).astype(float).clip(0, 1).round(4)
