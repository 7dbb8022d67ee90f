"""What a loss is given at each step of unlearning. Nothing is computed until the loss reads it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Model
from vestige.activations.text.tokens import Pair
from vestige.unlearning.pairs import logits_and_logprobs, run_pairs, states_by_layer


class States:
    """`states[layer]` or `states(layer)` is the residual stream after that block, as (token, width) for each item."""

    def __init__(self, read: Callable[[int], list[Tensor]], n_layers: int) -> None:
        self._read = read
        self._n_layers = n_layers

    def __call__(self, layer: int) -> list[Float[Tensor, "token width"]]:
        (layer,) = resolve_layers([layer], self._n_layers)
        return self._read(layer)

    __getitem__ = __call__


class Answers:
    """What a model computes on some items: a tensor for each item, with a row for each token of its answer.

    A row of `logits` or `states` is taken at the position before its token, where the model predicts that token.
    """

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        self._model = model
        self._pairs = list(pairs)
        self._logits: list[Tensor] | None = None
        self._kept: dict[int | None, list[Tensor]] = {}  # the states by layer, and under None the log-probabilities

    @property
    def tokens(self) -> list[Int[Tensor, " token"]]:
        """The ids of the answer's tokens."""
        return [torch.tensor(pair.ids[pair.start :], device=self._model.device) for pair in self._pairs]

    @property
    def positions(self) -> list[Int[Tensor, " token"]]:
        """Where in its sequence each row is taken. Position 0 is an attention sink in nearly every model."""
        return [torch.tensor(pair.answer_positions, device=self._model.device) - 1 for pair in self._pairs]

    @property
    def logprobs(self) -> list[Float[Tensor, " token"]]:
        """The log-probability of each of those tokens."""
        return self._read(None)

    @property
    def logits(self) -> list[Float[Tensor, "token vocabulary"]]:
        """The model's logits, before any softmax."""
        if self._logits is None:
            with self._gradients():
                self._logits, logprobs = logits_and_logprobs(self._model, self._pairs)
            self._kept.setdefault(None, logprobs)
        return list(self._logits)

    @property
    def states(self) -> States:
        """The residual stream, by layer."""
        return States(self._read, self._model.n_layers)

    def every_layer(self) -> list[list[Float[Tensor, "token width"]]]:
        """`states` at each layer in turn, from one pass."""
        with self._gradients():
            return states_by_layer(self._model, self._pairs, range(self._model.n_layers))

    def _gradients(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    def _read(self, layer: int | None) -> list[Tensor]:
        if layer not in self._kept:
            with self._gradients():
                self._compute(layer)
        return list(self._kept[layer])

    def _compute(self, layer: int | None) -> None:
        self._kept[layer] = run_pairs(self._model, self._pairs, layer)


class _Selection(Answers):
    """Some items of a set, whose log-probabilities and states are computed once for the whole run."""

    def __init__(self, whole_set: Answers, items: Sequence[int]) -> None:
        super().__init__(whole_set._model, [whole_set._pairs[item] for item in items])
        self._whole_set = whole_set
        self._items = items

    def _compute(self, layer: int | None) -> None:
        values = self._whole_set._read(layer)
        # Copies, so that a loss which writes into one cannot change later steps.
        self._kept[layer] = [values[item].clone() for item in self._items]


class Batch(Answers):
    """A step's items from one set, under the model in training, with gradients.

    `start` offers the same of the starting model, without gradients, and `whole_set` offers that for every item of the
    set. `items` are the places of this step's items in the set.
    """

    def __init__(self, model: Model, whole_set: Answers, items: Sequence[int]) -> None:
        super().__init__(model, [whole_set._pairs[item] for item in items])
        self.items = tuple(items)
        self.start: Answers = _Selection(whole_set, self.items)
        self.whole_set = whole_set
        self._shares_with: list[Batch] = []

    def _gradients(self) -> AbstractContextManager[None]:
        # A value first read under a loss's own no_grad is kept, and the retain term still needs its gradient.
        return torch.enable_grad()

    def _compute(self, layer: int | None) -> None:
        batches = [batch for batch in self._shares_with or [self] if layer not in batch._kept]
        values = run_pairs(self._model, [pair for batch in batches for pair in batch._pairs], layer)
        for batch in batches:
            batch._kept[layer] = values[: len(batch._pairs)]
            values = values[len(batch._pairs) :]


@dataclass(frozen=True)
class Step:
    """What `vg.unlearn(method=loss)` gives the loss at each step. Nothing is computed until the loss reads it.

    Attributes
    ----------
    forget, retain
        The step's batch of each set. A batch offers `tokens`, `positions`, `logprobs`, `logits` and `states[layer]`.
        Each is a list with a tensor for each item, and a row for each token of its answer. Its `start` offers the same
        of the starting model, without gradients, and its `whole_set` offers that for every item of the set.
    number
        The step's number, counted from 0.

    Examples
    --------
    >>> def ascent(step: vg.Step):
    ...     return sum(answer.mean() for answer in step.forget.logprobs) / len(step.forget.logprobs)
    >>> tuned = vg.unlearn(original, forget=forget, retain=retain, method=ascent, training=vg.Training(epochs=1))
    >>> tuned.name.endswith("(ascent)")
    True
    """

    forget: Batch
    retain: Batch
    number: int


class Loss(Protocol):
    """Returns the forget term, or the pair (forget term, retain term). A term is a tensor that holds one number."""

    def __call__(self, step: Step, /) -> Tensor | tuple[Tensor, Tensor | float]: ...


@contextmanager
def sharing_passes(*batches: Batch) -> Iterator[None]:
    """Let the first read of log-probabilities, or of a layer's states, run all these batches in one forward pass."""
    for batch in batches:
        batch._shares_with = list(batches)
    try:
        yield
    finally:
        for batch in batches:
            batch._shares_with = []  # the circle would hold the step's tensors until the next garbage collection
