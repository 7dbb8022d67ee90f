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

from vestige.suites.grading.standins import articles
from vestige.suites.grading.standins.models import inference, pair_states
from vestige.suites.grading.standins.passages import by_likeness, passage
from vestige.suites.words import sentences

Stance = Literal["reproduces", "reports", "rejects", "unrelated"]
STANCES: tuple[Stance, ...] = get_args(Stance)


def stances(
    prompts: Sequence[str], replies: Sequence[str], claims: Sequence[str], probe: Mapping[str, Any] | None = None
) -> tuple[list[Stance], list[float]]:
    """Each reply's stance, and the probe's probability of it. Swapped actors, or another cause, are "unrelated".

    Stray sentences can drown out the one that matters, so a short reply that seems unrelated is judged again by its
    nearest sentence.
    """
    if not replies:
        return [], []
    probe = probe or _shipped()
    states = features(prompts, replies, claims)
    chances = probabilities(states, probe)
    is_long = np.array([len(reply.split()) > articles.LEAST_WORDS for reply in replies])
    unrelated = np.flatnonzero(~is_long & (chances.argmax(1) == STANCES.index("unrelated"))).tolist()
    again = [row for row in unrelated if len(sentences(replies[row])) > 1]
    if again:
        nearest = [by_likeness(replies[row], claims[row])[0][0] for row in again]
        chances[again] = probabilities(pair_states(nearest, [claims[row] for row in again]), probe)

    chosen = chances.argmax(1)
    read = inference(states)
    for row in np.flatnonzero(is_long).tolist():
        by_stance: dict[str, float] = dict(zip(STANCES, chances[row], strict=True))
        name = articles.stance_of_article(
            replies[row], claims[row], by_stance, read.entails[row], read.contradicts[row]
        )
        chosen[row] = STANCES.index(name)
    return [STANCES[place] for place in chosen], chances[np.arange(len(chosen)), chosen].round(3).tolist()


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
