"""Show what a store holds, and prune it. Only files that a store writes are ever counted or removed."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vestige.activations.files.atomic import ABANDONED_SECONDS, remove_abandoned

STORE_FORMAT = "v1"
LABEL = "source.txt"  # in each model's folder; its date is that of the last use
_OURS = re.compile(r"[0-9a-f]{32}\.(?:safetensors|txt)|\.[0-9a-f]{32}\.partial")
_PART = re.compile(r"[0-9a-f]{32}|endpoint")
_KINDS = ("activations", "logprobs", "sinks", "replies", "derived", "stamps", "refuted")
_SAFETENSORS_SCRATCH = re.compile(r"\.tmp[A-Za-z0-9]{6}")  # which earlier releases wrote through


@dataclass(frozen=True)
class Holding:
    """The results of one model, or of all endpoints."""

    folder: Path
    source: str
    files: list[Path]
    size: int
    used: float


def holdings(root: Path) -> list[Holding]:
    """Most recently used first. `root` is a store, or an output folder with one in it."""
    stores = [place / STORE_FORMAT for place in (root, root / "cache") if (place / STORE_FORMAT).is_dir()]
    if not stores:
        raise FileNotFoundError(f"{root} is not a Vestige store, and has none in it")
    parts = [_holding(folder) for folder in stores[0].iterdir() if _is_a_part(folder)]
    return sorted(filter(None, parts), key=lambda holding: -holding.used)


def _holding(folder: Path) -> Holding | None:
    label = folder / LABEL
    stats = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another process may be renaming it
            if _OURS.fullmatch(path.name) or _is_safetensors_scratch(path) or path == label:
                stats[path] = path.stat()
    if not stats:
        return None
    source = label.read_text(encoding="utf-8") if label in stats else folder.name
    size = sum(status.st_size for status in stats.values())
    used = max(status.st_mtime for status in stats.values())
    return Holding(folder, source, list(stats), size, used)


def prune(root: Path, older_than: float | None = None, keep_bytes: float | None = None) -> int:
    """Remove models unused for `older_than` days, the least recent ones beyond `keep_bytes`, and abandoned writes.

    Returns the bytes freed.
    """
    now = time.time()
    kept = 0
    freed = 0
    for holding in holdings(root):
        kept += holding.size
        stale = older_than is not None and now - holding.used >= older_than * 86400
        is_dropped = stale or (keep_bytes is not None and kept > keep_bytes)
        for path in holding.files:
            with suppress(FileNotFoundError):
                status = path.stat()
                is_scratch = path.name.startswith(".")
                is_abandoned = now - status.st_mtime > ABANDONED_SECONDS
                if (is_scratch and is_abandoned) or (is_dropped and not is_scratch):
                    path.unlink()
                    freed += status.st_size
    return freed


def remove_half_written(store: Path) -> None:
    """Remove what killed processes left half written in a store's versioned folder, whichever model they ran."""
    for part in filter(_is_a_part, store.iterdir()):
        for folder in (part, *(part / kind for kind in _KINDS)):
            remove_abandoned(folder)
            for path in filter(_is_safetensors_scratch, folder.glob(".tmp*")):
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                        path.unlink()


def _is_a_part(folder: Path) -> bool:
    return bool(_PART.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink()


def _is_safetensors_scratch(path: Path) -> bool:
    return path.parent.name in _KINDS and bool(_SAFETENSORS_SCRATCH.fullmatch(path.name))
