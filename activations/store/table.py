"""Gather results row by row: from the shards of a store where it has them, and from the model for the rest."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.store import checking, disk_tensors
from vestige.activations.store.shards import UNSIGNED, Store
from vestige.activations.store.tensor_files import read_verified, skipping_faults

# Has the model compute some entries of a table again, and gives their rows by field.
Recompute = Callable[[list[int]], Mapping[str, Tensor]]

_SHARD_BYTES = 32 << 20
_SCATTER_ROWS = 1024
_SHARD_SECONDS = 30.0  # the most work that a killed process loses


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
