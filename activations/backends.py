"""TransformerLens and nnsight. Each keeps a Hugging Face model inside, which is what Vestige runs."""

import copy
from importlib import import_module
from typing import Any

import torch
import transformers

BACKENDS = ("hf", "transformer_lens", "nnsight")
_REWIRED = "._original_component"  # what a bridge adds to the names of the modules that it wraps


def backend_of(source: Any) -> str:
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return next((name for name in BACKENDS[1:] if name in packages), "hf")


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
    if not isinstance(module := getattr(wrapper, "original_model", None), transformers.PreTrainedModel):
        raise ValueError(f"expected a TransformerBridge around a Hugging Face model, not {type(wrapper).__name__}")
    return module


def wrap(module: Any, tokenizer: Any, backend: str) -> Any:
    """Both libraries change what they are given, so `module` must be ours, and the tokenizer is copied."""
    try:
        library = import_module("nnsight" if backend == "nnsight" else "transformer_lens.model_bridge.sources")
    except ImportError as error:
        raise ValueError(f"the {backend} backend is not installed: pip install 'vestige[{backend}]'") from error
    if backend == "nnsight":
        return library.TransformersModel(module, task="text-generation", tokenizer=copy.deepcopy(tokenizer))
    options = {"hf_config": module.config, "tokenizer": copy.deepcopy(tokenizer)}
    return library.build_bridge_from_module(module, type(module).__name__, **options)


def plain_copy(module: Any, dtype: torch.dtype | None = None) -> Any:
    """A Hugging Face model with weights of its own, out of any bridge, and with any adapter merged.

    An adapter is merged in float32, where a small update is not rounded away.
    """
    weights = module.state_dict()
    if any(tensor.is_meta or tensor.dtype == torch.uint8 for tensor in weights.values()) or getattr(
        module, "is_quantized", False
    ):
        raise ValueError("this needs a copy of the model's weights, so it cannot be quantised or offloaded")
    copied = copy.deepcopy(module)  # which refuses a model that is being edited
    if any(_REWIRED in name for name in weights):
        copied = type(module)(copied.config).to(module.device, module.dtype).eval()
        plain = {name.replace(_REWIRED, ""): tensor for name, tensor in weights.items()}
        if missing := copied.load_state_dict(plain, strict=False).missing_keys:
            raise ValueError(f"{missing[0]} cannot be found in this bridge: load the model with backend='hf'")
    if hasattr(copied, "merge_and_unload"):
        copied = copied.float().merge_and_unload()
    return copied if dtype is None else copied.to(dtype)
