"""Load a causal language model together with its tokenizer."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vestige.activations.loading.adapter_kinds import check_module
from vestige.activations.loading.backends import Backend, backend_of, bare, plain_copy, unwrap, wrap
from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.copies import cast, check_hooks_kept, deep_copy
from vestige.activations.loading.devices import Precision, available, default_device, named_device, named_dtype
from vestige.activations.loading.layout import Layout, find_layout
from vestige.activations.loading.reclaiming import in_freed_memory

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A causal language model and its tokenizer. Make one with `vg.load`.

    Attributes
    ----------
    module
        The Hugging Face model, which is what Vestige runs.
    tokenizer
        Its fast tokenizer.
    name
        The hub id or folder that it came from, for messages and records.
    wrapper
        The TransformerLens or nnsight object around the module, or None.
    """

    module: Any
    tokenizer: Any
    name: str
    wrapper: Any = None

    @cached_property
    def layout(self) -> Layout:
        """Its blocks, their sublayers and its head, under the same names for every architecture."""
        return find_layout(self.module)

    @property
    def config(self) -> Any:
        """The config of its text model, which in a multimodal one is a part of the whole config."""
        return self.module.config.get_text_config()

    @property
    def n_layers(self) -> int:
        """The number of blocks."""
        return len(self.layout.blocks)

    @property
    def width(self) -> int:
        """Of a residual state. Where the blocks pass on several streams, those lie side by side in it."""
        return int(self.config.hidden_size * self.layout.anatomy.streams)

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

    Only safetensors weights are read, and no code from a checkpoint is run. A loaded model is shared as it is, and
    copied only if another device, dtype or backend is asked for.

    Parameters
    ----------
    source
        A hub id, a folder, a `Model`, or a loaded Hugging Face, TransformerLens or nnsight model.
    tokenizer
        An object, hub id or folder that takes the place of the model's own tokenizer.
    backend
        "hf", "transformer_lens" or "nnsight". An object of one of the last two keeps its own backend.
    device
        By default CUDA where there is one. A loaded model stays where it is.
    dtype
        "float32", "bfloat16", "float16", "float64" or a torch dtype. The default is the checkpoint's on a GPU, and
        float32 on a CPU, where half precision can be a hundred times slower.
    revision
        A branch, tag or commit of a hub id. It may also be written as "id@revision".
    device_map
        accelerate's map, such as "auto", to spread a model over several devices. Give it in place of `device`.

    Returns
    -------
    Model
        The model with its tokenizer, which every function that takes a model accepts.

    Notes
    -----
    If a checkpoint, as training left it:

    - has no tokenizer: An audit uses the original's. Elsewhere, pass `tokenizer`.
    - has a wrapper's names: Prefixes from `DataParallel`, compiling, FSDP and activation checkpointing are dropped. The
      model cannot be offloaded to disk until it is saved again.
    - grew by a pad token: The original's tokenizer is used. Added ordinary words give a warning, and any other
      difference is refused.
    - is an adapter whose base has moved: An audit applies an unlearned adapter to the original, with a warning, if the
      original alone has the base's name. A name such as `final` or `checkpoint-50` counts only with the folder above
      it. It does not do so for a reference, or for an original with an adapter or a hook. In every other case, correct
      `base_model_name_or_path`.
    - is an adapter that depends on the row or the position: It is refused by name, as a folder or as an object, because
      Vestige packs several texts into a row. These are prompt, prefix and P-tuning, CPT, cartridges, adaption prompts,
      aLoRA, Poly, X-LoRA, Lily, ShadowPEFT, sampling PVeRA, mixed batches, and any kind newer than peft 0.22.
    - is an adapter on another adapter: It is refused. Merge the first one, and name the result as the base.
    - is an adapter on a tied head: If it has to be merged, the head is untied first, so that it computes what peft
      does.
    - has only `.bin` weights: It is refused, because a pickle can run code. If you trust it, load it and save it again
      with transformers.
    - has another dtype than the original: Rounding alone then shifts every layer. Pass `dtype="float32"` to run all the
      models alike.

    If the hub fails and the cache lacks a file, the hub's error is raised. With `HF_HUB_OFFLINE=1`, a model has just
    the files that the cache holds.

    With TransformerLens or nnsight as the backend:

    - Both libraries change a model that they are given, so a loaded model is copied first, and an adapter is merged in
      float32.
    - A TransformerLens bridge makes its tokenizer add a BOS, so Vestige uses the checkpoint's own tokenizer unless you
      pass one.
    - A bridge in compatibility mode is refused, because its activations are not the model's. So is an nnsight model
      with saved edits, which would not be applied. Remote execution is not supported.

    Examples
    --------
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
        named_dtype(self.dtype)

    def load(self, source: Source, tokenizer: Any = None, base: Source | None = None) -> Model:
        """`base` takes the place of the base model that an adapter names."""
        tokenizer = describe(source if base is None else base, tokenizer)[1]
        model = in_memory(source)
        if model is None:
            checkpoint = Checkpoint.named(str(source))
            module = self._read(checkpoint) if base is None else self._rebased(checkpoint, base, tokenizer)
            model = Model(module, tokenizer, str(source))
            is_unshared = checkpoint not in (self.bases or {})
        else:
            if model.tokenizer is not tokenizer:
                model = replace(model, tokenizer=tokenizer)
            model = self._moved(model)
            is_unshared = False
        if self.backend not in ("hf", backend_of(model.wrapper)):
            model = self._wrapped(model, is_unshared)
        _ = model.layout  # an architecture that cannot be read fails here, not in the middle of a run
        return model

    def expect(self, source: Source, base: Source | None = None) -> None:
        """Note that a source is to be loaded, so that its base model, if it has one, is kept when it is read."""
        if self.bases is None or in_memory(source) is not None:
            return
        if base is None:
            named = Checkpoint.named(str(source)).base
            if named is not None:
                self.bases.setdefault(named, None)
        elif in_memory(base) is None:
            self.bases.setdefault(Checkpoint.named(str(base)), None)

    def place(self, source: Source) -> torch.device:
        """Where a source will be run, though that may not be on this machine."""
        if self.device is not None:
            return named_device(self.device)
        model = in_memory(source)
        return default_device() if model is None else model.device

    def precision(self, source: Source) -> torch.dtype:
        """What a source will be run in."""
        model = in_memory(source)
        if model is not None:
            return named_dtype(self.dtype) or model.module.dtype
        if self.place(source).type == "cpu":
            return named_dtype(self.dtype) or torch.float32
        saved = Checkpoint.named(str(source)).config().dtype
        return named_dtype(self.dtype) or named_dtype(saved) or torch.float32

    def _read(self, checkpoint: Checkpoint) -> Any:
        place = default_device() if self.device is None else available(self.device)
        precision = named_dtype(self.dtype) or (torch.float32 if place.type == "cpu" else "auto")
        return in_freed_memory(partial(checkpoint.weights, precision, self.device_map or {"": place}, self.bases))

    def _rebased(self, adapter: Checkpoint, base: Source, tokenizer: Any) -> Any:
        if in_memory(base) is None:
            return adapter.applied_to(self._read(Checkpoint.named(str(base))), shared=self.bases is not None)
        module = replace(self, backend="hf").load(base, tokenizer).module
        return adapter.applied_to(plain_copy(module), shared=False)

    def _wrapped(self, model: Model, is_unshared: bool) -> Model:
        """A backend changes the module that it is given, so it gets a copy of one that anything else holds."""
        if is_unshared and not hasattr(model.module, "merge_and_unload"):
            wrapper = wrap(model.module, model.tokenizer, self.backend)
        else:
            wrapper = wrap(plain_copy(model.module), model.tokenizer, self.backend)
            check_hooks_kept(model.module, unwrap(wrapper))
        return Model(unwrap(wrapper), model.tokenizer, model.name, wrapper)

    def _moved(self, model: Model) -> Model:
        if self.device_map is not None:
            warnings.warn(f"`device_map` does not move {model.name}, which is already loaded", stacklevel=2)
        place = None if self.device is None else available(self.device)
        precision = named_dtype(self.dtype)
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
            return cast(module.to(place), precision)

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
    if model is None:
        config = Checkpoint.named(str(source)).config().get_text_config()
    else:
        check_module(model.module, model.name)
        config = model.config
    if isinstance(tokenizer, str | os.PathLike):
        named = Checkpoint.named(str(tokenizer)).tokenizer()
        if named is None:
            raise ValueError(f"{tokenizer} has no tokenizer")
        return config, named
    if tokenizer is None:
        tokenizer = Checkpoint.named(str(source)).tokenizer() if model is None else _tokenizer_of(model, fallback)
    if tokenizer is None:
        tokenizer = fallback
    if tokenizer is None:
        raise ValueError(f"{source_name(source)} has no tokenizer: pass one as `tokenizer`")
    return config, tokenizer


def _tokenizer_of(model: Model, fallback: Any) -> Any:
    """A bridge makes its tokenizer add a BOS, so the fallback and the checkpoint's both come before that one."""
    if model.tokenizer is not None:
        return model.tokenizer
    wrapped = getattr(model.wrapper, "tokenizer", None)
    if backend_of(model.wrapper) == "nnsight":
        return wrapped
    if fallback is not None:
        return fallback
    place = model.module.config.name_or_path
    saved = Checkpoint(place).tokenizer() if place else None
    return wrapped if saved is None else saved


def source_name(source: Source) -> str:
    model = in_memory(source)
    return str(source) if model is None else model.name


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes; None where its config sets no limit (ALiBi, state-space)."""
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def layer_configs(config: Any) -> Sequence[Any]:
    """Where layers differ, as Gemma 4's do in their heads, the whole config refuses to give one value."""
    return config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Turn dropout off, and afterwards put each module back in the mode that its owner left it in.

    cuDNN's attention, which torch prefers on some GPUs, is off too: it plans anew for each shape.
    """
    training = [module for module in model.module.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with sdpa_kernel(_ATTENTION):
            yield
    finally:
        for module in training:
            module.training = True
