"""Results on disk, as safetensors shards that are written once and memory-mapped when read.

A shard is `v1/<model fingerprint>/<activations | logprobs | sinks | replies>/<random name>.safetensors`.

The fingerprint is an XXH3-128 hash of the weights, their dtype, the config and any adapter's state. That of a model
with hooks ends in `(hooked)`, and nothing is stored under it. A shard is never changed once it is written. Its metadata
has each tensor's checksum, and a shard that fails one is deleted with a warning and computed again. It also has the
`signature` of the model that computed it, and that model's `origin`, which is `files` or `memory`. Shards of earlier
releases have neither.

Its tensors are:

- `keys` (entry, 16): A hash of the token ids and of what was asked: positions, pooling and the rule for sinks, or
  length and stop tokens, and a sample's key and temperature.
- `counts` (entry): The number of rows that each entry owns in every other tensor.
- `<site>.<layer>`, `logprob`, `details`, `sink` or `token`: The rows, entry after entry. States are in the dtype that
  the model made them in, or in float32, as means are; both are read. `details` says whether a scored token is the
  likeliest, and gives its standard score. A reply is filled with -1 after its end.

A model's folder also has the files below. The first two's hashes cover Vestige's source and its libraries' versions, so
an upgrade reads none of the old ones.

- `derived/<hash>.safetensors`: One analysis's measurement of the model. The original's folder also has each audit's
  tables and figures. The tensor `tree` holds JSON with a `version` and the measurement's structure. The other tensors
  hold its arrays, and its tables as Parquet bytes.
- `stamps/<hash>.txt`: JSON that says that a checkpoint's files, at their sizes, inodes and change times, load as this
  model.
- `refuted/<hash>.txt`: An empty file. It says that a model of one signature did not give the results stored under that
  or no signature, and is served none of them.
- `source.txt`: Where the model was last loaded from. The file's date is that of the last use.

An endpoint's replies are UTF-8 files at `v1/endpoint/<hash>.txt`, where the hash covers the URL, model, prompt, length
and any seed. Version 2 is JSON with `version`, `text`, `reasoning`, `refusal`, `finish_reason` and `changes`, and its
hash includes the version. Version 1 holds the content alone. It still serves judges and writers, but never an agent,
whose reasoning it lacks.
"""

import os
import uuid
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vestige.activations.files.atomic import replacing
from vestige.activations.files.hashing import code_digest, digest
from vestige.activations.loading.models import Model, Source, in_memory
from vestige.activations.store.fingerprint import fingerprint, is_altered, is_lasting
from vestige.activations.store.pruning import LABEL, STORE_FORMAT, remove_half_written
from vestige.activations.store.signature import signature
from vestige.activations.store.tensor_files import Damaged, read_verified, skipping_faults, write_tensors

StorePath = str | os.PathLike[str]

_SIGNATURE = "signature"  # in a shard's metadata, beside the checksums
_ORIGIN = "origin"
_FILES = "files"
UNSIGNED = ""  # earlier releases did not say who had computed a shard


@dataclass
class Trust:
    """What one run has learned of the store's results for one model. A writer is the signature on a shard."""

    twins: int = 0  # how many other models with its fingerprint the run had met before it
    refuted: set[str] = field(default_factory=set)  # writers whose results are not this model's
    served: set[str] = field(default_factory=set)  # writers whose results have passed a check, and been used

    @property
    def misled(self) -> bool:
        """Whether results were used before a later check showed that another model had written them."""
        return bool(self.served & self.refuted)


@dataclass(frozen=True, eq=False)
class Store:
    """One model's part of a store, which it shares with any other that has its fingerprint.

    A model that Vestige has just read `from_files` is what its fingerprint says, and is served what another such model
    computed. Any other result needs the model's own signature, and a sample of those is computed again first.
    """

    folder: Path
    model: Model | None = None  # without one, only what was kept can be recalled
    from_files: bool = False
    trust: Trust = field(default_factory=Trust)

    @classmethod
    def open(cls, root: StorePath | None, model: Model, source: Source | None = None) -> "Store | None":
        """`source` is what the model has just been loaded from."""
        if root is None or is_altered(model):
            return None
        store = cls.at(root, fingerprint(model), model.name)
        if store is None:
            return None
        from_files = source is not None and in_memory(source) is None
        return cls(store.folder, model, from_files)

    @classmethod
    def at(cls, root: StorePath | None, identity: str, source: str) -> "Store | None":
        """`identity` is a model's fingerprint. One that is edited or hooked has no store."""
        if root is None or not is_lasting(identity):
            return None
        folder = Path(root).expanduser() / STORE_FORMAT / identity
        folder.mkdir(parents=True, exist_ok=True)
        remove_half_written(folder.parent)
        # A store that is full or read-only can still be read.
        with suppress(OSError), replacing(folder / LABEL) as scratch:
            scratch.write_text(source, encoding="utf-8")
        return cls(folder)

    @cached_property
    def writer(self) -> str:
        """Two models in one run never share results, however alike they seem: the caller gave them as two."""
        assert self.model is not None
        return digest([signature(self.model), self.trust.twins])

    def may_try(self, writer: str) -> bool:
        """Whether a writer's results may be this model's."""
        if writer not in (self.writer, UNSIGNED) or writer in self.trust.refuted:
            return False
        return not self._refutation(writer).exists()

    def refute(self, writer: str) -> None:
        """The results stay, but no later sample is trusted to tell the two apart, since they may differ little."""
        assert self.model is not None
        self.trust.refuted.add(writer)
        with suppress(OSError), replacing(self._refutation(writer)) as scratch:
            scratch.touch()
        warnings.warn(
            f"{self.folder} holds results of another model with the weights of {self.model.name}, so they are not used",
            stacklevel=2,
        )

    def _refutation(self, writer: str) -> Path:
        return self.folder / "refuted" / f"{digest([self.writer, writer])}.txt"

    def shards_by_writer(self, kind: str) -> dict[str | None, list[Path]]:
        """The shards of one kind of result. Those under None can be served with no check."""
        by_writer: dict[str | None, list[Path]] = defaultdict(list)
        for path in sorted((self.folder / kind).glob("*.safetensors")):
            with skipping_faults(path), safe_open(path, framework="pt") as shard:
                notes = shard.metadata() or {}
                is_sure = self.from_files and notes.get(_ORIGIN) == _FILES
                by_writer[None if is_sure else notes.get(_SIGNATURE, UNSIGNED)].append(path)
        return by_writer

    def write_shard(self, kind: str, tensors: dict[str, Tensor]) -> None:
        notes = {_SIGNATURE: self.writer, _ORIGIN: _FILES if self.from_files else "memory"}
        write_tensors(self.folder / kind / f"{uuid.uuid4().hex}.safetensors", tensors, notes)

    def keep(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        """Keep what was worked out from the stored results, if there is room. It holds until the code changes."""
        with suppress(OSError):
            write_tensors(
                self._derived(key), {name: torch.tensor(array).contiguous() for name, array in arrays.items()}
            )

    def recall(self, key: str) -> dict[str, np.ndarray] | None:
        with suppress(OSError, SafetensorError, Damaged), safe_open(self._derived(key), framework="pt") as file:
            return {name: read_verified(file, name).numpy().copy() for name in list(file.keys())}
        return None

    def _derived(self, key: str) -> Path:
        return self.folder / "derived" / f"{digest([key, code_digest()])}.safetensors"
