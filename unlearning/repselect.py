"""RepSelect (arXiv 2606.17168): one direction in the MLPs' weights, along which the forget answers fade first."""

import math
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.loading.models import Model
from vestige.activations.text.templates import Chat
from vestige.unlearning import losses
from vestige.unlearning.lean import recomputing
from vestige.unlearning.options import Training
from vestige.unlearning.pairs import encode_lesson, run_pairs
from vestige.unlearning.teaching import tune
from vestige.unlearning.trainable import choose_weights, trained_matrices

_LORA_RANK = 8
_LORA_RATE = 1e-4
_DAMPED = 1 / 8  # of a matrix's singular directions


def repselect_training(training: Training) -> Training:
    """RepSelect changes only matrices of the MLPs."""
    if training.lora_rank:
        raise ValueError("repselect changes the MLP matrices themselves, so leave `lora_rank` out")
    if training.weights == "all":
        warnings.warn("repselect changes only the MLPs, not weights='all'", stacklevel=3)
    if training.weights in (None, "all"):
        return replace(training, weights="mlp")
    return training


@dataclass
class RepSelect:
    """As a loss, it is linear in the weights. So a plain step moves them along the direction, by the learning rate."""

    start: Model
    forget: pd.DataFrame
    training: Training
    chat: Chat | None
    weight: float
    _direction: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, current: Model, number: int) -> Tensor:
        if not self._direction:
            self._direction = self._fitted()
        weights = dict(current.module.named_parameters())
        along = [(weights[name] * part).sum().float().to(current.device) for name, part in self._direction.items()]
        return -self.weight * torch.stack(along).sum()

    def _fitted(self) -> dict[str, Tensor]:
        """The direction is as long as the matrices, so the learning rate is the share by which a step changes them.

        It is made in the gradients' own memory.
        """
        with torch.autocast(self.start.device.type, enabled=False):
            matrices = self._with_forget_gradients()
            direction = {name: matrix.grad for name, matrix in matrices.items()}
            for gradient in direction.values():
                for one in gradient.view(-1, *gradient.shape[-2:]):  # each expert's
                    one.copy_(damped(one.float()))
        length = _length(direction.values())
        if not length > 0:
            raise ValueError("the forget answers have no gradient in the MLPs, so RepSelect has no direction")
        scale = _length(matrices.values()) / length
        return {name: part.mul_(scale) for name, part in direction.items()}

    def _with_forget_gradients(self) -> dict[str, Any]:
        """The MLP matrices after a LoRA's epoch on the forget set. Each holds its gradient, summed over that set."""
        brief = replace(self.training, epochs=1, learning_rate=_LORA_RATE, lora_rank=_LORA_RANK)
        model = tune(self.start, self.forget, brief, self.chat)
        choose_weights(model, self.training)
        pairs = encode_lesson(model, self.forget, self.chat, self.training.window, closed=False)
        for batch in brief.batches(len(pairs)):
            with recomputing(model) if self.training.lean else nullcontext():
                logprobs = run_pairs(model, [pairs[item] for item in batch])
            losses.nll(torch.cat(logprobs)).backward()
        chosen = {id(matrix.weight) for matrix in trained_matrices(model) if matrix.weight.grad is not None}
        return {name: weight for name, weight in model.module.named_parameters() if id(weight) in chosen}


def _length(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor.detach().float()).item() for tensor in tensors))


def damped(gradient: Tensor) -> Tensor:
    """Divide each of the top singular directions, on each side, by its value over the least of them."""
    left, values, right = torch.linalg.svd(gradient, full_matrices=False)
    rank = int((values > 1e-5 * values[0]).sum())
    count = max(1, min(int(_DAMPED * len(values)), rank))
    top = values[:count]
    removed = top - top[-1] ** 2 / top.clamp(min=1e-30)
    return gradient - (left[:, :count] * removed) @ right[:count]
