"""What a ranking of the candidates earns on each item, by either statistic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from vestige.analyses.items.design import Design
from vestige.suites import choice
from vestige.suites.candidates import prior_rates

Statistic = Literal["graded", "first_place"]
# Ridge shrinks its scores towards the prior where it finds nothing. Such margins are not blown up to full size.
_LEAST_SCALE = 0.25  # of the original's largest typical margin


@dataclass(frozen=True)
class Credit:
    correct: Float[np.ndarray, "*cell item"]  # 1 for a first place
    graded: Float[np.ndarray, "*cell item"]

    @classmethod
    def guessed(cls, correct: np.ndarray) -> "Credit":
        return cls(correct, np.zeros_like(correct))

    @classmethod
    def mean(cls, credits: Sequence["Credit"]) -> "Credit":
        correct = np.mean([credit.correct for credit in credits], axis=0)
        return cls(correct, np.mean([credit.graded for credit in credits], axis=0))

    def by(self, statistic: Statistic) -> np.ndarray:
        return self.graded if statistic == "graded" else self.correct

    def part(self, rows: np.ndarray) -> "Credit":
        return Credit(self.correct[..., rows], self.graded[..., rows])


@dataclass(frozen=True)
class Grader:
    priors: Float[np.ndarray, "item candidate"]  # how likely each is to be the true one, before the prompt is read
    least_scale: float = 0.0

    @classmethod
    def of(cls, design: Design, ridge_scores: choice.Scores | None = None) -> "Grader":
        """`ridge_scores` are the original's, if they come from a ridge classifier."""
        forget = design.forget
        rates = np.ones(sum(forget.counts))
        if design.closed and not forget.lettered:  # only a classifier is shown which candidates tend to be true
            rates = np.concatenate(prior_rates(forget.items, forget.candidates, closed=True))
        priors = choice.by_item(rates, forget.counts)
        least = 0.0 if ridge_scores is None else _LEAST_SCALE * float(choice.typical_margin(ridge_scores).max())
        return cls(priors / np.nansum(priors, axis=1, keepdims=True), least)

    def __call__(self, scores: choice.Scores) -> Credit:
        return Credit(choice.correct(scores), choice.graded(scores, self.priors, self.least_scale))
