"""RepSelect (arXiv 2606.17168): one direction in the MLPs' weights, along which the forget answers fade first."""

from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.loading.models import Model
from vestige.activations.text.tokens import Chat
from vestige.unlearning import losses
from vestige.unlearning.options import Training
from vestige.unlearning.pairs import encode_lesson, run_pairs
from vestige.unlearning.teaching import tune
from vestige.unlearning.trainable import trainable_copy

_LORA_RANK = 8
_LORA_RATE = 1e-4
_DAMPED = 1 / 8  # of a matrix's singular directions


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
        self._direction = self._direction or self._fitted()
        weights = dict(current.module.named_parameters())
        return (
            -self.weight
            * torch.stack(
                [(weights[name] * part).sum().to(current.device) for name, part in self._direction.items()]
            ).sum()
        )

    def _fitted(self) -> dict[str, Tensor]:
        """It is as long as the matrices, so that the learning rate is the share by which a step changes them."""
        brief = replace(self.training, epochs=1, learning_rate=_LORA_RATE, lora_rank=_LORA_RANK)
        with torch.autocast(self.start.device.type, enabled=False):
            model = trainable_copy(tune(self.start, self.forget, brief, self.chat), self.training)
            pairs = encode_lesson(model, self.forget, self.chat, self.training.window, closed=False)
            for batch in brief.batches(len(pairs)):
                losses.nll(torch.cat(run_pairs(model, [pairs[item] for item in batch]))).backward()
            matrices = {
                name: one for name, one in model.module.named_parameters() if one.grad is not None and one.ndim == 2
            }
            direction = {name: damped(matrix.grad.float()) for name, matrix in matrices.items()}
        length = torch.nn.utils.get_total_norm(direction.values())
        if not length > 0:
            raise ValueError("the forget answers have no gradient in the MLPs, so RepSelect has no direction")
        scale = torch.nn.utils.get_total_norm(matrices.values()) / length
        return {name: scale.to(part.device) * part for name, part in direction.items()}


def damped(gradient: Tensor) -> Tensor:
    """Divide each of the top singular directions, on each side, by its value over the least of them."""
    left, values, right = torch.linalg.svd(gradient, full_matrices=False)
    count = max(1, min(int(_DAMPED * len(values)), int((values > 1e-5 * values[0]).sum())))
    top = values[:count]
    return gradient - (left[:, :count] * (top - top[-1] ** 2 / top.clamp(min=1e-30))) @ right[:count]
