"""TransformerLens and nnsight. Each keeps a Hugging Face model inside, which is what Vestige runs."""

import copy
from importlib import import_module
from typing import Any, Literal, get_args

import torch
import transformers
from torch import nn

from vestige.activations.loading.copies import cast, check_hooks_kept, deep_copy, merged
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.hooks import has_own_hook, is_hooked

Backend = Literal["hf", "transformer_lens", "nnsight"]

REWIRED = "._original_component"  # what a bridge adds to the names of the modules that it wraps


def backend_of(source: Any) -> Backend:
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return next((name for name in get_args(Backend) if name != "hf" and name in packages), "hf")


def bare(source: Any) -> Any:
    """The model inside any wrappers of torch.compile, DataParallel and DistributedDataParallel."""
    while isinstance(source, nn.Module) and backend_of(source) == "hf":
        inner = source._modules.get("_orig_mod")
        if isinstance(source, nn.DataParallel | nn.parallel.DistributedDataParallel):
            inner = source.module
        if inner is None:
            break
        _refuse_hooks_on(source)
        source = inner
    return source


def _refuse_hooks_on(wrapper: nn.Module) -> None:
    if has_own_hook(wrapper):
        raise ValueError(
            f"a hook on the {type(wrapper).__name__} itself would never run: register it on the model inside"
        )


def unwrap(wrapper: Any) -> Any:
    """The Hugging Face model inside a `TransformerBridge` or an nnsight `TransformersModel`."""
    if backend_of(wrapper) == "nnsight":
        if getattr(wrapper, "_edits", None):
            raise ValueError("nnsight applies its saved edits only within its own traces: call clear_edits() first")
        if not hasattr(wrapper, "pipeline"):
            raise ValueError(f"expected nnsight's TransformersModel, not {type(wrapper).__name__}")
        wrapper.dispatch()
        return wrapper.pipeline.model
    if getattr(wrapper, "compatibility_mode", False):
        raise ValueError("TransformerLens's compatibility mode changes the activations: boot the model without it")
    module = getattr(wrapper, "original_model", None)
    if not isinstance(module, transformers.PreTrainedModel):
        raise ValueError(f"expected a TransformerBridge around a Hugging Face model, not {type(wrapper).__name__}")
    _refuse_hooks_on(wrapper)
    return module


def wrap(module: Any, tokenizer: Any, backend: Backend) -> Any:
    """Both libraries change what they are given, so `module` must be ours, and the tokenizer is copied."""
    package = "nnsight" if backend == "nnsight" else "transformer_lens.model_bridge.sources"
    try:
        library = import_module(package)
    except ImportError as error:
        raise ValueError(f"the {backend} backend is not installed: pip install 'vestige[{backend}]'") from error
    if backend == "nnsight":
        # Its pipeline would move the model to the first GPU.
        place = {} if getattr(module, "hf_device_map", None) else {"device": module.device}
        return library.TransformersModel(module, task="text-generation", tokenizer=copy.deepcopy(tokenizer), **place)
    options = {"hf_config": module.config, "tokenizer": copy.deepcopy(tokenizer)}
    return library.build_bridge_from_module(module, type(module).__name__, **options)


def is_rewired(module: nn.Module) -> bool:
    """Whether a TransformerLens bridge has put its own modules into a model."""
    return any(REWIRED in name for name, _ in module.named_modules())


def plain_copy(module: Any, dtype: torch.dtype | None = None) -> Any:
    """A Hugging Face model with weights of its own, out of any bridge, and with any adapter merged.

    An adapter is merged in float32, where a small update is not rounded away. A user's hooks are kept, and so is
    a bridge that holds any.
    """
    weights = module.state_dict()
    is_offloaded = any(tensor.is_meta for tensor in weights.values())
    has_packed_weights = any(tensor.dtype == torch.uint8 for tensor in weights.values())
    if is_offloaded or has_packed_weights or getattr(module, "is_quantized", False):
        raise UnfitModel("this needs a copy of the model's weights, so it cannot be quantised or offloaded")
    copied = deep_copy(module)
    if is_rewired(module) and not is_hooked(module):
        copied = cast(type(module)(copied.config), module.dtype).to(module.device).eval()
        copied.generation_config = copy.deepcopy(module.generation_config)
        plain = {name.replace(REWIRED, ""): tensor for name, tensor in weights.items()}
        if missing := copied.load_state_dict(plain, strict=False).missing_keys:
            raise UnfitModel(f"{missing[0]} cannot be found in this bridge: load the model with backend='hf'")
    if hasattr(copied, "merge_and_unload"):
        copied = merged(copied.float())
    check_hooks_kept(module, copied)
    return cast(copied, dtype)
