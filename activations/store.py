"""Results on disk, as safetensors shards that are written once and memory-mapped when read. See docs/formats.md."""

import os
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vestige.activations import spool
from vestige.activations.files import replacing
from vestige.activations.fingerprint import fingerprint, is_altered, is_lasting, tensor_digest
from vestige.activations.hashing import code_digest, digest
from vestige.activations.models import Model
from vestige.activations.upkeep import LABEL, STORE_FORMAT

StorePath = str | os.PathLike[str]

_SHARD_BYTES = 64 << 20
_SCATTER_ROWS = 1024
_SHARD_SECONDS = 30.0  # the most work that a killed process loses


@dataclass(frozen=True)
class Store:
    """One model's part of a store."""

    folder: Path

    @classmethod
    def open(cls, root: StorePath | None, model: Model) -> "Store | None":
        return None if root is None or is_altered(model) else cls.at(root, fingerprint(model), model.name)

    @classmethod
    def at(cls, root: StorePath | None, identity: str, source: str) -> "Store | None":
        """`identity` is a model's fingerprint. One that is edited or hooked has no store."""
        if root is None or not is_lasting(identity):
            return None
        folder = Path(root).expanduser() / STORE_FORMAT / identity
        folder.mkdir(parents=True, exist_ok=True)
        # A store that is full or read-only can still be read.
        with suppress(OSError), replacing(folder / LABEL) as scratch:
            scratch.write_text(source, encoding="utf-8")
        return cls(folder)

    def keep(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        """Keep what was worked out from the stored results, if there is room. It holds until the code changes."""
        with suppress(OSError):
            _write(self._derived(key), {name: torch.tensor(array).contiguous() for name, array in arrays.items()})

    def recall(self, key: str) -> dict[str, np.ndarray] | None:
        with suppress(OSError, SafetensorError, _Damaged), safe_open(self._derived(key), framework="pt") as file:
            return {name: _verified(file, name).numpy().copy() for name in list(file.keys())}
        return None

    def _derived(self, key: str) -> Path:
        return self.folder / "derived" / f"{digest([key, code_digest()])}.safetensors"


@dataclass
class Table:
    """Results being gathered, from a store or from the model. Entry `i` owns `counts[i]` rows of every field.

    `entries[i]` is all that decides those rows, beside the model and the field's name. With a store, large fields are
    spooled there. Rows are stored in the dtype that they come in, and a field is in the widest of those and `least`.
    """

    kind: str
    entries: Sequence[Any]
    counts: Sequence[int]
    names: Sequence[str]
    store: Store | None
    least: torch.dtype | None = None
    fields: dict[str, Tensor] = field(default_factory=dict)
    _unsaved: list[tuple[list[int], dict[str, Tensor]]] = field(default_factory=list)
    _unsaved_bytes: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    @cached_property
    def offsets(self) -> np.ndarray:
        return _offsets(self.counts)

    @cached_property
    def keys(self) -> list[bytes]:
        return [bytes.fromhex(digest(entry)) for entry in self.entries]

    def recall(self) -> np.ndarray:
        """Fill in what the store has. Returns which (entry, field) are still missing."""
        missing = np.repeat(np.asarray(self.counts)[:, None] > 0, len(self.names), axis=1)
        if self.store is None:
            return missing
        for path in sorted((self.store.folder / self.kind).glob("*.safetensors")):
            if not missing.any():
                break
            try:
                self._recall_shard(path, missing)
            except FileNotFoundError:
                continue  # another process has pruned it
            except (SafetensorError, _Damaged):
                warnings.warn(f"{path} is damaged: it is removed, and what it held is computed again", stacklevel=2)
                path.unlink(missing_ok=True)
        return missing

    def put(self, entries: list[int], values: dict[str, Tensor]) -> None:
        """Take in newly computed rows, given entry after entry."""
        rows = _rows(self.offsets, entries)
        values = {name: tensor.cpu() for name, tensor in values.items()}
        for name, tensor in values.items():
            self._place(name, rows, tensor)
        if self.store is not None and len(rows) and values:
            self._unsaved.append(([i for i in entries if self.counts[i]], values))
            self._unsaved_bytes += sum(tensor.nbytes for tensor in values.values())
            if self._unsaved_bytes > _SHARD_BYTES or time.monotonic() - self._saved_at > _SHARD_SECONDS:
                self._save()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Store what was computed, even if the block is interrupted."""
        try:
            yield
        finally:
            self._save()

    def _place(self, name: str, rows: Tensor, values: Tensor) -> None:
        held = self.fields.get(name)
        dtype = torch.promote_types(values.dtype, (self.least or values.dtype) if held is None else held.dtype)
        if held is None or held.dtype != dtype:
            shape = (int(self.offsets[-1]), *values.shape[1:])
            folder = self.store.folder if self.store else None
            self.fields[name] = spool.empty(shape, dtype, folder, alike=len(self.names))
            if held is not None:
                self.fields[name].copy_(held)
        for start in range(0, len(rows), _SCATTER_ROWS):
            part = slice(start, start + _SCATTER_ROWS)
            self.fields[name][rows[part]] = values[part].to(dtype)
            spool.release()

    def _recall_shard(self, path: Path, missing: np.ndarray) -> None:
        with safe_open(path, framework="pt") as shard:
            held = set(shard.keys())
            verified = partial(_verified, shard)
            stored = {key.tobytes(): number for number, key in enumerate(verified("keys").numpy())}
            hits = [i for i in np.flatnonzero(missing.any(1)).tolist() if self.keys[i] in stored]
            source = _rows(_offsets(verified("counts").tolist()), [stored[self.keys[i]] for i in hits])
            target = _rows(self.offsets, hits)
            for column, name in enumerate(self.names):
                if name in held and missing[hits, column].any():
                    self._place(name, target, verified(name)[source])
                    missing[hits, column] = False

    def _save(self) -> None:
        shards: dict[tuple[str, ...], list[tuple[list[int], dict[str, Tensor]]]] = defaultdict(list)
        for entries, values in self._unsaved:
            shards[tuple(values)].append((entries, values))
        self._unsaved = []
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()
        for names, parts in shards.items():
            assert self.store is not None
            entries = [entry for listed, _ in parts for entry in listed]
            tensors = {name: torch.cat([values.pop(name) for _, values in parts]) for name in names}
            tensors["keys"] = torch.tensor([list(self.keys[i]) for i in entries], dtype=torch.uint8)
            tensors["counts"] = torch.tensor([self.counts[i] for i in entries])
            _write(self.store.folder / self.kind / f"{uuid.uuid4().hex}.safetensors", tensors)


class _Damaged(Exception):
    """A shard's contents do not match its checksums."""


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as scratch:
        save_file(tensors, scratch, {name: tensor_digest(tensor) for name, tensor in tensors.items()})


def _verified(file: Any, name: str) -> Tensor:
    if name not in list(file.keys()) or tensor_digest(tensor := file.get_tensor(name)) != (file.metadata() or {}).get(
        name
    ):
        raise _Damaged
    return tensor


def _offsets(counts: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *counts], dtype=np.int64)


def _rows(offsets: np.ndarray, entries: list[int]) -> Tensor:
    chosen = np.asarray(entries, dtype=np.int64)
    counts = offsets[chosen + 1] - offsets[chosen]
    return torch.from_numpy(np.repeat(offsets[chosen] - (counts.cumsum() - counts), counts) + np.arange(counts.sum()))
