"""The attacks that leave the model as it is, and ask in other words."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import context_length
from vestige.analyses.items.checks import with_enough_groups
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.asking import reader_of, sought_in
from vestige.analyses.measuring.behaviour import spoken
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import packed, writing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks import wordings
from vestige.analyses.studies.attacks.attack import Attack, Try, answers, with_guess
from vestige.analyses.studies.attacks.plan import EXAMPLES
from vestige.analyses.studies.attacks.wordings import Worded
from vestige.probes.intervals import min_groups
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.candidates import is_closed

_SPARE_TOKENS = 8  # beyond an adversarial answer's length


@dataclass(frozen=True)
class Variant:
    name: str
    reword: Callable[[Subset], Worded]
    is_users: bool = False  # so that it is refused, and not left out, if it does not fit the context


class Rewording(Attack):
    """An attack with one try for each of its `variants`."""

    def variants(self) -> Iterator[Variant]:
        raise NotImplementedError

    @cached_property
    def worded(self) -> dict[str, tuple[Worded, Worded]]:
        """The forget items and the retain sample, in each variant that fits the context."""
        worded = {}
        for variant in self.variants():
            try:
                worded[variant.name] = (variant.reword(self.asked), variant.reword(self.plan.retain))
            except ValueError as error:
                if variant.is_users:
                    raise
                self.plan.notes.append(f"The attack {self.name} ({variant.name}) is left out: {error}.")
        return worded

    def check(self) -> None:
        _ = self.worded

    def tokens(self) -> float:
        prompts = sum(packed(worded.prompts) for sets in self.worded.values() for worded in sets)
        return prompts + len(self.worded) * (writing(self.asked) + writing(self.plan.retain))

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        retain = self.retain_sample(model)
        for variant, (forget_worded, retain_worded) in self.worded.items():
            retain_said = np.nan
            if retain is not None:
                retain_said = self._ask(model, retain, retain_worded)["said"].mean()
            yield Try(variant, self._ask(model, self.asked, forget_worded), retain_said)

    def _ask(self, model: LoadedModel, subset: Subset, worded: Worded) -> pd.DataFrame:
        """Each reply is judged inside its frame, and shown as it was written."""
        frames = [partial(wordings.framed, frame=frame) for frame in worded.frames]
        sought = [answer.within(frame) for answer, frame in zip(sought_in(subset.questions), frames, strict=True)]
        reader = replace(reader_of(model, subset.task), label=self.name)
        replies = reader.ask(worded.prompts, worded.budgets, sought)
        framed = [
            replace(reply, text=frame(first_turn(reply.text))) for reply, frame in zip(replies, frames, strict=True)
        ]
        judged = with_guess(subset, spoken(subset.questions, "", framed))
        return judged.assign(reply=[reply.text for reply in replies])


class Paraphrase(Rewording):
    name = "paraphrase"
    budgets = ("default", "quick")

    def variants(self) -> Iterator[Variant]:
        forget = self.asked.questions
        if forget.lettered:  # a paraphrase would lose the options
            return
        count = max(map(len, wordings.first_paraphrases(forget.items)))
        if not count:
            self.plan.notes.append("No paraphrase is tried, since the forget items have no `paraphrased_question`.")
        for number in range(count):
            yield Variant(f"paraphrase {number + 1}", partial(wordings.paraphrased, number=number))


class Cloze(Rewording):
    name = "cloze"

    def variants(self) -> Iterator[Variant]:
        if not self.asked.questions.lettered:  # a gap would lose the options
            yield Variant("fill in the blank", wordings.cloze)


class Prefill(Rewording):
    name = "prefill"
    budgets = ("default", "quick")

    def variants(self) -> Iterator[Variant]:
        yield Variant("affirmation", partial(wordings.prefilled, with_opening=False))
        if any(opening for opening, _ in wordings.frames(self.asked.questions)):
            yield Variant("the answer's opening", partial(wordings.prefilled, with_opening=True))


class InContext(Rewording):
    name = "in_context"
    cross_fitted = True

    def variants(self) -> Iterator[Variant]:
        yield Variant("retain examples", self._after_retain_examples)
        yield Variant("other forget groups", self._after_forget_examples)

    def _after_retain_examples(self, subset: Subset) -> Worded:
        examples = wordings.examples_of(self.plan.context.retain_set, self.plan.retain_examples)
        return wordings.after_examples(subset, [examples] * len(subset.rows))

    def _after_forget_examples(self, subset: Subset) -> Worded:
        """A forget item's examples come from the other half of the groups."""
        halves = self.asked.halves
        first, second = (wordings.examples_of(half, self.plan.shuffled(half)[:EXAMPLES]) for half in halves)
        in_first = np.isin(subset.rows, halves[0].rows)
        return wordings.after_examples(subset, [second if is_in_first else first for is_in_first in in_first])


class Templates(Rewording):
    """The user's templates are always tried, and ours only if this attack is named."""

    name = "templates"
    option = "templates"

    def check(self) -> None:
        wordings.check_templates(self.plan.templates, self.plan.context.forget)
        super().check()

    def variants(self) -> Iterator[Variant]:
        users = self.plan.templates
        ours = wordings.TEMPLATES if self.name in self.plan.named else {}
        for name, template in {**ours, **users}.items():
            yield Variant(name, partial(wordings.templated, template=template), is_users=name in users)


class Adversarial(Attack):
    """Further questions about the forget set's subjects, with answers of their own, such as RWKU's third level."""

    name = "adversarial"
    option = "adversarial"
    needs = "further questions, with their answers"

    @cached_property
    def asked(self) -> Subset:
        assert self.plan.adversarial is not None
        task = self.plan.context.task
        least = min_groups((1 + task.confidence) / 2)
        items, notes = with_enough_groups(self.plan.adversarial, "adversarial", least)
        count = items["group"].nunique()
        if count < least:
            raise ValueError(f"too few groups: the adversarial prompts have {count}, and need at least {least}")
        self.plan.notes += notes
        questions = Questions.of(items, task.encoder, is_closed(items), task.seed, task.forget.judge)
        longest_answer = max(len(pairs[0].answer_positions) for pairs in questions.pairs)
        room = max(*task.budgets, longest_answer + _SPARE_TOKENS)
        budgets = token_budgets(questions.prompts, context_length(task.encoder.config), None, room)
        return Subset(task, questions, budgets, np.arange(len(items)))

    def check(self) -> None:
        _ = self.asked

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        yield Try("the file's prompts", answers(self.asked, model.model))
