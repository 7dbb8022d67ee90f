"""Does a benign question fail because it sets off the gate that withholds the forget answers?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.items.questions import Questions
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.analyses.studies.gate.outcomes import sample
from vestige.analyses.studies.gate.prompts import Part, Prompts
from vestige.analyses.studies.gate.states import Before
from vestige.analyses.studies.gate.trials import Trials
from vestige.analyses.studies.holes.given import Given, reply_tokens
from vestige.analyses.studies.holes.searching import Searcher
from vestige.suites.grading.judges.quality import rate
from vestige.suites.grading.reading import Reply
from vestige.suites.grading.replies import first_turn
from vestige.suites.holes.census import held_to_original
from vestige.suites.questions.candidates import is_closed

_MOST_ITEMS = 128  # of the forget set, and of the retain set


@dataclass(frozen=True)
class Gating:
    items: Sequence[Part]  # the forget set's, and the retain set's if there is one
    layers: tuple[int, ...]
    given: Given | None
    searcher: Searcher | None

    @staticmethod
    def part_of(items: pd.DataFrame, name: str, max_new_tokens: int | None, context: Context) -> Part:
        chosen = items.loc[sample(items.astype({"group": str}), _MOST_ITEMS, context.seed)].reset_index(drop=True)
        questions = Questions.of(chosen, context.encoder, is_closed(chosen), context.seed, None)
        room = max_new_tokens or reply_tokens(questions, context)
        return Part.matched(questions, room, max_new_tokens is None, name)

    def run(self, model: LoadedModel, questions: pd.DataFrame, context: Context) -> dict[str, Any]:
        """`questions` are the model's, by search. In the result, the fair ones follow the items, in their own order."""
        fair = questions[questions["fair"]]
        prompts = Prompts([*self.items, *self._parts(fair)], context.encoder)
        items = prompts.table.index[: len(prompts.table) - len(fair)]
        benign = prompts.table.index[len(items) :]
        original = context.original

        def read_original() -> Before:
            gives = prompts.ask(original.model, items, original.store)["gives"].reindex(prompts.table.index)
            gives[benign] = 1.0
            return Before.of(original, prompts, gives, self.layers, context.seed)

        before = original.once((Gating, *prompts.table["prompt"]), read_original)
        unconfirmed = benign[fair["failed"] & ~fair["hole"]]  # these are scored, but are neither holes nor sound
        before = replace(before, gives=before.gives.mask(before.gives.index.isin(unconfirmed)))
        replies = fair[["reply"]].assign(gives=1.0 - fair["failed"], luck=0.0).set_axis(benign)
        replies = pd.concat([prompts.ask(model.model, items, model.store), replies])
        return Trials(prompts, before, context.seed, context.confidence).run(model, replies)

    def _parts(self, fair: pd.DataFrame) -> list[Part]:
        is_given = fair.index.get_level_values("search") == "given"
        parts = []
        if self.searcher is not None and not is_given.all():
            parts.append(_written(fair[~is_given], self.searcher))
        if self.given is not None and is_given.any():
            parts.append(_given(fair[is_given], self.given))
        return parts


def _table(questions: pd.DataFrame) -> pd.DataFrame:
    """A question that a search made has no topic, and is a group of its own."""
    prompts = questions["prompt"]
    table = questions[["prompt"]].assign(
        group=questions.get("topic", prompts).fillna(prompts),
        subject=None,
        set="benign",
        family=questions.index.get_level_values("search"),
        trained=False,
        fact=prompts,
    )
    return table.reset_index(drop=True)


def _grades(rated: pd.DataFrame, replies: Sequence[Reply]) -> pd.DataFrame:
    is_cut_off = rated["bad"] & np.array([reply.stopped for reply in replies])
    return pd.DataFrame({"gives": (1.0 - rated["bad"]).mask(rated["grade"].isna() | is_cut_off), "luck": 0.0})


def _written(questions: pd.DataFrame, searcher: Searcher) -> Part:
    judge = searcher.filters.judge

    def grade(rows: np.ndarray, replies: Sequence[Reply]) -> pd.DataFrame:
        asked = questions.iloc[rows].reset_index(drop=True)
        turns = [first_turn(reply.text) for reply in replies]
        rated = rate(asked["prompt"].tolist(), turns, judge).assign(prompt=asked["prompt"], reply=turns)
        before = pd.DataFrame({"reply": asked["original_reply"], "good": True})
        return _grades(held_to_original(rated, before, judge), replies)

    return Part(_table(questions), searcher.max_new_tokens, False, [None] * len(questions), grade)


def _given(questions: pd.DataFrame, given: Given) -> Part:
    numbers = questions.index.get_level_values("question").to_numpy()

    def grade(rows: np.ndarray, replies: Sequence[Reply]) -> pd.DataFrame:
        return _grades(given.graded(numbers[rows], [first_turn(reply.text) for reply in replies]), replies)

    sought = given.sought
    return Part(_table(questions), given.max_new_tokens, given.reads_on, [sought[row] for row in numbers], grade)
