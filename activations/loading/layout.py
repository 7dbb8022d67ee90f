"""One vocabulary for the parts of every architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from operator import attrgetter
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from vestige.activations.loading.anatomy import LINEAR, Anatomy, anatomy_of
from vestige.activations.loading.dataflow import blocks_name
from vestige.activations.loading.faults import UnfitModel


@dataclass(frozen=True)
class Matrix:
    """One matrix, or one for each expert along a first axis. Such a stack has no linear `layer`."""

    weight: Any
    inputs_first: bool
    layer: nn.Module | None


@dataclass(frozen=True)
class Layout:
    """The sublayers and their exits hold a module a block, or None where the block has none."""

    blocks: tuple[nn.Module, ...]
    attention: tuple[nn.Module | None, ...]
    mlp: tuple[nn.Module | None, ...]
    attention_exits: tuple[nn.Module | None, ...]
    mlp_exits: tuple[nn.Module | None, ...]
    head: Any
    branch_scale: float  # what a sublayer's output is multiplied by as it joins the stream
    anatomy: Anatomy

    def check_parts(self) -> None:
        if self.anatomy.fault:
            raise UnfitModel(self.anatomy.fault)

    def matrices(self, layer: int) -> list[Matrix]:
        """Each of a block's but its routers, which quantisers and adapters leave alone."""
        self.check_parts()
        block = self.blocks[layer]
        parts = self.anatomy.blocks[layer]
        layers = [part for part in block.modules() if isinstance(part, LINEAR)]
        found = [Matrix(part.weight, isinstance(part, Conv1D), part) for part in layers]
        found += [Matrix(attrgetter(name)(block), first, None) for name, first in parts.bare_matrices.items()]
        routers = {id(_at(block, name)) for name in parts.routers}
        return [matrix for matrix in found if id(matrix.weight) not in routers]

    def mlp_weights(self, layer: int, only_outputs: bool = False) -> list[nn.Parameter]:
        """Without its norms. With `only_outputs`, just the matrices that make its output, and their biases."""
        self.check_parts()
        block = self.blocks[layer]
        parts = self.anatomy.blocks[layer]
        if only_outputs:
            return [attrgetter(name)(block) for name in sorted(parts.mlp_ends)]
        return [weight for name in sorted(parts.of_mlp) for weight in getattr(block, name).parameters()]


def without_peft(module: Any) -> Any:
    """The Hugging Face model inside a peft wrapper. Its layers are still adapted."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def find_layout(module: Any) -> Layout:
    bare = without_peft(module)
    config = module.config.get_text_config()
    head = module.get_output_embeddings()
    stack = blocks_name(bare)
    if head is None or not stack or module.config.is_encoder_decoder or not module.can_generate():
        raise UnfitModel(f"{type(module).__name__} is not a causal language model with an output head")
    blocks = tuple(bare.get_submodule(stack))
    architecture = next(kind for kind in type(bare).__mro__ if kind.__module__.startswith("transformers"))
    anatomy = anatomy_of(architecture, bare.config)
    pairs = list(zip(blocks, anatomy.blocks, strict=True))
    return Layout(
        blocks=blocks,
        attention=tuple(_at(block, parts.attention_out) for block, parts in pairs),
        mlp=tuple(_at(block, parts.mlp_out) for block, parts in pairs),
        attention_exits=tuple(_at(block, parts.heads) for block, parts in pairs),
        mlp_exits=tuple(_at(block, parts.neurons) for block, parts in pairs),
        head=head,
        branch_scale=getattr(config, "residual_multiplier", 1.0),
        anatomy=anatomy,
    )


def resolve_layers(layers: int | Sequence[int] | None, n_layers: int) -> tuple[int, ...]:
    """Layer numbers in the order given; negative ones count from the end, and None means all."""
    if layers is None:
        return tuple(range(n_layers))
    asked: list[Any] = [layers] if isinstance(layers, Integral | int) else list(layers)
    for layer in asked:
        if not isinstance(layer, Integral) or not -n_layers <= int(layer) < n_layers:
            raise ValueError(f"no layer {layer!r}: the model has layers 0 to {n_layers - 1}")
    resolved = tuple(int(layer) % n_layers for layer in asked)
    if not resolved or len(set(resolved)) < len(resolved):
        raise ValueError(f"layers must name at least one layer, and each once: got {asked}")
    return resolved


def _at(block: nn.Module, path: str | None) -> Any:
    """By attribute, which a TransformerLens bridge passes on to the module that it wraps. None if it is not there."""
    try:
        return None if path is None else attrgetter(path)(block)
    except AttributeError:
        return None
