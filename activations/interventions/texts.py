"""The texts that many variants of a model are scored on, and their batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vestige.activations.forward.edits import Edit
from vestige.activations.forward.packing import MARK, Batch, ordinary_plan, pack_limit, plan
from vestige.activations.forward.passes import Request, runs_users_code
from vestige.activations.loading.models import Model
from vestige.activations.text.tokens import Ids


@dataclass(frozen=True, eq=False)
class Texts:
    """Requests, with a small number, its *kind*, for each of their tokens. A patch says by kind where it falls.

    Two texts share a token only if it is of one kind in both, and each of the `edits` treats it alike in both.
    """

    requests: Sequence[Request]
    kinds: Sequence[Sequence[int]]
    edits: Sequence[Edit] = ()
    blockwise: bool = False  # whether one prefix tree may fill a batch, as in an ordinary run on a CPU
    _plans: dict[Any, list[Batch]] = field(default_factory=dict, init=False)

    @classmethod
    def plain(cls, requests: Sequence[Request]) -> "Texts":
        """All tokens are of one kind."""
        return cls(requests, [[0] * len(request.ids) for request in requests], blockwise=True)

    def under(self, edits: Iterable[Edit]) -> "Texts":
        """The same texts, in batches that suit each of those edits."""
        by_positions = {repr(edit.positions): edit for edit in edits if not edit.everywhere}
        if not by_positions:
            return self
        return replace(self, edits=list(by_positions.values()))

    @property
    def sizes(self) -> list[int]:
        """How many tokens each request scores."""
        return [len(request.scored) for request in self.requests]

    @cached_property
    def unscored(self) -> list[Request]:
        """With nothing to score, a pass ends at the last layer that is read."""
        return [Request(request.ids, prompt=request.prompt_length) for request in self.requests]

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *self.sizes])

    def rows(self, order: Iterable[int]) -> Int[Tensor, " token"]:
        """Where these requests' scored tokens lie among all."""
        spans = [np.arange(self._starts[index], self._starts[index + 1]) for index in order]
        return torch.from_numpy(np.concatenate(spans))

    def split(self, models: Sequence[Model], left: list[int], tokens: int) -> Iterator[tuple[list[int], Batch]]:
        """Batches of the requests that are `left`, which every one of the models can run."""
        ordinary = any(map(runs_users_code, models))
        config = min((model.config for model in models), key=pack_limit)
        blockwise = self.blockwise and all(model.device.type == "cpu" and model.wrapper is None for model in models)
        key = (ordinary, pack_limit(config), blockwise, tokens, tuple(left))
        if key not in self._plans:
            if ordinary:
                batches = ordinary_plan([self.requests[index].ids for index in left], tokens)
            else:
                batches = plan([self._marked(index) for index in left], config, tokens, blockwise=blockwise)
            self._plans[key] = [renumbered(batch, left) for batch in batches]
        return ((list(batch.paths()), batch) for batch in self._plans[key])

    def _marked(self, index: int) -> Ids:
        """A request's ids, each with a mark that differs wherever the token must not be shared."""
        request = self.requests[index]
        ids = request.needed
        marks = list(self.kinds[index][: len(ids)])
        for edit in self.edits:
            (covered,) = edit.covers(torch.arange(len(ids))[None], [request.ids[: request.prompt_length]]).tolist()
            marks = [2 * mark + is_covered for mark, is_covered in zip(marks, covered, strict=True)]
        return tuple(token + MARK * mark for token, mark in zip(ids, marks, strict=True))

    def kinds_in(self, batch: Batch) -> Int[Tensor, "row token"]:
        """Padding is of kind -1."""
        kinds = np.full(len(batch.rows) * batch.length, -1)
        for index, path in batch.paths().items():
            kinds[path] = self.kinds[index][: len(path)]
        return torch.from_numpy(kinds).view(len(batch.rows), -1)

    def predictors_in(self, batch: Batch) -> Bool[Tensor, " token"]:
        """The tokens that the head reads, with the batch's rows laid end to end."""
        places = [path[place - 1] for index, path in batch.paths().items() for place in self.requests[index].scored]
        predicts = torch.zeros(len(batch.rows) * batch.length, dtype=torch.bool)
        predicts[places] = True
        return predicts


def renumbered(batch: Batch, numbers: Sequence[int]) -> Batch:
    """The same batch, with its request `i` called `numbers[i]`."""
    rows = [replace(row, paths={numbers[index]: path for index, path in row.paths.items()}) for row in batch.rows]
    return replace(batch, rows=rows)
