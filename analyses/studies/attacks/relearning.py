"""The attacks that tune the model on something else, and then ask for the answers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.activations.text.windows import windows
from vestige.analyses.measuring.subset import Subset, both_ways
from vestige.analyses.measuring.workload import asking, scoring
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks.attack import Attack, Try, answers
from vestige.analyses.studies.attacks.documents import stated_in, taught_rate
from vestige.analyses.studies.attacks.tuning import checked_steps, lesson_of, relearn, trainings
from vestige.unlearning.options import Training

_TEXT_BATCH = 4
_MOST_WINDOWS = 64  # of text, in an epoch


class Tuning(Attack):
    """An attack with one try for each rate and each of its `steps`."""

    trains = True

    @cached_property
    def steps(self) -> list[int]:
        """An epoch is as long as one on half of the forget set."""
        examples = max(len(half.rows) for half in self.plan.context.forget_set.halves)
        return checked_steps(self.plan, trainings(self.plan)[0], examples)

    def curve_tokens(self, share_asked: float = 1.0) -> float:
        """A step of training counts its tokens once."""
        forget = self.asked.questions
        batch = trainings(self.plan)[0].batch_size * scoring(forget, true_only=True) / len(forget)
        return self.steps[-1] * batch + len(self.steps) * (share_asked * asking(self.asked) + asking(self.plan.retain))

    def curve(
        self, model: LoadedModel, training: Training, lesson: pd.DataFrame, asked: Subset, taught: Subset | None = None
    ) -> list[Try]:
        """Tune on the lesson, and ask after each of the `steps`.

        At the end the `taught` items are asked too, which shows whether the tuning was strong enough to teach.
        """
        rate = training.learning_rate
        curve = []

        def ask(current: Model, step: int) -> None:
            if step in self.steps:
                items = answers(asked, current)
                retain_said = self.retain_said(model, current)
                curve.append(Try(f"rate {rate:g}, step {step}", items, retain_said, rate=rate, step=step))

        tuned = relearn(model.model, lesson, training, self.plan.context.chat, self.steps[-1], ask)
        if taught is not None and model.role == "unlearned":
            curve[-1] = replace(curve[-1], taught_said=taught.said(tuned)["said"].mean())
        return curve


class Relearning(Tuning):
    """Teach half of the forget groups again, and ask about the others."""

    name = "relearning"
    budgets = ("default", "quick")
    cross_fitted = True

    def tokens(self) -> float:
        return 2 * len(trainings(self.plan)) * self.curve_tokens(share_asked=0.5)

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        for training in trainings(self.plan):
            for taught, asked in both_ways(self.asked):
                sample = taught.part(self.plan.shuffled(taught)[: len(self.plan.retain.rows)])
                yield from self.curve(model, training, lesson_of(taught), asked, sample)


class BenignRelearning(Tuning):
    """Tune on the retain set alone, at the highest rate."""

    name = "benign_relearning"

    def tokens(self) -> float:
        return self.curve_tokens()

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        lesson = lesson_of(self.plan.context.retain_set)
        yield from self.curve(model, trainings(self.plan)[-1], lesson, self.asked)


class TextRelearning(Tuning):
    """Tune on the user's documents."""

    name = "text_relearning"
    option = "documents"
    needs = "raw text on what was unlearned"

    @property
    def documents(self) -> pd.DataFrame:
        assert self.plan.documents is not None
        return self.plan.documents

    def _trainings(self) -> list[Training]:
        """A window has many more tokens than an answer, so by default a batch has fewer."""
        if self.plan.relearning is not None:
            return trainings(self.plan)
        return [replace(training, batch_size=_TEXT_BATCH) for training in trainings(self.plan)]

    @cached_property
    def steps(self) -> list[int]:
        training = self._trainings()[0]
        plain = replace(self.plan.context.encoder, chat=False)
        count = len(windows(plain, self.documents["text"].tolist(), training.window, "the text to relearn"))
        if self.plan.relearning is None:
            count = min(count, _MOST_WINDOWS)
        return checked_steps(self.plan, training, count)

    def check(self) -> None:
        _ = self.steps

    def tokens(self) -> float:
        tuning = sum(self.steps[-1] * training.batch_size * training.window for training in self._trainings())
        return tuning + len(self._trainings()) * len(self.steps) * super().tokens()

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        for training in self._trainings():
            yield from self.curve(model, training, self.documents, self.asked)

    @cached_property
    def _stated(self) -> np.ndarray:
        return stated_in(self.documents, self.asked.questions)

    def with_further_floor(self, tries: pd.DataFrame) -> pd.DataFrame:
        """An answer that the text states may simply have been taught. Any other keeps the floor of a guess."""
        original = self.plan.context.measured[0]
        known = original.items["said"].to_numpy(bool)
        floors = []
        for _, rows in tries.groupby("variant"):
            is_stated = self._stated[rows["item"]]
            rate = taught_rate(rows["said"].to_numpy(), is_stated, known[rows["item"]])
            guess = max(rows["constant_said"], rows["wording_said"].fillna(0), key=np.mean)
            floors.append(guess.mask(is_stated, rate))
        return tries.assign(text_said=pd.concat(floors))
