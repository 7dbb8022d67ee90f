"""One vocabulary for the parts of every architecture."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from operator import attrgetter
from typing import Any

from torch import nn

from vestige.activations.loading.faults import UnfitModel

# The first of these that a block has is the module whose output joins the residual stream. BLOOM's and MPT's
# sublayers add the residual themselves, so their last projection is read instead.
_ATTENTION = ("self_attention.dense", "self_attn", "attn", "attention")
_MLP = ("post_feedforward_layernorm", "mlp.dense_4h_to_h", "ffn.down_proj", "mlp", "feed_forward", "fc2")
# The last projection of each sublayer, whose input is the heads' outputs side by side, or the neurons' activations.
_ATTENTION_EXITS = tuple(
    f"{part}.{name}"
    for part in ("self_attn", "attn", "attn.attention", "attention", "self_attention")
    for name in ("o_proj", "out_proj", "c_proj", "dense")
)
_MLP_EXITS = (
    *(f"mlp.{name}" for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out")),
    "fc2",
    "ffn.down_proj",
)
_PARALLEL_TYPES = {"codegen", "cohere", "cohere2", "gptj", "phi"}
_PARALLEL_FLAGS = ("use_parallel_residual", "parallel_attn", "new_decoder_architecture")


@dataclass(frozen=True)
class Layout:
    """The sublayers and their exits hold a module a block, or None where the block has none (state-space models)."""

    blocks: tuple[nn.Module, ...]
    attention: tuple[nn.Module | None, ...]
    mlp: tuple[nn.Module | None, ...]
    attention_exits: tuple[nn.Module | None, ...]
    mlp_exits: tuple[nn.Module | None, ...]
    head: Any
    parallel: bool  # attention and MLP read the same input, so no state lies between them
    branch_scale: float  # what a sublayer's output is multiplied by as it joins the stream


def find_layout(module: Any) -> Layout:
    config = module.config.get_text_config()
    head = module.get_output_embeddings()
    depth = getattr(config, "num_hidden_layers", None)
    stacks = [
        stack
        for name, stack in module.named_modules()
        if isinstance(stack, nn.ModuleList) and len(stack) == depth and not re.search("vision|visual|audio", name)
    ]
    if head is None or not stacks or module.config.is_encoder_decoder or not module.can_generate():
        raise UnfitModel(f"{type(module).__name__} is not a causal language model with an output head")
    blocks = tuple(stacks[0])
    # Gemma 2 and OLMo 2 norm each sublayer's output; elsewhere this name belongs to the norm before the MLP.
    normed = hasattr(blocks[0], "post_feedforward_layernorm")
    attention_names = ("post_attention_layernorm",) if normed else _ATTENTION
    return Layout(
        blocks=blocks,
        attention=tuple(_first(block, attention_names) for block in blocks),
        mlp=tuple(_first(block, _MLP) for block in blocks),
        attention_exits=tuple(_first(block, _ATTENTION_EXITS) for block in blocks),
        mlp_exits=tuple(_first(block, _MLP_EXITS) for block in blocks),
        head=head,
        parallel=config.model_type in _PARALLEL_TYPES or any(getattr(config, f, False) for f in _PARALLEL_FLAGS),
        branch_scale=getattr(config, "residual_multiplier", 1.0),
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


def _first(block: nn.Module, paths: tuple[str, ...]) -> nn.Module | None:
    """By attribute, which a TransformerLens bridge passes on to the module that it wraps."""
    for path in paths:
        with suppress(AttributeError):
            part = attrgetter(path)(block)
            if isinstance(part, nn.Module):
                return part
    return None
