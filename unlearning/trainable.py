"""The copy of a model that is trained, and the plain model that it ends as."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from vestige.activations.loading.backends import plain_copy
from vestige.activations.loading.copies import merged, move_hooks
from vestige.activations.loading.layout import Matrix, resolve_layers
from vestige.activations.loading.models import Model
from vestige.unlearning.lean import narrow, rounded
from vestige.unlearning.options import Training


def training_dtype(start: Model, training: Training) -> torch.dtype:
    if training.lean and start.module.dtype.itemsize == 2:
        return torch.bfloat16
    return torch.float32


def without_adapter(module: Any, seed: int) -> Any:
    """Merge the LoRA into the module, in place."""
    if module.dtype == torch.bfloat16:
        for name, layer in module.named_modules():
            if hasattr(layer, "get_base_layer"):
                layer.merge = partial(_merge_in_float32, layer, [seed, name])
    return merged(module)


def _merge_in_float32(layer: Any, key: Any, **options: Any) -> None:
    """So that a small update is not rounded away. One layer at a time, since the whole model may not fit so wide."""
    del layer.merge  # this function, whose reference to the layer would keep its weights alive
    layer.float().merge(**options)
    for name, weight in layer.get_base_layer().named_parameters():
        weight.data = rounded(weight.data, [key, name])


def trainable_copy(start: Model, training: Training) -> Model:
    """A copy in which only the weights that are to be trained take gradients."""
    if training_dtype(start, training) == torch.float32:
        module = plain_copy(start.module, torch.float32).eval()
    else:
        module = narrow(plain_copy(start.module), training.seed).eval()
    model = Model(module, start.tokenizer, start.name)
    choose_weights(model, training)
    if not training.lora_rank:
        return model
    return Model(_with_adapter(model, training.lora_rank, training.seed), start.tokenizer, start.name)


def choose_weights(model: Model, training: Training) -> None:
    """Let only the weights that are to be trained take gradients."""
    model.module.requires_grad_(_trains_everything(training))
    for weight in _trained_weights(model, training):
        weight.requires_grad_(True)


def trained_matrices(model: Model) -> list[Matrix]:
    """Those of the blocks that take gradients."""
    matrices = [matrix for layer in range(model.n_layers) for matrix in model.layout.matrices(layer)]
    return [matrix for matrix in matrices if matrix.weight.requires_grad]


def _with_adapter(model: Model, rank: int, seed: int) -> Any:
    import peft

    module = model.module
    matrices = trained_matrices(model)
    layers = {matrix.layer for matrix in matrices}
    stacks = {id(matrix.weight) for matrix in matrices if matrix.layer is None}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, part in module.named_modules() if part in layers],
        target_parameters=[name for name, weight in module.named_parameters() if id(weight) in stacks] or None,
        fan_in_fan_out=isinstance(matrices[0].layer, Conv1D),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(module, config)
    for part in adapted.modules():
        if hasattr(part, "get_base_layer"):
            move_hooks(part.get_base_layer(), part)
    move_hooks(module, adapted)  # peft calls the model's `forward` directly, and so past its hooks
    return adapted


def trained_parameters(model: Model, training: Training) -> int:
    """How many weights `weights` and `layers` choose."""
    if _trains_everything(training):
        return model.module.num_parameters()
    return sum(weight.numel() for weight in _trained_weights(model, training))


def _trains_everything(training: Training) -> bool:
    return training.weights in (None, "all") and training.layers is None


def _trained_weights(model: Model, training: Training) -> list[nn.Parameter]:
    layout = model.layout
    layers = resolve_layers(training.layers, model.n_layers)
    if training.weights in (None, "all"):
        return [weight for layer in layers for weight in layout.blocks[layer].parameters()]
    weights = [weight for layer in layers for weight in layout.mlp_weights(layer, training.weights == "mlp_out")]
    if not weights:
        raise ValueError(f"{type(layout.blocks[0]).__name__} has no MLP matrices to train: use weights='all'")
    return weights
