"""Load a causal language model together with its tokenizer."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from vestige.activations.layout import Layout, find_layout

_ADAPTER_CONFIG = "adapter_config.json"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A Hugging Face causal language model and its tokenizer. Make one with `vestige.load`."""

    module: Any
    tokenizer: Any
    name: str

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
        return self.module.get_input_embeddings().weight.device

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.n_layers} layers, {self.module.dtype}, {self.device})"


# A hub id, a folder, a loaded Hugging Face model, or a `Model`.
Source = str | os.PathLike[str] | nn.Module | Model


def load(
    source: Source,
    *,
    tokenizer: Any = None,
    backend: str = "hf",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Load a model from a hub id, a folder or a LoRA adapter's folder, or wrap one that is already loaded.

    `tokenizer` (an object, hub id or folder) replaces the model's own. The default device is CUDA where there is one.
    The default dtype is the checkpoint's on a GPU and float32 on a CPU, where half precision can be a hundred times
    slower. A loaded model is shared as it is, and copied if another device or dtype is asked for.
    Only safetensors weights are read, and no code from a checkpoint is run.
    """
    if backend != "hf":
        raise ValueError(f"backend {backend!r} is not available: this version has 'hf' only")
    if isinstance(source, Model) and tokenizer is None and device is None and dtype is None:
        return source
    place, precision = _device(device), _dtype(dtype)
    _, tokenizer = describe(source, tokenizer)
    if isinstance(source, Model | nn.Module):
        module: Any = source.module if isinstance(source, Model) else source
        if place not in (None, module.device) or precision not in (None, module.dtype):
            module = copy.deepcopy(module).to(device=place, dtype=precision)
    else:
        place = place or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        module = _read_weights(str(source), precision or (torch.float32 if place.type == "cpu" else "auto")).to(place)
    model = Model(module, tokenizer, source_name(source))
    _ = model.layout  # an architecture that cannot be read fails here, not in the middle of a run
    return model


def describe(source: Source, tokenizer: Any = None, *, fallback: Any = None) -> tuple[Any, Any]:
    """A source's text config and tokenizer, without reading its weights.

    `fallback` is the tokenizer to use if the source brings none.
    """
    if isinstance(source, Model):
        config, places = source.config, []
        tokenizer = source.tokenizer if tokenizer is None else tokenizer
    elif isinstance(source, nn.Module) and hasattr(source, "config"):
        module: Any = source
        config = module.config.get_text_config()
        places = [module.config.name_or_path] if module.config.name_or_path and fallback is None else []
    elif isinstance(source, str | os.PathLike):
        places = [str(source), *filter(None, [_adapter_base(str(source))])]
        config = _read_config(places[-1]).get_text_config()
    else:
        raise ValueError(f"expected a hub id, a folder or a Hugging Face model, not {type(source).__name__}")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer, places, fallback = None, [str(tokenizer)], None
    if tokenizer is not None:
        return config, tokenizer
    # Given a folder without tokenizer files, transformers builds an empty tokenizer and says nothing.
    for place in places:
        if not Path(place).is_dir() or any(Path(place).glob("tokenizer*")) or any(Path(place).glob("vocab*")):
            return config, transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    if fallback is None:
        raise ValueError(f"{source_name(source)} has no tokenizer: pass one as `tokenizer`")
    return config, fallback


def source_name(source: Source) -> str:
    if isinstance(source, Model):
        return source.name
    if isinstance(source, nn.Module):
        return getattr(source, "name_or_path", "") or type(source).__name__
    return str(source)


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


def _adapter_base(source: str) -> str | None:
    path = Path(source) / _ADAPTER_CONFIG
    if not path.is_file():
        return None
    base = json.loads(path.read_text(encoding="utf-8")).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{path} names no base model")
    return str(base)


def _read_config(source: str) -> Any:
    folder = Path(source)
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file: give the model's folder")
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{source} is not a model's folder: it has no config.json")
        if not any(folder.glob("*.safetensors")):
            raise FileNotFoundError(f"{source} has no .safetensors weights (pickled .bin weights are never loaded)")
    elif folder.is_absolute() or source.startswith((".", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"no such model: the folder {source} does not exist")
    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except OSError as error:
        if folder.is_dir():
            raise
        raise FileNotFoundError(
            f"no such model: {source} is not a folder, and the Hugging Face hub did not supply it "
            "(misspelt, private, or no connection)"
        ) from error


def _read_weights(source: str, dtype: torch.dtype | str) -> Any:
    base = _adapter_base(source)
    try:
        if base is not None:
            return _read_adapter(source, _read_weights(base, dtype))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (SafetensorError, RuntimeError) as error:
        raise OSError(f"cannot read the weights of {source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} weights, which would be left random; one is {missing[0]}")
    return module.eval()


def _read_adapter(source: str, base: Any) -> Any:
    """The adapter stays unmerged: in half precision, merging can round a small update away."""
    import peft

    if not (Path(source) / "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{source} has no adapter_model.safetensors (pickled weights are never loaded)")
    module = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(source))
    if missing := module.load_adapter(source, "default").missing_keys:
        raise ValueError(f"the adapter {source} does not fit its base model: it has no weights for {missing[0]}")
    return module.eval()


def _device(device: str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {str(device)!r} is not available: {error}") from error


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if not isinstance(dtype, str):
        return dtype
    if dtype not in _DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}: choose from {', '.join(_DTYPES)}")
    return _DTYPES[dtype]
