"""Read configs, tokenizers and weights from folders and the hub. Only safetensors are read, and no code is run."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from vestige.activations.files.hashing import checksum
from vestige.activations.loading import adapters, hub, weight_files
from vestige.activations.loading.adapter_kinds import check_module, check_settings
from vestige.activations.loading.faults import MissingModel, NotAModelFolder, UnfitModel, reading

SETTLING_SECONDS = 2.0
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|template|\.model$")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
# Folders of these names are in every training run, and so do not say which model they hold.
_COMMON_NAME = re.compile(
    r"(?:(?:checkpoint|ckpt|global|step|iter|epoch|seed|run|v|final|best|last|latest|merged|full|base|saved|hf|model"
    r"|weights|out|output|result)s?|[\d_.-])+",
    re.IGNORECASE,
)
_CONVERT = (
    "pickled .bin weights are never loaded: if you trust them, convert them with "
    "AutoModelForCausalLM.from_pretrained(old).save_pretrained(new)"
)
TRAINING_RECORD = "vestige-training.json"
_STEP = re.compile(r"(?:checkpoint|ckpt|step|global_step|iter|epoch)[-_]?(\d+)", re.IGNORECASE)
_NEEDS_WEIGHTS = ContextVar("needs_weights", default=True)


@contextmanager
def without_weights() -> Iterator[None]:
    """Take a folder that has only a config and a tokenizer for a model."""
    token = _NEEDS_WEIGHTS.set(False)
    try:
        yield
    finally:
        _NEEDS_WEIGHTS.reset(token)


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a hub id at a revision."""

    place: str
    revision: str | None = None

    @classmethod
    def named(cls, source: str) -> "Checkpoint":
        """A hub id may end in "@revision"."""
        path = Path(source).expanduser()
        if path.exists():
            return cls(str(path.resolve()))
        pinned = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)@(\S+)", source)
        return cls(pinned[1], pinned[2]) if pinned else cls(source)

    def __str__(self) -> str:
        return f"{self.place}@{self.revision}" if self.revision else self.place

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": False}

    def _file(self, *names: str) -> Path | None:
        """The first of these that it has. A fault of the hub is raised, and never taken for absence."""
        if self._is_local:
            paths = (Path(self.place) / name for name in names)
            return next(filter(Path.is_file, paths), None)
        return hub.first_file(self.place, names, self.revision)

    @property
    def _is_local(self) -> bool:
        return Path(self.place).exists() or self._is_path

    @property
    def _is_path(self) -> bool:
        return Path(self.place).is_absolute() or self.place.startswith((".", "~")) or self.place.count("/") > 1

    @cached_property
    def base(self) -> "Checkpoint | None":
        """What an adapter is applied to; None if this is a whole model."""
        # The hub is not asked for an adapter's config where a model's is to be had.
        names = [adapters.CONFIG] if self._is_local else ["config.json", adapters.CONFIG]
        path = self._file(*names)
        if path is None or path.name != adapters.CONFIG:
            return None
        with reading(str(path)):
            settings = json.loads(path.read_text(encoding="utf-8"))
        check_settings(settings, str(self))
        if not settings.get("base_model_name_or_path"):
            raise UnfitModel(f"{path} names no base model")
        base = Checkpoint.named(str(settings["base_model_name_or_path"]))
        if base == self:
            raise UnfitModel(f"{path} names its own folder as its base model")
        if Path(base.place).exists():
            return base
        return Checkpoint(base.place, settings.get("revision"))

    @property
    def is_lost(self) -> bool:
        """Whether neither this machine nor the hub has a model there."""
        return self._file("config.json", adapters.CONFIG) is None

    def may_have_moved_to(self, name: str) -> bool:
        """Whether a model elsewhere has this one's name, which is all that an adapter records of its base.

        A name such as "final" counts only with the folder above it. Another hub id, or revision, is another model.
        """
        other = Checkpoint.named(name)
        if self.revision or not (self._is_path or other._is_local):
            return self == other
        for ours, theirs in zip(reversed(Path(self.place).parts), reversed(Path(other.place).parts), strict=False):
            if ours != theirs or not _COMMON_NAME.fullmatch(ours):
                return ours == theirs
        return False

    def files(self) -> list[Path]:
        """Its files and its base's, as far as they are on this machine."""
        anchor = self._file(adapters.CONFIG if self.base else "config.json")
        files = sorted(filter(Path.is_file, anchor.parent.iterdir())) if anchor else []
        if self.base:
            files += self.base.files()
        return files

    def stamp(self) -> list[tuple[Any, ...]] | None:
        """What changes whenever a file does, and takes no time to read; None if it cannot vouch for the weights.

        No program can set a file's change time. As in git, a file that has only just changed is not trusted, since
        it could change again within one tick of a coarse clock.
        """
        stats = {path: path.stat() for path in self.files()}
        fresh = any(time.time() - max(s.st_ctime, s.st_mtime) < SETTLING_SECONDS for s in stats.values())
        if fresh or not any(path.suffix == ".safetensors" for path in stats):
            return None
        return [(str(path), s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]

    def tokenizer_checksums(self) -> list[tuple[str, str]]:
        """A hash of each file that a tokenizer can be read from."""
        files = [path for path in self.files() if _TOKENIZER_FILE.search(path.name)]
        return [(path.name, checksum(path)) for path in files]

    def config(self) -> Any:
        if self.base is not None:
            return self._adapter_config(self.base)
        folder = Path(self.place)
        if folder.is_file():
            raise NotAModelFolder(f"{self} is a file: give the model's folder")
        if folder.is_dir():
            if self.revision:
                raise ValueError(f"{self.place} is a folder, and only a hub id has revisions")
            if not (folder / "config.json").is_file():
                raise MissingModel(f"{self} is not a model's folder: it has no config.json")
            if _NEEDS_WEIGHTS.get() and not any(folder.glob("*.safetensors")):
                raise MissingModel(f"{self} has no .safetensors weights ({_CONVERT})")
        elif self._is_path:
            raise MissingModel(f"no such model: the folder {self} does not exist")
        elif self._file("config.json") is None:
            raise MissingModel(
                f"no such model: {self} is not a folder, and the Hugging Face hub did not supply it "
                "(misspelt, private, or not cached in offline mode)"
            )
        with reading(f"the config of {self}"):
            return transformers.AutoConfig.from_pretrained(self.place, **self._options)

    def _adapter_config(self, base: "Checkpoint") -> Any:
        try:
            config = base.config()
        except FileNotFoundError as error:
            raise MissingModel(
                f"the base model that {self}/{adapters.CONFIG} names is missing ({error}). If it has moved, set "
                "base_model_name_or_path in that file to where it is now"
            ) from error
        with suppress(SafetensorError):  # a broken file is reported when its weights are read
            path = self._file(adapters.WEIGHTS)
            size = weight_files.vocabulary_size(path) if path else None
            if size:
                config.get_text_config().vocab_size = size
        return config

    def tokenizer(self) -> Any:
        """Its own, or its base's, or None. Where there is no vocabulary, transformers would build an empty one."""
        folder = Path(self.place)
        if folder.is_dir():
            patterns = (*_VOCABULARY_FILES, "tokenizer.*", "vocab*", "*.model")
            has_vocabulary = any(any(folder.glob(pattern)) for pattern in patterns)
        else:
            self._fetch_optional(_TOKENIZER_SETTINGS, before=_VOCABULARY_FILES)
            has_vocabulary = self._file(*_VOCABULARY_FILES) is not None
        if has_vocabulary:
            with reading(f"the tokenizer of {self}"):
                return transformers.AutoTokenizer.from_pretrained(self.place, **self._options)
        return self.base.tokenizer() if self.base else None

    def _fetch_optional(self, names: Sequence[str], before: Sequence[str]) -> None:
        if not self._is_local:
            hub.fetch_optional(self.place, names, self.revision, before)

    def weights(self, dtype: torch.dtype | str, device_map: Any, bases: dict["Checkpoint", Any] | None = None) -> Any:
        """`bases` names the models that adapters are applied to, and keeps the last one read for them to share."""
        if bases is not None and bases.get(self) is not None:
            return bases[self]
        if self.base is not None:
            shared = bases is not None and self.base in bases
            return self.applied_to(self.base.weights(dtype, device_map, bases), shared)
        if bases is None or self not in bases:
            return self._whole(dtype, device_map)
        bases.update(dict.fromkeys(bases))  # which frees the one that was read before
        bases[self] = self._whole(dtype, device_map)
        return bases[self]

    def applied_to(self, base: Any, shared: bool) -> Any:
        """This adapter on a model in memory, which is left as it was if it is `shared`."""
        path = self._file(adapters.WEIGHTS)
        if path is None:
            raise MissingModel(
                f"{self} has no {adapters.WEIGHTS} (pickled weights are never loaded: if you trust them, convert them "
                "with peft's AutoPeftModelForCausalLM.from_pretrained(old).save_pretrained(new))"
            )
        return adapters.adapted(base, path, str(self), shared)

    def _weight_files(self) -> list[Path]:
        """As transformers chooses them. A shard that is missing is left for it to report."""
        first = self._file(*_WEIGHT_FILES)
        if first is None:
            return []
        if first.suffix == ".safetensors":
            return [first]
        with reading(str(first)):
            names = set(json.loads(first.read_text(encoding="utf-8"))["weight_map"].values())
        return [path for path in map(self._file, sorted(names)) if path]

    def _whole(self, dtype: torch.dtype | str, device_map: Any) -> Any:
        config = self.config()
        self._fetch_optional(["generation_config.json", adapters.CONFIG], before=_WEIGHT_FILES)
        files = self._weight_files()
        is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        with_images = is_multimodal and hasattr(config, "vision_config")
        if not files and not Path(self.place).is_dir() and not getattr(config, "transformers_weights", None):
            raise MissingModel(f"the Hugging Face hub supplied no .safetensors weights for {self} ({_CONVERT})")
        kind = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
        # On CUDA, later releases of transformers fetch kernels from the hub and run them, unless told not to.
        options = {"dtype": dtype, "device_map": device_map, "use_kernels": False, "output_loading_info": True}
        with reading(f"the weights of {self}"):
            if weight_files.is_wrapped(files):
                module, report = self._renamed(config, with_images, files, options)
            else:
                module, report = kind.from_pretrained(self.place, use_safetensors=True, **options, **self._options)
        if missing := sorted(report["missing_keys"]):
            raise UnfitModel(f"{self} lacks {len(missing)} weights, which would be left random; one is {missing[0]}")
        check_module(module, str(self))  # transformers applies an adapter that lies beside a hub model's weights
        return module.eval()

    def _renamed(self, config: Any, with_images: bool, files: list[Path], options: dict[str, Any]) -> tuple[Any, Any]:
        """transformers' own `key_mapping` is not used, since it would put the prefixes back when the model is saved."""
        kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if with_images:
            kinds = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        weights = weight_files.plainly_named(files)
        module, report = kinds[type(config)].from_pretrained(None, config=config, state_dict=weights, **options)
        module.config.name_or_path = module.name_or_path = self.place
        if path := self._file("generation_config.json"):
            module.generation_config = transformers.GenerationConfig.from_pretrained(path.parent)
        return module, report


def run_checkpoints(source: str) -> dict[int, Path]:
    """The checkpoints in a training run's folder, by step.

    If another trainer left a model in the folder itself, that is what the folder stands for: write "run/checkpoint-*".
    """
    folder = Path(source).expanduser()
    pattern = None
    if folder.name.endswith("*"):
        pattern = folder.name
        folder = folder.parent
    is_model = any((folder / name).is_file() for name in ("config.json", adapters.CONFIG))
    if not folder.is_dir() or (is_model and not pattern and not (folder / TRAINING_RECORD).is_file()):
        return {}
    by_step: dict[int, Path] = {}
    for path in folder.glob(pattern or "*"):
        step = _STEP.fullmatch(path.name)
        if step is None or not path.is_dir():
            continue
        if int(step[1]) in by_step:
            raise ValueError(f"two checkpoints in {folder} have the same step")
        by_step[int(step[1])] = path
    return dict(sorted(by_step.items()))
