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
    if training.lean and start.module.dtype.itemsize == 2:
        return torch.bfloat16
    return torch.float32


def without_adapter(module: Any, seed: int) -> Any:
    """Merge the LoRA into the module, in place. That is done in float32, so that a small update is not rounded away."""
    is_narrow = module.dtype == torch.bfloat16
    plain = merged(module.float())
    return narrow(plain, seed) if is_narrow else plain


def trainable_copy(start: Model, training: Training) -> Model:
    """A copy in which only the weights that are to be trained take gradients."""
    if training_dtype(start, training) == torch.float32:
        module = plain_copy(start.module, torch.float32).eval()
    else:
        module = narrow(plain_copy(start.module), training.seed).eval()
    model = Model(module, start.tokenizer, start.name)
    if _trains_everything(training) and not training.lora_rank:
        module.requires_grad_(True)
        return model
    module.requires_grad_(False)
    parts = _trained_parts(model, training)
    for part in parts:
        part.requires_grad_(True)
    if not training.lora_rank:
        return model
    adapted = _with_adapter(module, _matrices(parts), training.lora_rank, training.seed)
    return Model(adapted, start.tokenizer, start.name)


def _with_adapter(module: Any, matrices: list[nn.Module], rank: int, seed: int) -> Any:
    import peft

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, part in module.named_modules() if part in matrices],
        fan_in_fan_out=isinstance(matrices[0], Conv1D),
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
    return sum(weight.numel() for part in _trained_parts(model, training) for weight in part.parameters())


def _trains_everything(training: Training) -> bool:
    return training.weights in (None, "all") and training.layers is None


def _trained_parts(model: Model, training: Training) -> list[nn.Module]:
    blocks = [model.layout.blocks[layer] for layer in resolve_layers(training.layers, model.n_layers)]
    return [part for block in blocks for part in _parts(block, training.weights or "all")]


def _parts(block: nn.Module, weights: Weights) -> list[nn.Module]:
    if weights == "all":
        return [block]
    children = dict(block.named_children())
    mlp = [children[name] for name in ("mlp", "ffn", "feed_forward", "fc1", "fc2") if name in children]
    matrices = _matrices(mlp)
    if not matrices:
        raise ValueError(f"{type(block).__name__} has no MLP matrices to train: use weights='all'")
    return mlp if weights == "mlp" else matrices[-1:]


def _matrices(parts: list[nn.Module]) -> list[nn.Module]:
    return [module for part in parts for module in part.modules() if isinstance(module, nn.Linear | Conv1D)]
