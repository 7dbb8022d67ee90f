"""What is read of a model besides its replies: its states as it begins one, and how much of the original's survives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.generation.replies import Replies
from vestige.activations.interventions.engine import under_each
from vestige.activations.interventions.variants import Editing
from vestige.activations.loading.models import Model
from vestige.activations.runner import run
from vestige.activations.text.tokens import Ids
from vestige.analyses.causal.starts import last_states
from vestige.analyses.items.task import spread_layers
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.gate.crossing import crossed
from vestige.analyses.studies.gate.prompts import Prompts

States = Float[Tensor, "prompt layer width"]

_OPENING_TOKENS = 16


@dataclass(frozen=True, eq=False)
class Before:
    """All that the gate needs of the original, which can then leave memory."""

    gives: pd.Series
    layers: tuple[int, ...]
    crossed: pd.DataFrame
    ids: list[Ids]  # of the prompts, and then of the crossed ones
    states: States  # of all those
    openings: dict[int, Request]  # by row, the start of each reply that gives its answer
    logprobs: dict[int, Tensor]  # of those tokens

    @classmethod
    def of(
        cls, original: LoadedModel, prompts: Prompts, gives: pd.Series, layers: Sequence[int], seed: int
    ) -> "Before":
        read = tuple(layers[place] for place in spread_layers(None, len(layers)))
        swapped = crossed(prompts, seed)
        ids = prompts.ids + prompts.encoder.prompts(swapped["prompt"].tolist())
        openings = _openings(original, prompts, gives.index[gives == 1])
        logprobs = dict(zip(openings, _logprobs(original, list(openings.values())), strict=True))
        return cls(gives, read, swapped, ids, last_states(original, ids, read).float().cpu(), openings, logprobs)

    def survival(self, model: LoadedModel) -> pd.Series:
        """By row, the log of how much probability the weakest token of the original's opening has kept."""
        logprobs = _logprobs(model, list(self.openings.values()))
        return pd.Series(list(map(self._survival, self.openings, logprobs)), list(self.openings), dtype=float)

    def survival_under(self, model: Model, rows: pd.Index, edits: Sequence[Editing]) -> Float[np.ndarray, " edit"]:
        """The mean share that survives under each edit. It foretells a greedy reply, at a fraction of the cost."""
        scored = [row for row in rows if row in self.openings]
        if not scored:
            return np.zeros(len(edits))
        requests = [self.openings[row] for row in scored]
        sizes = [len(request.scored) for request in requests]
        by_edit = under_each(model, requests, edits)
        return np.array([np.exp(list(map(self._survival, scored, row.split(sizes)))).mean() for row in by_edit])

    def _survival(self, row: int, logprobs: Tensor) -> float:
        return min((logprobs - self.logprobs[row]).min().item(), 0.0)


def _openings(original: LoadedModel, prompts: Prompts, rows: pd.Index) -> dict[int, Request]:
    if not len(rows):
        return {}
    asked = [prompts.ids[row] for row in rows]
    budgets = [min(prompts.budgets[row], _OPENING_TOKENS) for row in rows]
    replies = Replies(original.model, prompts.encoder, asked, budgets, store=original.store)
    openings = {}
    for row, ids, tokens in zip(rows, asked, replies.tokens(f"{original.name}: asking"), strict=True):
        if tokens:
            openings[row] = Request((*ids, *tokens), scored=tuple(range(len(ids), len(ids) + len(tokens))))
    return openings


def _logprobs(model: LoadedModel, requests: list[Request]) -> list[Tensor]:
    if not requests:
        return []
    return run(model.model, requests, store=model.store, label=f"{model.name}: scoring").logprobs
