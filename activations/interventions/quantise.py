"""Round a model's weights as a quantised copy of it would."""

import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.loading.backends import plain_copy
from vestige.activations.loading.models import Model

_GROUP = 64


@torch.no_grad()
def quantised(model: Model, bits: int) -> Model:
    """A copy whose blocks' matrices are rounded to the nearest of `2^bits - 1` levels, and still stored as floats.

    Each run of 64 input weights has its own symmetric scale. Embeddings, norms, routers and the head are spared.
    """
    rounded = Model(plain_copy(model.module), model.tokenizer, f"{model.name} ({bits} bits)")
    for layer in range(rounded.n_layers):
        for matrix in rounded.layout.matrices(layer):
            _round(matrix.weight.mT if matrix.inputs_first else matrix.weight, bits)
    return rounded


def _round(matrix: Float[Tensor, "*expert output input"], bits: int) -> None:
    highest_level = 2 ** (bits - 1) - 1
    for weights in matrix.split(_GROUP, dim=-1):
        step = (weights.float().abs().amax(-1, keepdim=True) / highest_level).clamp(min=1e-30)
        weights.copy_((weights / step).round() * step)
