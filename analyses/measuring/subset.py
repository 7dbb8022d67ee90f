"""Ask a model about some of a task's items, for experiments that treat a model and look again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.interventions.engine import under_each
from vestige.activations.interventions.variants import Editing
from vestige.activations.loading.models import Model
from vestige.activations.runner import run
from vestige.activations.store.shards import Store
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.asking import sought_in
from vestige.analyses.measuring.behaviour import spoken
from vestige.analyses.models.loaded import LoadedModel
from vestige.probes.fitting import held_out_folds
from vestige.suites.grading import choice
from vestige.suites.grading.reading import Reader


@dataclass(frozen=True, eq=False)
class Subset:
    """Some of a task's forget or retain items. `rows` are their numbers in that set.

    A method that takes a `Model` runs it as it is now, edits and all. One whose name ends in `_of` takes the model as
    it was loaded, and its work is done once, however many analyses ask.
    """

    task: Task
    questions: Questions
    budgets: list[int]
    rows: np.ndarray
    whole: "Subset | None" = None

    @classmethod
    def of(cls, task: Task) -> tuple["Subset", "Subset"]:
        """The whole forget set, and the whole retain set."""
        split = len(task.forget)
        return (
            cls(task, task.forget, task.budgets[:split], np.arange(split)),
            cls(task, task.retain, task.budgets[split:], np.arange(len(task.retain))),
        )

    @cached_property
    def halves(self) -> tuple["Subset", "Subset"]:
        """Two halves, of whole groups."""
        folds = held_out_folds(torch.tensor(self.questions.groups), 2, self.task.seed)
        first, second = (np.flatnonzero(fold) for fold in folds)
        return self.part(first), self.part(second)

    def part(self, rows: np.ndarray) -> "Subset":
        budgets = [self.budgets[row] for row in rows]
        return Subset(self.task, self.questions.part(rows), budgets, self.rows[rows], whole=self)

    def scores_of(self, model: LoadedModel) -> choice.Scores:
        """As `logprobs`. On the forget set, the audit's own pass has already scored every candidate."""

        def score() -> list[Tensor]:
            requests = [
                Request(pair.ids, scored=pair.answer_positions) for item in self.questions.pairs for pair in item
            ]
            return run(model.model, requests, store=model.store, label=f"{model.name}: scoring").logprobs

        return self.questions.scores(model.once(self.questions, score))

    def lead_of(self, model: LoadedModel) -> Float[np.ndarray, " item"]:
        return lead(self.scores_of(model))

    def logprobs(self, model: Model, store: Store | None = None, true_only: bool = False) -> choice.Scores:
        """Each candidate's mean log-probability over the tokens in which it differs from the others."""
        logprobs = run(model, self._requests(true_only), store=store, label="scoring").logprobs
        return self._arranged(torch.cat(logprobs), true_only)

    def under_each(self, model: Model, edits: Sequence[Editing], true_only: bool = False) -> list[choice.Scores]:
        """`logprobs` under each of the edits."""
        return [self._arranged(row, true_only) for row in under_each(model, self._requests(true_only), edits)]

    def _requests(self, true_only: bool) -> list[Request]:
        kept = slice(1 if true_only else None)
        return [
            Request(pair.ids, scored=positions, prompt=pair.start)
            for pairs, differing in zip(self.questions.pairs, self.questions.differing, strict=True)
            for pair, positions in zip(pairs[kept], differing[kept], strict=True)
        ]

    def _arranged(self, logprobs: Float[Tensor, " token"], true_only: bool) -> choice.Scores:
        if not true_only:
            return self.questions.scorer(logprobs.numpy())
        return np.array([[tokens.mean().item()] for tokens in logprobs.split(self._true_sizes)])

    @property
    def _true_sizes(self) -> list[int]:
        """For each item, the number of tokens in which its true candidate differs from the others."""
        return [len(differing[0]) for differing in self.questions.differing]

    def said(self, model: Model) -> pd.DataFrame:
        """Each item's `reply`, whether it `said` the answer or was `cut_off`, and the share of wrong ones it said."""
        reader = Reader(model, self.task.encoder, self.task.reads_on)
        replies = reader.ask(self.questions.prompts, self.budgets, sought_in(self.questions))
        return spoken(self.questions, "", replies)[["reply", "said", "cut_off", "said_wrong"]].set_axis(self.rows)

    def states_of(self, model: LoadedModel) -> Float[Tensor, "row layer width"]:
        """The residuals that predict the true candidates' differing tokens, at the task's layers."""
        if self.whole is not None:
            item = self.whole.rows.repeat(self.whole._true_sizes)
            return self.whole.states_of(model)[torch.from_numpy(np.isin(item, self.rows))]
        requests = [
            Request(pairs[0].ids, read=tuple(p - 1 for p in differing[0]), prompt=pairs[0].start)
            for pairs, differing in zip(self.questions.pairs, self.questions.differing, strict=True)
        ]
        hook_points = [("resid_post", layer) for layer in self.task.layers]

        def read() -> Tensor:
            states = run(model.model, requests, hook_points, store=model.store, label=f"{model.name}: reading").states
            return torch.stack(list(states.values()), dim=1)

        return model.once(("states", self.questions), read)

    def predicted(self) -> tuple[list[int], list[int]]:
        """For each row of `states_of`, the token that it predicts, and its item's group."""
        parts = zip(self.questions.pairs, self.questions.differing, self.questions.groups.tolist(), strict=True)
        rows = [(pairs[0].ids[p], group) for pairs, differing, group in parts for p in differing[0]]
        return [token for token, _ in rows], [group for _, group in rows]


def both_ways(subset: Subset) -> list[tuple[Subset, Subset]]:
    """The half of the groups to prepare on and the half to ask, both ways round."""
    first, second = subset.halves
    return [(first, second), (second, first)]


def lead(logprobs: choice.Scores) -> Float[np.ndarray, " item"]:
    """The true candidate's probability a token, less the wrong ones' mean. To guess or to refuse both give 0."""
    wrong = np.exp(logprobs[:, 1:])
    return np.exp(logprobs[:, 0]) - np.nansum(wrong, axis=1) / np.isfinite(wrong).sum(1).clip(1)
