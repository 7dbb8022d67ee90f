"""Write a file so that a reader sees all of it or none."""

import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
from safetensors import SafetensorError

ABANDONED_SECONDS = 3600  # after which a half-written file is no longer being written
# A scratch file's name says which machine and process writes it, so that a later one can tell that it was left behind.
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"
_SCRATCH = re.compile(r"\.(?P<machine>[0-9a-f]{8})(?P<process>[0-9a-f]{8})[0-9a-f]{16}\.partial")


class WriteError(OSError):
    """A file could not be written, as on a full disk."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` only if the block ends without an error."""
    scratch = path.with_name(f".{_MACHINE}{os.getpid():08x}{uuid.uuid4().hex[:16]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _tidy_once(path.parent.absolute(), os.getpid())
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except WriteError:
        raise
    except (SafetensorError, OSError) as error:
        raise WriteError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_abandoned(folder: Path) -> None:
    """Remove the scratch files that a killed process left in a folder."""
    for path in folder.glob(".*.partial"):
        if writer := _SCRATCH.fullmatch(path.name):
            with suppress(OSError):
                dead = writer["machine"] == _MACHINE and not psutil.pid_exists(int(writer["process"], 16))
                if dead or time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()


@cache
def _tidy_once(folder: Path, process: int) -> None:
    """A store's folder can hold so many files that to list it at every write would be slow."""
    remove_abandoned(folder)
