"""Apply a saved peft adapter to a base model."""

import copy
import re
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from vestige.activations.loading import weight_files
from vestige.activations.loading.faults import UnfitModel, reading

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."  # of each weight in it


def adapted(base: Any, path: Path, name: str, shared: bool) -> Any:
    """`base` with the adapter whose weights lie at `path`. A base that is `shared` is left as it was.

    The adapter stays unmerged: in half precision, merging can round a small update away.
    """
    import peft

    with reading(f"the weights of {name}"):
        settings = peft.PeftConfig.from_pretrained(str(path.parent))
        held = weight_files.shapes([path])
    if hasattr(base, "peft_config"):  # peft would put this adapter in the place of that one
        raise UnfitModel(
            f"the base model of {name} is itself an adapter: merge that one with peft's merge_and_unload(), save the "
            "result, and set base_model_name_or_path to it"
        )
    size = weight_files.vocabulary_size(path)
    resized = size not in (None, base.get_input_embeddings().weight.shape[0])
    if shared:
        additive = all(".lora_" in key for key in held) and settings.init_lora_weights in (True, False, "gaussian")
        # Any other adapter writes to its base's own weights, and so needs them to itself.
        base = _sharing_weights(base) if additive and not resized else copy.deepcopy(base)
    moved = _text_paths(base, held)
    keys = {key: _moved(weight_files.plain_name(key), moved, _PREFIX) for key in held}
    if size is not None and resized:
        _resize(base, size, list(keys.values()), name)
    targets = getattr(settings, "target_modules", None)
    if isinstance(targets, set | list):
        settings.target_modules = {_moved(weight_files.plain_name(target), moved) for target in targets}
    if moved:  # the vision tower has layers of the same names
        settings.exclude_modules = f"(?!{'|'.join(map(re.escape, moved.values()))}).*"
    settings.base_model_name_or_path = base.name_or_path or None  # or peft warns that the path is spelt otherwise
    with reading(f"the weights of {name}"), tempfile.TemporaryDirectory() as scratch:
        folder = path.parent
        if any(key != renamed for key, renamed in keys.items()):
            folder = Path(scratch)
            weights = weight_files.plainly_named([path])
            save_file({_moved(key, moved, _PREFIX): weight for key, weight in weights.items()}, folder / WEIGHTS)
        module = peft.get_peft_model(base, settings)
        missing = module.load_adapter(str(folder), "default").missing_keys
    if missing:
        raise UnfitModel(f"the adapter {name} does not fit its base model: it has no weights for {missing[0]}")
    return module.eval()


def _text_paths(base: Any, held: Iterable[str]) -> dict[str, str]:
    """Where a text model's decoder and head lie in a multimodal base, if the adapter was trained on the text model."""
    paths = {part: path for path, part in base.named_modules()}
    decoder = paths[base.get_input_embeddings()].rpartition(".")[0]
    is_multimodal = base.config.get_text_config() is not base.config
    in_layers = [weight_files.plain_name(key) for key in held if ".layers." in key]
    if not is_multimodal or decoder == "model" or not all(f"{_PREFIX}model.layers." in key for key in in_layers):
        return {}
    return {"model.": f"{decoder}.", "lm_head": paths[base.get_output_embeddings()]}


def _moved(name: str, paths: Mapping[str, str], prefix: str = "") -> str:
    for old, new in paths.items():
        if name.startswith(prefix + old):
            return prefix + new + name.removeprefix(prefix + old)
    return name


@torch.no_grad()
def _resize(base: Any, size: int, held: list[str], name: str) -> None:
    """New rows start as the mean of the old ones, so that any which the adapter lacks are the same in every run."""
    before = base.get_input_embeddings().weight.shape[0]
    with torch.random.fork_rng():
        base.resize_token_embeddings(size, mean_resizing=False)
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    saved = {key.replace(".token_adapter", "").replace(".base_layer", "") for key in held}
    paths = {part: f"{_PREFIX}{path}.weight" for path, part in base.named_modules()}
    restored = {id(layer.weight) for layer in layers if paths[layer] in saved}
    for layer in layers:
        layer.weight[before:] = layer.weight[:before].mean(0)
    if size > before and any(id(layer.weight) not in restored for layer in layers):
        warnings.warn(
            f"{name} was trained with {size - before} more tokens than its base, but does not hold all their weights: "
            "the mean of the other tokens' is used",
            stacklevel=2,
        )


def _sharing_weights(module: nn.Module) -> Any:
    """New modules around the same tensors."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
