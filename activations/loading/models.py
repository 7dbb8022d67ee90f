"""Load a causal language model together with its tokenizer."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from vestige.activations.loading.adapter_kinds import check_module
from vestige.activations.loading.backends import Backend, backend_of, bare, plain_copy, unwrap, wrap
from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.copies import check_hooks_kept, deep_copy
from vestige.activations.loading.devices import available, default_device, named_device
from vestige.activations.loading.layout import Layout, find_layout
from vestige.activations.loading.reclaiming import in_freed_memory

Precision = Literal["float32", "bfloat16", "float16", "float64"]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A causal language model and its tokenizer. Make one with `vestige.load`.

    `module` is the Hugging Face model, and `wrapper` the TransformerLens or nnsight object around it, if there is one.
    """

    module: Any
    tokenizer: Any
    name: str
    wrapper: Any = None

    @cached_property
    def layout(self) -> Layout:
        return find_layout(self.module)

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @property
    def n_layers(self) -> int:
        return len(self.layout.blocks)

    @property
    def device(self) -> torch.device:
        """Where its inputs go. Offloaded weights lie nowhere, and accelerate moves the inputs to them."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def probing_device(self) -> torch.device:
        """Where its activations are probed. The solvers need float64, which some accelerators lack."""
        return self.device if self.device.type == "cuda" else torch.device("cpu")

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.n_layers} layers, {self.module.dtype}, {self.device})"


# A hub id, a folder, a `Model`, or a loaded Hugging Face, TransformerLens or nnsight model.
Source = str | os.PathLike[str] | nn.Module | Model


def load(
    source: Source,
    *,
    tokenizer: Any = None,
    backend: Backend = "hf",
    device: str | torch.device | None = None,
    dtype: Precision | torch.dtype | None = None,
    revision: str | None = None,
    device_map: Any = None,
) -> Model:
    """Load a model or a LoRA adapter from a hub id or a folder, or take one that is already loaded.

    `tokenizer` (an object, hub id or folder) replaces the model's own. `backend` is "hf", "transformer_lens" or
    "nnsight"; an object of one of those two keeps its own. A `revision` may also be written as "id@revision".
    The default device is CUDA where there is one; `device_map` is accelerate's. The default dtype is the checkpoint's
    on a GPU and float32 on a CPU, where half precision can be a hundred times slower. A loaded model is shared as it
    is, and copied if another device, dtype or backend is asked for.
    Only safetensors weights are read, and no code from a checkpoint is run.

    >>> vg.load(folder, device="cpu").n_layers
    3
    """
    if revision is not None:
        if not isinstance(source, str) or "@" in source or Path(source).exists():
            raise ValueError("`revision` goes with a hub id that names none of its own")
        source = f"{source}@{revision}"
    return Loader(backend, device, dtype, device_map).load(source, tokenizer)


@dataclass(frozen=True)
class Loader:
    """How to load models. With `bases`, adapters of one base model share a single reading of it."""

    backend: Backend = "hf"
    device: Any = None
    dtype: Any = None
    device_map: Any = None
    bases: dict[Checkpoint, Any] | None = None

    def __post_init__(self) -> None:
        if self.backend not in get_args(Backend):
            raise ValueError(f"unknown backend {self.backend!r}: choose from {', '.join(get_args(Backend))}")
        if self.device is not None and self.device_map is not None:
            raise ValueError("give `device` or `device_map`, not both")
        if self.device is not None:
            named_device(self.device)
        _dtype(self.dtype)

    def load(self, source: Source, tokenizer: Any = None, base: Source | None = None) -> Model:
        """`base` takes the place of the base model that an adapter names."""
        tokenizer = describe(source if base is None else base, tokenizer)[1]
        if (model := in_memory(source)) is None:
            checkpoint = Checkpoint.named(str(source))
            module = self._read(checkpoint) if base is None else self._rebased(checkpoint, base, tokenizer)
            model = Model(module, tokenizer, str(source))
            ours = checkpoint not in (self.bases or {})
        else:
            model = self._moved(model if model.tokenizer is tokenizer else replace(model, tokenizer=tokenizer))
            ours = False
        if self.backend not in ("hf", backend_of(model.wrapper)):
            plain = ours and not hasattr(model.module, "merge_and_unload")
            wrapper = wrap(model.module if plain else plain_copy(model.module), tokenizer, self.backend)
            if not plain:
                check_hooks_kept(model.module, unwrap(wrapper))
            model = Model(unwrap(wrapper), tokenizer, model.name, wrapper)
        _ = model.layout  # an architecture that cannot be read fails here, not in the middle of a run
        return model

    def expect(self, source: Source, base: Source | None = None) -> None:
        """Note that a source is to be loaded, so that its base model, if it has one, is kept when it is read."""
        if self.bases is None or in_memory(source) is not None:
            return
        if base is None and (named := Checkpoint.named(str(source)).base):
            self.bases.setdefault(named, None)
        elif base is not None and in_memory(base) is None:
            self.bases.setdefault(Checkpoint.named(str(base)), None)

    def place(self, source: Source) -> torch.device:
        """Where a source will be run, though that may not be on this machine."""
        if self.device is not None:
            return named_device(self.device)
        return default_device() if (model := in_memory(source)) is None else model.device

    def precision(self, source: Source) -> torch.dtype:
        """What a source will be run in."""
        if (model := in_memory(source)) is not None:
            return _dtype(self.dtype) or model.module.dtype
        saved = None if self.place(source).type == "cpu" else Checkpoint.named(str(source)).config().dtype
        return _dtype(self.dtype) or _dtype(saved) or torch.float32

    def _read(self, checkpoint: Checkpoint) -> Any:
        place = default_device() if self.device is None else available(self.device)
        precision = _dtype(self.dtype) or (torch.float32 if place.type == "cpu" else "auto")
        return in_freed_memory(partial(checkpoint.weights, precision, self.device_map or {"": place}, self.bases))

    def _rebased(self, adapter: Checkpoint, base: Source, tokenizer: Any) -> Any:
        if in_memory(base) is None:
            return adapter.applied_to(self._read(Checkpoint.named(str(base))), shared=self.bases is not None)
        module = replace(self, backend="hf").load(base, tokenizer).module
        return adapter.applied_to(plain_copy(module), shared=False)

    def _moved(self, model: Model) -> Model:
        if self.device_map is not None:
            warnings.warn(f"`device_map` does not move {model.name}, which is already loaded", stacklevel=2)
        place = None if self.device is None else available(self.device)
        precision = _dtype(self.dtype)
        if place in (None, model.device) and precision in (None, model.module.dtype):
            return model

        def moved() -> Any:
            if model.wrapper is None:
                module = deep_copy(model.module)
                check_hooks_kept(model.module, module)
            else:
                module = plain_copy(model.module)  # which checks the hooks itself
            if place is not None and vars(module).pop("hf_device_map", None):
                remove_hook_from_module(module, recurse=True)  # or its inputs would still go to the old devices
            return module.to(device=place, dtype=precision)

        return Model(in_freed_memory(moved), model.tokenizer, model.name)


def in_memory(source: Source) -> Model | None:
    """A loaded object as a `Model`, which may lack a tokenizer; None for a hub id or a folder."""
    if isinstance(source, str | os.PathLike):
        return None
    if isinstance(source, Model):
        return source
    source = bare(source)
    wrapper = None if backend_of(source) == "hf" else source
    module = source if wrapper is None else unwrap(wrapper)
    if not isinstance(module, nn.Module) or not hasattr(module, "config"):
        raise ValueError(f"expected a hub id, a folder or a loaded language model, not {type(source).__name__}")
    return Model(module, None, getattr(module, "name_or_path", "") or type(module).__name__, wrapper)


def describe(source: Source, tokenizer: Any = None, *, fallback: Any = None) -> tuple[Any, Any]:
    """A source's text config and tokenizer, without reading its weights.

    `fallback` is the tokenizer to use if the source brings none.
    """
    model = in_memory(source)
    if model is not None:
        check_module(model.module, model.name)
    config = Checkpoint.named(str(source)).config().get_text_config() if model is None else model.config
    if isinstance(tokenizer, str | os.PathLike):
        if (found := Checkpoint.named(str(tokenizer)).tokenizer()) is None:
            raise ValueError(f"{tokenizer} has no tokenizer")
        return config, found
    if tokenizer is None:
        tokenizer = Checkpoint.named(str(source)).tokenizer() if model is None else _own_tokenizer(model, fallback)
    if tokenizer is None and fallback is None:
        raise ValueError(f"{source_name(source)} has no tokenizer: pass one as `tokenizer`")
    return config, fallback if tokenizer is None else tokenizer


def _own_tokenizer(model: Model, fallback: Any) -> Any:
    """A bridge makes its tokenizer add a BOS, so the checkpoint's comes first there."""
    wrapped = getattr(model.wrapper, "tokenizer", None)
    if model.tokenizer is not None or backend_of(model.wrapper) == "nnsight":
        return wrapped if model.tokenizer is None else model.tokenizer
    place = model.module.config.name_or_path
    own = Checkpoint(place).tokenizer() if place and fallback is None else None
    return wrapped if own is None and fallback is None else own


def source_name(source: Source) -> str:
    return str(source) if (model := in_memory(source)) is None else model.name


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes; None where its config sets no limit (ALiBi, state-space)."""
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Turn dropout off, and afterwards put each module back in the mode that its owner left it in."""
    training = [module for module in model.module.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _dtype(dtype: Precision | torch.dtype | None) -> torch.dtype | None:
    if not isinstance(dtype, str):
        return dtype
    if dtype not in get_args(Precision):
        raise ValueError(f"unknown dtype {dtype!r}: choose from {', '.join(get_args(Precision))}")
    return getattr(torch, dtype)
