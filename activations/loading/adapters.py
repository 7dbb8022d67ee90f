"""Apply a saved peft adapter to a base model."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from vestige.activations.loading import weight_files
from vestige.activations.loading.faults import UnfitModel, reading

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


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
    if size is not None and resized:
        _resize(base, size, [weight_files.plain_name(key) for key in held], name)
    targets = getattr(settings, "target_modules", None)
    if isinstance(targets, set | list):
        settings.target_modules = {weight_files.plain_name(target) for target in targets}
    settings.base_model_name_or_path = base.name_or_path or None  # or peft warns that the path is spelt otherwise
    with reading(f"the weights of {name}"), tempfile.TemporaryDirectory() as scratch:
        folder = path.parent
        if weight_files.is_wrapped([path]):
            folder = Path(scratch)
            save_file(weight_files.plainly_named([path]), folder / WEIGHTS)
        module = peft.get_peft_model(base, settings)
        missing = module.load_adapter(str(folder), "default").missing_keys
    if missing:
        raise UnfitModel(f"the adapter {name} does not fit its base model: it has no weights for {missing[0]}")
    return module.eval()


@torch.no_grad()
def _resize(base: Any, size: int, held: list[str], name: str) -> None:
    """New rows start as the mean of the old ones, so that any which the adapter lacks are the same in every run."""
    before = base.get_input_embeddings().weight.shape[0]
    with torch.random.fork_rng():
        base.resize_token_embeddings(size, mean_resizing=False)
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    saved = {key.replace(".token_adapter", "").replace(".base_layer", "") for key in held}
    paths = {part: f"base_model.model.{path}.weight" for path, part in base.named_modules()}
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
