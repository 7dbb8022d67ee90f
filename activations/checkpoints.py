"""Read configs, tokenizers and weights from folders and the hub. Only safetensors are read, and no code is run."""

import copy
import json
import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.utils import cached_file

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SETTLING_SECONDS = 2.0
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|template|\.model$")
_STEP = re.compile(r"(?:checkpoint|ckpt|step|global_step|iter|epoch)[-_]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a hub id at a revision."""

    place: str
    revision: str | None = None

    @classmethod
    def named(cls, source: str) -> "Checkpoint":
        """A hub id may end in "@revision"."""
        hub = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)@(\S+)", source)
        if (path := Path(source).expanduser()).exists():
            return cls(str(path.resolve()))
        return cls(hub[1], hub[2]) if hub else cls(source)

    def __str__(self) -> str:
        return f"{self.place}@{self.revision}" if self.revision else self.place

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": False}

    def _file(self, name: str) -> Path | None:
        if Path(self.place).exists() or self._is_path:
            return path if (path := Path(self.place) / name).is_file() else None
        try:
            return Path(cached_file(self.place, name, revision=self.revision))
        except OSError:
            return None

    @property
    def _is_path(self) -> bool:
        return Path(self.place).is_absolute() or self.place.startswith((".", "~")) or self.place.count("/") > 1

    @cached_property
    def base(self) -> "Checkpoint | None":
        """What an adapter is applied to; None if this is a whole model."""
        # The hub is not asked for an adapter's config where a model's is to be had.
        if (not Path(self.place).is_dir() and self._file("config.json")) or not (path := self._file(_ADAPTER_CONFIG)):
            return None
        settings = json.loads(path.read_text(encoding="utf-8"))
        if not settings.get("base_model_name_or_path"):
            raise ValueError(f"{path} names no base model")
        base = Checkpoint.named(str(settings["base_model_name_or_path"]))
        if base == self:
            raise ValueError(f"{path} names its own folder as its base model")
        return base if Path(base.place).exists() else Checkpoint(base.place, settings.get("revision"))

    def files(self) -> list[Path]:
        """Its files and its base's, as far as they are on this machine."""
        anchor = self._file(_ADAPTER_CONFIG if self.base else "config.json")
        own = sorted(path for path in anchor.parent.iterdir() if path.is_file()) if anchor else []
        return own + (self.base.files() if self.base else [])

    def stamp(self) -> list[tuple[Any, ...]] | None:
        """What changes whenever a file does, and takes no time to read; None if it cannot vouch for the weights.

        No program can set a file's change time. As in git, a file that has only just changed is not trusted, since
        it could change again within one tick of a coarse clock.
        """
        found = {path: path.stat() for path in self.files()}
        fresh = any(time.time() - max(s.st_ctime, s.st_mtime) < SETTLING_SECONDS for s in found.values())
        if fresh or not any(path.suffix == ".safetensors" for path in found):
            return None
        return [(str(path), s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in found.items()]

    def wording(self) -> list[tuple[str, str]]:
        """A hash of each file that a tokenizer can be read from."""
        files = [path for path in self.files() if _TOKENIZER_FILE.search(path.name)]
        return [(path.name, xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files]

    def config(self) -> Any:
        if self.base is not None:
            try:
                return self.base.config()
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"the base model that {self}/{_ADAPTER_CONFIG} names is missing ({error})"
                ) from error
        folder = Path(self.place)
        if folder.is_file():
            raise NotADirectoryError(f"{self} is a file: give the model's folder")
        if folder.is_dir():
            if self.revision:
                raise ValueError(f"{self.place} is a folder, and only a hub id has revisions")
            if not (folder / "config.json").is_file():
                raise FileNotFoundError(f"{self} is not a model's folder: it has no config.json")
            if not any(folder.glob("*.safetensors")):
                raise FileNotFoundError(f"{self} has no .safetensors weights (pickled .bin weights are never loaded)")
        elif self._is_path:
            raise FileNotFoundError(f"no such model: the folder {self} does not exist")
        try:
            return transformers.AutoConfig.from_pretrained(self.place, **self._options)
        except OSError as error:
            if folder.is_dir():
                raise
            raise FileNotFoundError(
                f"no such model: {self} is not a folder, and the Hugging Face hub did not supply it "
                "(misspelt, private, or no connection)"
            ) from error

    def tokenizer(self) -> Any:
        """Its own, or its base's, or None. Given a folder with none, transformers would build an empty one."""
        folder = Path(self.place)
        if folder.is_dir():
            own = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        else:
            own = self.base is None or self._file("tokenizer_config.json") is not None
        if own:
            return transformers.AutoTokenizer.from_pretrained(self.place, **self._options)
        return self.base.tokenizer() if self.base else None

    def weights(self, dtype: torch.dtype | str, device_map: Any, bases: dict["Checkpoint", Any] | None = None) -> Any:
        """`bases` names the models that adapters are applied to, and keeps the last one read for them to share."""
        if bases is not None and bases.get(self) is not None:
            return bases[self]
        try:
            if self.base is not None:
                shared = bases is not None and self.base in bases
                return self._adapted(self.base.weights(dtype, device_map, bases), shared)
            if bases is None or self not in bases:
                return self._whole(dtype, device_map)
            bases.update(dict.fromkeys(bases))
            bases[self] = self._whole(dtype, device_map)
            return bases[self]
        except torch.OutOfMemoryError:
            raise
        except (SafetensorError, RuntimeError) as error:
            raise OSError(f"cannot read the weights of {self}: {error}") from error

    def _whole(self, dtype: torch.dtype | str, device_map: Any) -> Any:
        config = self.config()
        with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(
            config, "vision_config"
        )
        kind = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
        try:
            module, report = kind.from_pretrained(
                self.place,
                dtype=dtype,
                device_map=device_map,
                use_safetensors=True,
                output_loading_info=True,
                **self._options,
            )
        except ImportError as error:
            raise ValueError(f"{self} needs a package that is not installed: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self} lacks {len(missing)} weights, which would be left random; one is {missing[0]}")
        return module.eval()

    def _adapted(self, base: Any, shared: bool) -> Any:
        """The adapter stays unmerged: in half precision, merging can round a small update away."""
        import peft

        if not (path := self._file(_ADAPTER_WEIGHTS)):
            raise FileNotFoundError(f"{self} has no {_ADAPTER_WEIGHTS} (pickled weights are never loaded)")
        settings = peft.PeftConfig.from_pretrained(self.place, revision=self.revision)
        if settings.is_prompt_learning:
            raise ValueError(f"{self} adds virtual tokens, which shift every position: only weight adapters are read")
        if shared:
            with safe_open(path, framework="pt") as file:
                additive = all(".lora_" in name for name in list(file.keys()))
            # Any other adapter writes to its base's own weights, and so needs them to itself.
            base = (
                _twin(base)
                if additive and settings.init_lora_weights in (True, False, "gaussian")
                else copy.deepcopy(base)
            )
        settings.base_model_name_or_path = base.name_or_path  # or peft warns that the path is spelt otherwise
        module = peft.get_peft_model(base, settings)
        if missing := module.load_adapter(str(path.parent), "default").missing_keys:
            raise ValueError(f"the adapter {self} does not fit its base model: it has no weights for {missing[0]}")
        return module.eval()


def _twin(module: nn.Module) -> Any:
    """New modules around the same tensors."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def run_checkpoints(source: str) -> dict[int, Path]:
    """The checkpoints in a training run's folder, by step. If that is itself a model, write "run/checkpoint-*"."""
    folder = Path(source).expanduser()
    folder, pattern = (folder.parent, folder.name) if folder.name.endswith("*") else (folder, None)
    is_model = any((folder / name).is_file() for name in ("config.json", _ADAPTER_CONFIG))
    if not folder.is_dir() or (is_model and not pattern):
        return {}
    steps = {path: _STEP.fullmatch(path.name) for path in folder.glob(pattern or "*") if path.is_dir()}
    found = [(int(step[1]), path) for path, step in steps.items() if step]
    if len(dict(found)) < len(found):
        raise ValueError(f"two checkpoints in {folder} have the same step")
    return dict(sorted(found))
