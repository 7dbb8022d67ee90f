"""Safetensors files that are written whole or not at all, and that hold a checksum of each of their tensors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from vestige.activations.files.atomic import replacing
from vestige.activations.store.fingerprint import tensor_digest


class Damaged(Exception):
    """A file's tensors do not match its checksums."""


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str] | None = None) -> None:
    """The `notes` go into the metadata, beside the checksums."""
    checksums = {name: tensor_digest(tensor) for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        # safetensors' `save_file` would use a scratch file whose name does not say whether its writer is still alive.
        scratch.write_bytes(save(tensors, checksums | (notes or {})))


def read_verified(file: Any, name: str) -> Tensor:
    """One tensor of a file that `safe_open` has opened."""
    if name not in list(file.keys()):
        raise Damaged
    tensor = file.get_tensor(name)
    if tensor_digest(tensor) != (file.metadata() or {}).get(name):
        raise Damaged
    return tensor


@contextmanager
def skipping_faults(path: Path) -> Iterator[None]:
    """Pass over a file that is gone, and remove one that is damaged."""
    try:
        yield
    except FileNotFoundError:
        pass  # another process has pruned it
    except (SafetensorError, Damaged):
        warnings.warn(f"{path} is damaged: it is removed, and what it held is computed again", stacklevel=2)
        path.unlink(missing_ok=True)
