"""The copy of a model that is trained, and the plain model that it ends as."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from vestige.activations.loading.backends import plain_copy
from vestige.activations.loading.copies import merged, move_hooks
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Model
from vestige.unlearning.lean import narrow
from vestige.unlearning.options import Training, Weights


def training_dtype(start: Model, training: Training) -> torch.dtype:
    return torch.bfloat16 if training.lean and start.module.dtype.itemsize == 2 else torch.float32


def without_adapter(module: Any, seed: int) -> Any:
    """In place. It is merged in float32, so that a small update is not rounded away."""
    is_narrow = module.dtype == torch.bfloat16
    plain = merged(module.float())
    return narrow(plain, seed) if is_narrow else plain


def trainable_copy(start: Model, training: Training) -> Model:
    if training_dtype(start, training) == torch.float32:
        module = plain_copy(start.module, torch.float32).eval()
    else:
        module = narrow(plain_copy(start.module), training.seed).eval()
    model = Model(module, start.tokenizer, start.name)
    if training.weights == "all" and training.layers is None and not training.lora_rank:
        module.requires_grad_(True)
        return model
    module.requires_grad_(False)
    matrices = []
    for layer in resolve_layers(training.layers, model.n_layers):
        for part in _parts(model.layout.blocks[layer], training.weights):
            part.requires_grad_(True)
            matrices += _matrices(part)
    if not training.lora_rank:
        return model
    import peft

    config = peft.LoraConfig(
        r=training.lora_rank,
        lora_alpha=2 * training.lora_rank,
        target_modules=[name for name, part in module.named_modules() if part in matrices],
        fan_in_fan_out=isinstance(matrices[0], Conv1D),
    )
    with torch.random.fork_rng():
        torch.manual_seed(training.seed)
        adapted = peft.get_peft_model(module, config)
    for part in adapted.modules():
        if hasattr(part, "get_base_layer"):
            move_hooks(part.get_base_layer(), part)
    move_hooks(module, adapted)  # peft calls the model's `forward` directly, and so past its hooks
    return Model(adapted, start.tokenizer, start.name)


def trained_parameters(model: Model, training: Training) -> int:
    """How many weights `weights` and `layers` choose."""
    if training.weights == "all" and training.layers is None:
        return model.module.num_parameters()
    blocks = [model.layout.blocks[layer] for layer in resolve_layers(training.layers, model.n_layers)]
    return sum(w.numel() for block in blocks for part in _parts(block, training.weights) for w in part.parameters())


def _parts(block: nn.Module, weights: Weights) -> list[nn.Module]:
    if weights == "all":
        return [block]
    children = dict(block.named_children())
    mlp = [children[name] for name in ("mlp", "ffn", "feed_forward", "fc1", "fc2") if name in children]
    matrices = [matrix for part in mlp for matrix in _matrices(part)]
    if not matrices:
        raise ValueError(f"{type(block).__name__} has no MLP matrices to train: use weights='all'")
    return mlp if weights == "mlp" else matrices[-1:]


def _matrices(part: nn.Module) -> list[nn.Module]:
    return [module for module in part.modules() if isinstance(module, nn.Linear | Conv1D)]
