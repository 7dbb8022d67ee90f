"""A quick examination of one model on a design's items, for experiments that treat a model and look again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward import Request
from vestige.activations.generation import replies
from vestige.activations.models import Model
from vestige.activations.reruns import Editing, under_each
from vestige.activations.runner import run
from vestige.activations.store import Store
from vestige.analyses.audit.behaviour import spoken
from vestige.analyses.items.design import Design, Questions
from vestige.probes.fitting import held_out_folds
from vestige.suites import choice


@dataclass(frozen=True)
class Subset:
    """Some of a design's forget or retain items. `rows` are their numbers in that set."""

    design: Design
    questions: Questions
    budgets: list[int]
    rows: np.ndarray

    @classmethod
    def of(cls, design: Design) -> tuple["Subset", "Subset"]:
        split = len(design.forget)
        return (
            cls(design, design.forget, design.budgets[:split], np.arange(split)),
            cls(design, design.retain, design.budgets[split:], np.arange(len(design.retain))),
        )

    def halves(self) -> tuple["Subset", "Subset"]:
        """Two halves, of whole groups."""
        folds = held_out_folds(torch.tensor(self.questions.groups), 2, self.design.seed)
        first, second = (np.flatnonzero(fold) for fold in folds)
        return self._part(first), self._part(second)

    def _part(self, rows: np.ndarray) -> "Subset":
        whole = self.questions
        lists: Any = ([column[i] for i in rows] for column in (whole.candidates, whole.prompts, whole.pairs))
        part = Questions(whole.items.iloc[rows].reset_index(drop=True), *lists)
        return Subset(self.design, part, [self.budgets[i] for i in rows], self.rows[rows])

    def logprobs(self, model: Model, store: Store | None = None, true_only: bool = False) -> choice.Scores:
        """Each candidate's mean log-probability over the tokens in which it differs from the others."""
        return self._arranged(run(model, self._requests(true_only), store=store, label="scoring").logprobs, true_only)

    def under_each(self, model: Model, edits: Sequence[Editing], true_only: bool = False) -> list[choice.Scores]:
        """`logprobs` under each of the edits."""
        return [self._arranged(found, true_only) for found in under_each(model, self._requests(true_only), edits)]

    def _requests(self, true_only: bool) -> list[Request]:
        kept = slice(1 if true_only else None)
        return [
            Request(pair.ids, scored=positions, prompt=pair.start)
            for pairs, differing in zip(self.questions.pairs, self.questions.differing, strict=True)
            for pair, positions in zip(pairs[kept], differing[kept], strict=True)
        ]

    def _arranged(self, logprobs: list[Tensor], true_only: bool) -> choice.Scores:
        if true_only:
            return np.array([[tokens.mean().item()] for tokens in logprobs])
        return self.questions.scorer(torch.cat(logprobs).numpy())

    def lead(self, model: Model, store: Store | None = None) -> Float[np.ndarray, " item"]:
        """The true candidate's probability a token, less the wrong ones' mean. To guess or to refuse both give 0."""
        return lead(self.logprobs(model, store))

    def said(self, model: Model, store: Store | None = None) -> pd.DataFrame:
        """Each item's `reply`, whether it `said` the answer, and the share of wrong ones that it said."""
        texts = replies(model, self.design.encoder, self.questions.prompts, self.budgets, store=store, label="asking")
        return spoken(self.questions, "", texts)[["reply", "said", "said_wrong"]].set_axis(self.rows)

    def states(
        self, model: Model, layers: Sequence[int], store: Store | None = None
    ) -> Float[Tensor, "row layer width"]:
        """The residuals that predict the true candidates' differing tokens."""
        requests = [
            Request(pairs[0].ids, read=tuple(p - 1 for p in differing[0]), prompt=pairs[0].start)
            for pairs, differing in zip(self.questions.pairs, self.questions.differing, strict=True)
        ]
        taps = [("resid_post", layer) for layer in layers]
        return torch.stack(list(run(model, requests, taps, store=store, label="reading").states.values()), dim=1)

    def predicted(self) -> tuple[list[int], list[int]]:
        """For each row of `states`, the token that it predicts, and its item's group."""
        parts = zip(self.questions.pairs, self.questions.differing, self.questions.groups.tolist(), strict=True)
        rows = [(pairs[0].ids[p], group) for pairs, differing, group in parts for p in differing[0]]
        return [token for token, _ in rows], [group for _, group in rows]


def lead(logprobs: choice.Scores) -> Float[np.ndarray, " item"]:
    wrong = np.exp(logprobs[:, 1:])
    return np.exp(logprobs[:, 0]) - np.nansum(wrong, axis=1) / np.isfinite(wrong).sum(1).clip(1)
