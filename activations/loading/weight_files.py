"""What the names and shapes in safetensors files tell: a wrapper's prefixes, and embeddings that were resized."""

import re
from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from vestige.activations.loading.faults import UnfitModel

# What torch.compile, DataParallel, DeepSpeed, FSDP, activation checkpointing and Lightning add to a weight's name.
_WRAPPERS = frozenset(
    {"_orig_mod", "module", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_forward_module"}
)
_ROW_A_TOKEN = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings|lm_head|embed_out)"
    r"(\.token_adapter)?(\.base_layer|\.lora_B)?\.weight$"
)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def shapes(files: Sequence[Path]) -> dict[str, list[int]]:
    """Each weight's shape, from the files' headers alone."""
    by_name: dict[str, list[int]] = {}
    for path in files:
        with safe_open(path, framework="pt") as file:
            by_name |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    return by_name


def is_wrapped(files: Sequence[Path]) -> bool:
    return any(plain_name(name) != name for name in shapes(files))


def plainly_named(files: Sequence[Path]) -> dict[str, Tensor]:
    """The weights, under the names that the model has without its wrappers."""
    weights: dict[str, Tensor] = {}
    for path in files:
        for name, tensor in load_file(path).items():
            first = weights.setdefault(plain_name(name), tensor)
            if first is not tensor and not first.equal(tensor):
                raise UnfitModel(f"{path} holds {plain_name(name)} twice, with and without a wrapper's prefix")
    return weights


def vocabulary_size(adapter: Path) -> int | None:
    """The number of tokens that an adapter's embeddings or head are made for; None if it holds neither."""
    for name, shape in shapes([adapter]).items():
        if _ROW_A_TOKEN.search(plain_name(name)):
            return shape[0]
    return None
