"""Tensors that lie in a nameless file, so that only the part in use takes up memory."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from vestige.activations.files.atomic import WriteError

LEAST_BYTES = 128 << 20  # anything smaller is quicker in memory

_MAPPINGS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def empty(shape: Sequence[int], dtype: torch.dtype, folder: Path | None, alike: int = 1) -> Tensor:
    """A tensor in `folder`, if that can be written to, and if `alike` such tensors would be large together."""
    size = math.prod(shape) * dtype.itemsize
    if folder is None or size * alike < LEAST_BYTES or not os.access(folder, os.W_OK):
        return torch.empty(tuple(shape), dtype=dtype)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            # If the disk filled up while the mapping was being written, the process would be killed.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            mapping = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise WriteError(f"cannot write {size / 1e6:.0f} MB of scratch in {folder}: {error.strerror}") from error
    _MAPPINGS.add(mapping)
    return torch.frombuffer(mapping, dtype=dtype).view(tuple(shape))


def release() -> None:
    """Hand back the memory of every tensor on disk. Its values stay in its file, and return when they are read."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_MAPPINGS):
            mapping.madvise(mmap.MADV_DONTNEED)
