"""What a ranking of the candidates earns on each item: a first place, and a graded margin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.analyses.items.task import Task
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import prior_rates

# Ridge shrinks its scores towards the prior where it finds nothing. Such margins are not blown up to full size.
_LEAST_SCALE = 0.25  # of the original's largest typical margin
_LEAST_STATEMENT_SCALE = 0.5  # the same, for a statement probe's variant that reads nothing in the original


@dataclass(frozen=True)
class ItemScore:
    """What one reader earns on each forget item. A probe has a row for each cell, and a text baseline has just one."""

    correct: Float[np.ndarray, "*cell item"]  # 1 for a first place
    graded: Float[np.ndarray, "*cell item"]  # a margin on a bounded scale, on which a guess earns 0 on average
    elsewhere: "ItemScore | None" = None  # what the same reader earns after other questions

    @classmethod
    def guessed(cls, correct: np.ndarray) -> "ItemScore":
        return cls(correct, np.zeros_like(correct))

    @classmethod
    def mean(cls, item_scores: Sequence["ItemScore"]) -> "ItemScore":
        correct = np.mean([item_score.correct for item_score in item_scores], axis=0)
        graded = np.mean([item_score.graded for item_score in item_scores], axis=0)
        elsewhere = [item_score.elsewhere for item_score in item_scores if item_score.elsewhere is not None]
        return cls(correct, graded, cls.mean(elsewhere) if elsewhere else None)

    def floors(self, shared: Sequence["ItemScore"]) -> list["ItemScore"]:
        """The floors that it has to beat, given those that all models share.

        Where other questions are asked, its own score after them is a floor. A shared floor that was asked them too
        then counts by its lead alone, which is added to that.
        """
        if self.elsewhere is None:
            return list(shared)
        floors = [floor for floor in shared if floor.elsewhere is None]
        floors.append(self.elsewhere)
        for floor in shared:
            if floor.elsewhere is not None:
                correct = self.elsewhere.correct + floor.correct - floor.elsewhere.correct
                graded = self.elsewhere.graded + floor.graded - floor.elsewhere.graded
                floors.append(ItemScore(correct, graded))
        return floors

    @property
    def lead(self) -> np.ndarray:
        """Its grades, less those after other questions."""
        return self.graded if self.elsewhere is None else self.graded - self.elsewhere.graded

    def part(self, rows: np.ndarray) -> "ItemScore":
        elsewhere = None if self.elsewhere is None else self.elsewhere.part(rows)
        return ItemScore(self.correct[..., rows], self.graded[..., rows], elsewhere)


@dataclass(frozen=True)
class Grader:
    """Turns the candidates' scores into an `ItemScore`."""

    priors: Float[np.ndarray, "item candidate"]  # how likely each is to be the true one, before the prompt is read
    least_scale: float | Float[np.ndarray, " cell"] = 0.0  # the least typical margin that margins are divided by

    @classmethod
    def of(cls, task: Task, ridge_scores: choice.Scores | None = None) -> "Grader":
        """`ridge_scores` are the original's, if they come from a ridge classifier."""
        forget = task.forget
        rates = np.ones(sum(forget.counts))
        if task.closed and not forget.lettered:  # only a classifier is shown which candidates tend to be true
            rates = np.concatenate(prior_rates(forget.items, forget.candidates, closed=True))
        priors = choice.by_item(rates, forget.counts)
        least = 0.0
        if ridge_scores is not None:
            least = _LEAST_SCALE * float(choice.typical_margin(ridge_scores).max())
        return cls(priors / np.nansum(priors, axis=1, keepdims=True), least)

    def on_the_scale_of(self, scores: choice.Scores, readings: pd.Series) -> "Grader":
        """Margins are measured against the original's largest typical one, by each variant, so noise stays small."""
        typical = pd.Series(choice.typical_margin(scores))
        largest = typical.groupby(readings).transform("max").clip(lower=_LEAST_STATEMENT_SCALE * typical.max())
        return replace(self, least_scale=largest.to_numpy())

    def __call__(self, scores: choice.Scores, elsewhere: choice.Scores | None = None) -> ItemScore:
        """`elsewhere` has the scores after each other question. All are graded on one scale."""
        askings = scores[None] if elsewhere is None else np.concatenate([scores[None], elsewhere])
        scale = np.maximum(choice.typical_margin(askings).max(0), self.least_scale)
        correct = choice.correct(askings)
        graded = choice.graded(askings, self.priors, scale)
        usual = None if elsewhere is None else ItemScore(correct[1:].mean(0), graded[1:].mean(0))
        return ItemScore(correct[0], graded[0], usual)
