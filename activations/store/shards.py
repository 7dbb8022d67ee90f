"""Results on disk, as safetensors shards that are written once and memory-mapped when read. See docs/formats.md."""

import os
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vestige.activations.files.atomic import replacing
from vestige.activations.files.hashing import code_digest, digest
from vestige.activations.loading.models import Model, Source, in_memory
from vestige.activations.store import checking, disk_tensors
from vestige.activations.store.fingerprint import fingerprint, is_altered, is_lasting
from vestige.activations.store.pruning import LABEL, STORE_FORMAT, remove_half_written
from vestige.activations.store.signature import signature
from vestige.activations.store.tensor_files import Damaged, read_verified, skipping_faults, write_tensors

StorePath = str | os.PathLike[str]
# Has the model compute some entries of a table again, and gives their rows by field.
Recompute = Callable[[list[int]], Mapping[str, Tensor]]

_SHARD_BYTES = 32 << 20
_SCATTER_ROWS = 1024
_SHARD_SECONDS = 30.0  # the most work that a killed process loses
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


@dataclass
class Table:
    """Results being gathered, from a store or from the model. Entry `i` owns `counts[i]` rows of every field.

    `entries[i]` is all that decides those rows, beside the model and the field's name, and starts with the token ids.
    With a store, large fields are mapped from a file there. Rows are stored in the dtype that they come in, and a
    field is in the widest of those and `least`.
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

    def recall(self, recompute: Recompute) -> np.ndarray:
        """Fill in what the store has of this model's. Returns which (entry, field) are still missing.

        Results that need a check are served only if a sample of them agrees with what `recompute` gives.
        """
        wanted = np.repeat(np.asarray(self.counts)[:, None] > 0, len(self.names), axis=1)
        if self.store is None or not wanted.any():
            return wanted
        missing = wanted.copy()
        doubtful = self._recall_shards(self.store, missing)
        writer = self._disagreeing_writer(doubtful, recompute)
        if writer is None:
            self.store.trust.served.update(doubtful)
            if missing.any():
                _ = self.store.writer  # which runs the model, so it must not be left to the middle of a pass
            return missing
        self.fields.clear()
        if self.kind == "replies" and checking.is_coarse(self._precision):
            return wanted
        self.store.refute(writer)
        return self.recall(recompute)

    def put(self, entries: list[int], values: dict[str, Tensor]) -> None:
        """Take in newly computed rows, given entry after entry."""
        rows = _rows(self.offsets, entries)
        values = {name: tensor.cpu() for name, tensor in values.items()}
        for name, tensor in values.items():
            self._place(name, rows, tensor)
        if len(rows) and values and self._is_kept:
            self._unsaved.append(([i for i in entries if self.counts[i]], values))
            self._unsaved_bytes += sum(tensor.nbytes for tensor in values.values())
            if self._unsaved_bytes > _SHARD_BYTES or time.monotonic() - self._saved_at > _SHARD_SECONDS:
                self._save()

    @cached_property
    def _is_kept(self) -> bool:
        """Not if it could never be served."""
        return self.store is not None and (self.store.from_files or self.store.may_try(self.store.writer))

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Store what was computed, even if the block is interrupted."""
        try:
            yield
        finally:
            self._save()

    def _place(self, name: str, rows: Tensor, values: Tensor) -> None:
        """Write rows into a field, which is first made, or widened, if it has to be."""
        held = self.fields.get(name)
        narrowest = self.least if held is None else held.dtype
        dtype = torch.promote_types(values.dtype, narrowest or values.dtype)
        if held is None or held.dtype != dtype:
            shape = (int(self.offsets[-1]), *values.shape[1:])
            folder = self.store.folder if self.store else None
            self.fields[name] = disk_tensors.empty(shape, dtype, folder, alike=len(self.names))
            if held is not None:
                self.fields[name].copy_(held)
        for start in range(0, len(rows), _SCATTER_ROWS):
            part = slice(start, start + _SCATTER_ROWS)
            self.fields[name][rows[part]] = values[part].to(dtype)
            disk_tensors.release()

    def _recall_shards(self, store: Store, missing: np.ndarray) -> dict[str, np.ndarray]:
        """Returns which (entry, field) need a check, by their writer. The surest shards are read first."""
        by_writer = store.shards_by_writer(self.kind)
        doubtful = {}
        for writer in sorted(by_writer, key=lambda writer: (writer is not None, writer == UNSIGNED)):
            if not missing.any() or (writer is not None and not store.may_try(writer)):
                continue
            # An unsigned result may be any twin's, so an object is served one only if all of them are checked.
            if writer == UNSIGNED and not store.from_files and missing.any(1).sum() > checking.LEAST_SAMPLE:
                continue
            before = missing.copy()
            for path in by_writer[writer]:
                if missing.any():
                    with skipping_faults(path):
                        self._recall_shard(path, missing)
            served = before & ~missing
            if writer is not None and served.any():
                doubtful[writer] = served
        return doubtful

    def _recall_shard(self, path: Path, missing: np.ndarray) -> None:
        with safe_open(path, framework="pt") as shard:
            held = set(shard.keys())
            verified = partial(read_verified, shard)
            stored = {key.tobytes(): number for number, key in enumerate(verified("keys").numpy())}
            hits = [i for i in np.flatnonzero(missing.any(1)).tolist() if self.keys[i] in stored]
            source = _rows(_offsets(verified("counts").tolist()), [stored[self.keys[i]] for i in hits])
            target = _rows(self.offsets, hits)
            for column, name in enumerate(self.names):
                if name in held and missing[hits, column].any():
                    self._place(name, target, verified(name)[source])
                    missing[hits, column] = False

    def _disagreeing_writer(self, doubtful: Mapping[str, np.ndarray], recompute: Recompute) -> str | None:
        """A writer whose results the model does not give, if there is one."""
        for writer, served in doubtful.items():
            candidates = np.flatnonzero(served.any(1))
            lengths = [len(self.entries[entry][0]) for entry in candidates.tolist()]
            entries = candidates[checking.sample(lengths)].tolist()
            live = recompute(entries)
            rows = _rows(self.offsets, entries)
            for column, name in enumerate(self.names):
                held = torch.from_numpy(np.repeat(served[entries, column], [self.counts[i] for i in entries]))
                if not held.any():
                    continue
                stored = self.fields[name][rows[held]]
                if not checking.agree(stored, live[name][held], self._precision, are_states=self.kind == "activations"):
                    return writer
        return None

    @property
    def _precision(self) -> torch.dtype:
        assert self.store is not None and self.store.model is not None
        device = self.store.model.device.type
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        return self.store.model.module.dtype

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
            self.store.write_shard(self.kind, tensors)


def _offsets(counts: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *counts], dtype=np.int64)


def _rows(offsets: np.ndarray, entries: list[int]) -> Tensor:
    """The numbers of the rows that these entries own, entry after entry."""
    chosen = np.asarray(entries, dtype=np.int64)
    counts = offsets[chosen + 1] - offsets[chosen]
    starts_in_result = counts.cumsum() - counts
    shifts = np.repeat(offsets[chosen] - starts_in_result, counts)
    return torch.from_numpy(shifts + np.arange(counts.sum()))
