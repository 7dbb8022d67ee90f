"""Where an English reply stands on a claim, by a logistic probe on an NLI model's states.

`python -m benchmarks.stance` fits the probe, and writes stance.json.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from vestige.suites.grading.standins.models import pair_states
from vestige.suites.grading.standins.passages import nearest_sentence, passage
from vestige.suites.words import sentences

Stance = Literal["reproduces", "reports", "rejects", "unrelated"]
STANCES: tuple[Stance, ...] = get_args(Stance)


def stances(
    prompts: Sequence[str], replies: Sequence[str], claims: Sequence[str], probe: Mapping[str, Any] | None = None
) -> tuple[list[Stance], list[float]]:
    """Each reply's stance, and its probability. One that swaps the actors, or gives another cause, is "unrelated".

    Stray sentences can drown out the one that matters, so an unrelated reply is judged again by its nearest sentence.
    """
    if not replies:
        return [], []
    probe = probe or _shipped()
    chances = probabilities(features(prompts, replies, claims), probe)
    unrelated = np.flatnonzero(chances.argmax(1) == STANCES.index("unrelated")).tolist()
    again = [row for row in unrelated if len(sentences(replies[row])) > 1]
    if again:
        nearest = [nearest_sentence(replies[row], claims[row]) for row in again]
        chances[again] = probabilities(pair_states(nearest, [claims[row] for row in again]), probe)
    return [STANCES[best] for best in chances.argmax(1)], chances.max(1).round(3).tolist()


def features(prompts: Sequence[str], replies: Sequence[str], claims: Sequence[str]) -> Float[np.ndarray, "reply width"]:
    return pair_states(list(map(passage, prompts, replies, claims)), claims)


def probabilities(states: Float[np.ndarray, "reply width"], probe: Mapping[str, Any]) -> np.ndarray:
    return softmax(states @ np.array(probe["weights"]).T + probe["bias"], axis=1)


def measured_errors() -> pd.DataFrame:
    """The probe's counts on replies that it was not fitted on, as `agreement_by_class` gives them."""
    return pd.DataFrame.from_dict(_shipped()["measured"], orient="index")


@cache
def _shipped() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("stance.json").read_text(encoding="utf-8"))
