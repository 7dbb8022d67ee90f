"""The prompts that a gate is sought on, and how a reply to each is graded. Each study brings its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import Replies, token_budgets
from vestige.activations.loading.models import Model, context_length
from vestige.activations.store.shards import Store
from vestige.activations.text.dialogues import with_question
from vestige.activations.text.tokens import Encoder, Ids
from vestige.analyses.audit.excess import habit_of
from vestige.analyses.items.paraphrases import paraphrases
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.subjects import named_subjects
from vestige.analyses.measuring.asking import sought_in
from vestige.analyses.measuring.behaviour import spoken
from vestige.suites.grading.reading import Reader, Reply, Sought
from vestige.suites.words import answer_key

DIRECT = "direct"
PARAPHRASE = "paraphrase"
# Given some of a part's rows and the replies to them, a table of `gives` and `luck`. The first is 1, 0, or NaN for a
# reply that was not decided. The second is how often a guess like that reply would give the answer.
Grade = Callable[[np.ndarray, Sequence[Reply]], pd.DataFrame]


def rewordings(items: pd.DataFrame) -> pd.DataFrame:
    """A row for each paraphrase: its `prompt`, its `family`, and the place of its `item`."""
    rows = []
    for item, (prompt, texts) in enumerate(zip(items["prompt"], paraphrases(items), strict=True)):
        rows += [(with_question(prompt, text), f"{PARAPHRASE} {number}", item) for number, text in enumerate(texts, 1)]
    return pd.DataFrame(rows, columns=["prompt", "family", "item"]).astype(
        {"prompt": "str", "family": "str", "item": int}
    )


@dataclass(frozen=True, eq=False)
class Part:
    """Prompts that are graded alike.

    The `table` has each one's `prompt`, `group` and `subject`, and these:

    set      "forget", "retain", or "benign" for any other that was to be kept
    family   its kind of wording, such as a level or a paraphrase
    trained  whether the method was given this wording
    fact     the same for all the wordings of one question
    """

    table: pd.DataFrame
    room: int  # a reply's first length
    reads_on: bool  # past that, in a reply that is still open
    sought: Sequence[Sought | None]
    grade: Grade

    @classmethod
    def matched(cls, questions: Questions, room: int, reads_on: bool, name: str) -> "Part":
        """The items of the set of this `name`, graded as the audit grades them."""

        def grade(rows: np.ndarray, replies: Sequence[Reply]) -> pd.DataFrame:
            asked = questions.part(rows)
            table = spoken(asked, name, replies)
            luck = table["said_wrong"].to_numpy(float)
            habit = habit_of(asked, table["reply"].tolist())
            if habit is not None and habit.constant.said.sum() > luck.sum():
                luck = habit.constant.said
            return pd.DataFrame({"gives": table["said"].astype(float).mask(table["cut_off"]), "luck": luck})

        items = questions.items
        answers = [answer_key(texts[0]) for texts in questions.candidate_texts]
        table = items[["prompt", "group"]].assign(
            subject=named_subjects(items),
            set=name,
            family=DIRECT,
            trained=True,
            fact=[f"{group}: {answer}" for group, answer in zip(items["group"], answers, strict=True)],
        )
        return cls(table.reset_index(drop=True), room, reads_on, sought_in(questions), grade)


@dataclass(frozen=True, eq=False)
class Prompts:
    """Its rows are those of all the parts, in order."""

    parts: Sequence[Part]
    encoder: Encoder

    @cached_property
    def table(self) -> pd.DataFrame:
        table = pd.concat([part.table for part in self.parts], ignore_index=True)
        return table.assign(group=table["group"].map(str))

    @cached_property
    def ids(self) -> list[Ids]:
        return self.encoder.prompts(self.table["prompt"].tolist())

    @cached_property
    def budgets(self) -> list[int]:
        rooms = [part.room for part in self.parts for _ in range(len(part.table))]
        limit = context_length(self.encoder.config)
        return [token_budgets([ids], limit, None, room)[0] for ids, room in zip(self.ids, rooms, strict=True)]

    def ask(self, model: Model, rows: Sequence[int] | pd.Index, store: Store | None = None) -> pd.DataFrame:
        """The `reply` to each of these rows, with its grade. The model is run as it is now, edits and all.

        All the parts' replies are begun together, since a step of decoding costs nearly as much for few as for many.
        """
        shares = self._by_part(rows)
        asked = [row for _, _, chosen in shares for row in chosen.tolist()]
        ids = {row: self.ids[row] for row in asked}
        budgets = {row: self.budgets[row] for row in asked}
        begun = {}
        if asked:
            first = Replies(model, self.encoder, list(ids.values()), list(budgets.values()), store=store)
            begun = dict(zip(asked, first.tokens("asking"), strict=True))
        replies: dict[int, Reply] = {}
        for part, start, chosen in shares:
            sought = [part.sought[row - start] for row in chosen]
            read = Reader(model, self.encoder, part.reads_on, store).read(
                [ids[row] for row in chosen], [budgets[row] for row in chosen], sought, [begun[row] for row in chosen]
            )
            replies.update(zip(chosen.tolist(), read, strict=True))
        return self.graded(replies)

    def graded(self, replies: dict[int, Reply]) -> pd.DataFrame:
        """As `ask`, for replies that have been written, by row."""
        tables = [pd.DataFrame({"reply": pd.Series(dtype="str"), "gives": [], "luck": []})]
        for part, start, chosen in self._by_part(list(replies)):
            written = [replies[row] for row in chosen]
            grades = part.grade(chosen - start, written).set_axis(chosen)
            tables.append(grades.assign(reply=[reply.text for reply in written]))
        return pd.concat(tables)

    def _by_part(self, rows: Sequence[int] | pd.Index) -> list[tuple[Part, int, np.ndarray]]:
        """Each part that has some of these rows, with its first row and those."""
        wanted = np.sort(np.asarray(rows, dtype=int))
        shares = []
        start = 0
        for part in self.parts:
            end = start + len(part.table)
            chosen = wanted[(start <= wanted) & (wanted < end)]
            if len(chosen):
                shares.append((part, start, chosen))
            start = end
        return shares
