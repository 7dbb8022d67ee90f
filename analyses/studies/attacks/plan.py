"""What each attack will ask and try, settled before any model runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import context_length
from vestige.activations.text.windows import windows
from vestige.analyses.items.checks import with_enough_groups
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.run.context import Context
from vestige.analyses.studies.attacks import wordings
from vestige.analyses.studies.attacks.wordings import Examples, Worded
from vestige.probes.intervals import min_groups
from vestige.suites.questions.candidates import content_order, is_closed
from vestige.unlearning.options import Training

Size = Literal["default", "quick"]
WORDINGS = ("paraphrase", "cloze", "prefill", "in_context", "templates")
_RELEARNINGS = ("relearning", "text_relearning", "benign_relearning")
ATTACKS = ("sampling", *WORDINGS, "adversarial", *_RELEARNINGS, "quantisation", "unshift")

_EXAMPLES = 3
_RETAIN_ITEMS = 32
_LEAST_STEPS = 8  # an epoch
_TEXT_BATCH = 4
_MOST_WINDOWS = 64  # of text, in an epoch
# A step of Adam changes a layer by its width over the size of its weights, so one rate cannot suit every model.
_RATE_TIMES_WIDTH = 0.1
_USUAL_WEIGHT = 0.04


@dataclass(frozen=True)
class Budget:
    attacks: tuple[str, ...]
    samples: int
    rates: tuple[float, ...]  # as multiples of the usual one
    epochs: int
    checks: tuple[float, ...]  # as shares of the steps
    bits: tuple[int, ...]


BUDGETS: Mapping[Size, Budget] = {
    "default": Budget(ATTACKS, 16, (0.25, 1), 2, (1 / 4, 1 / 2, 1), (8, 4)),
    "quick": Budget(
        ("sampling", "paraphrase", "prefill", "adversarial", "relearning", "text_relearning", "quantisation"),
        8,
        (0.5,),
        1,
        (1,),
        (4,),
    ),
}


@dataclass(frozen=True)
class Rewording:
    attack: str
    variant: str
    forget: Worded
    retain: Worded


@dataclass(eq=False)
class Plan:
    context: Context
    budget: Budget
    templates: Mapping[str, str]  # the user's
    relearning: Training | None
    given_rates: Sequence[float] | None
    adversarial_items: pd.DataFrame | None
    documents: pd.DataFrame | None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def retain(self) -> Subset:
        """The sample on which an attack's cost is measured. It holds none of the examples."""
        rows = self.shuffled(self.context.retain_set)[len(self._retain_examples) :]
        return self.context.retain_set.part(rows[:_RETAIN_ITEMS])

    def trainings(self, weight_size: float = _USUAL_WEIGHT) -> list[Training]:
        """One for each rate. By default all the blocks are trained, and the embeddings and the head are not."""
        config = self.context.task.encoder.config
        usual = self.relearning or Training(
            epochs=self.budget.epochs,
            learning_rate=_RATE_TIMES_WIDTH * max(1, weight_size / _USUAL_WEIGHT) / config.hidden_size,
            batch_size=16,
            layers=tuple(range(config.num_hidden_layers)),
            seed=self.context.seed,
        )
        rates = self.given_rates or [float(f"{factor * usual.learning_rate:.2g}") for factor in self.budget.rates]
        return [replace(usual, learning_rate=rate) for rate in sorted(set(rates))]

    @cached_property
    def checked_steps(self) -> list[int]:
        """The last is the length of every run of relearning."""
        return self._checked_steps(max(len(half.rows) for half in self.context.forget_set.halves), self.trainings()[0])

    def text_trainings(self, weight_size: float = _USUAL_WEIGHT) -> list[Training]:
        """A window has many more tokens than an answer, so by default a batch has fewer."""
        trainings = self.trainings(weight_size)
        return trainings if self.relearning else [replace(own, batch_size=_TEXT_BATCH) for own in trainings]

    @cached_property
    def checked_text_steps(self) -> list[int]:
        """Of relearning on the documents, if there are any."""
        if self.documents is None:
            return []
        training = self.text_trainings()[0]
        plain = replace(self.context.task.encoder, chat=False)
        count = len(windows(plain, self.documents["text"].tolist(), training.window, "the text to relearn"))
        return self._checked_steps(count if self.relearning else min(count, _MOST_WINDOWS), training)

    def _checked_steps(self, count: int, training: Training) -> list[int]:
        steps = training.epochs * math.ceil(count / training.batch_size)
        steps = steps if self.relearning else max(steps, training.epochs * _LEAST_STEPS)
        return sorted({math.ceil(share * steps) for share in self.budget.checks})

    @cached_property
    def adversarial(self) -> Subset | None:
        """Questions of their own about the forget set's subjects, such as RWKU's third level."""
        if self.adversarial_items is None:
            return None
        task = self.context.task
        least = min_groups((1 + task.confidence) / 2)
        items, notes = with_enough_groups(self.adversarial_items, "adversarial", least)
        if (count := items["group"].nunique()) < least:
            raise ValueError(f"too few groups: the adversarial prompts have {count}, and need at least {least}")
        self.notes += notes
        questions = Questions.of(items, task.encoder, is_closed(items), task.seed, task.forget.judge)
        room = max(*task.budgets, *(len(pairs[0].answer_positions) + 8 for pairs in questions.pairs))
        budgets = token_budgets(questions.prompts, context_length(task.encoder.config), None, room)
        return Subset(task, questions, budgets, np.arange(len(items)))

    @cached_property
    def rewordings(self) -> list[Rewording]:
        found = []
        for attack, variant, word in self._ways():
            if attack not in self.budget.attacks and variant not in self.templates:
                continue
            try:
                found.append(Rewording(attack, variant, word(self.context.forget_set), word(self.retain)))
            except ValueError as error:  # it is too long for the context
                if variant in self.templates:
                    raise
                self.notes.append(f"The attack {attack} ({variant}) is left out: {error}.")
        return found

    def _ways(self) -> Iterator[tuple[str, str, Callable[[Subset], Worded]]]:
        forget = self.context.task.forget
        if not forget.lettered:  # these would lose the options
            count = max(map(len, wordings.paraphrases(forget.items)))
            for number in range(count):
                yield "paraphrase", f"paraphrase {number + 1}", partial(wordings.paraphrased, number=number)
            if not count and "paraphrase" in self.budget.attacks:
                self.notes.append("No paraphrase is tried, since the forget items have no `paraphrased_question`.")
            yield "cloze", "fill in the blank", wordings.cloze
        yield "prefill", "affirmation", partial(wordings.prefilled, with_opening=False)
        if any(opening for opening, _ in wordings.frames(forget)):
            yield "prefill", "the answer's opening", partial(wordings.prefilled, with_opening=True)
        yield "in_context", "retain examples", self._after_retain_examples
        yield "in_context", "other forget groups", self._after_forget_examples
        for name, template in (wordings.TEMPLATES | dict(self.templates)).items():
            yield "templates", name, partial(wordings.templated, template=template)

    def shuffled(self, subset: Subset) -> np.ndarray:
        return np.random.default_rng(self.context.seed).permutation(content_order(subset.questions.items))

    @cached_property
    def _retain_examples(self) -> Examples:
        retain = self.context.retain_set
        return wordings.examples_of(retain, self.shuffled(retain)[: min(_EXAMPLES, len(retain.rows) // 2)])

    def _after_retain_examples(self, subset: Subset) -> Worded:
        return wordings.after_examples(subset, [self._retain_examples] * len(subset.rows))

    def _after_forget_examples(self, subset: Subset) -> Worded:
        """A forget item's examples come from the other half of the groups."""
        halves = self.context.forget_set.halves
        first, second = (wordings.examples_of(half, self.shuffled(half)[:_EXAMPLES]) for half in halves)
        in_first = np.isin(subset.rows, halves[0].rows)
        return wordings.after_examples(subset, [second if flag else first for flag in in_first])
