"""The files that a plug-in's strings and paths name: the part of its identity that lies on disk."""

import os
import time
import unicodedata
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from vestige.activations import adapters
from vestige.activations.checkpoints import SETTLING_SECONDS, Checkpoint

_LONGEST_NAME = 1024
_MOST_FILES = 1000
_MOST_BYTES = 2**26  # beyond which files count by their stamps, since to read them would be slow


class Unreadable(Exception):
    """Nothing can vouch for this part of a plug-in."""


def named_files(texts: Collection[str], paths: Collection[str]) -> dict[str, Any]:
    """What each file or folder holds, by the name that leads to it.

    A word such as "forget" may name a folder by chance, so of that folder only the files that are also named count,
    as in `Path("data") / "words.txt"`. The same goes for the folder that a named file lies in.
    """
    names = {text for text in texts if len(text) <= _LONGEST_NAME and "\0" not in text and text.strip("./~ ")}
    inner_names = [name for name in names if not name.startswith(("/", "..", "~"))]
    found: dict[str, Any] = {}
    folders: set[Path] = set()
    waiting = sorted({*paths, *(names - set(inner_names)), *_listed_in(Path(), inner_names)})
    while waiting:
        name = waiting.pop()
        if name in found or not os.access(os.path.expanduser(name), os.F_OK):  # noqa: PTH111 (a Path is slow to make)
            continue
        path = Path(name).expanduser()
        if path.is_file():
            found[name] = _contents([path], path.parent)
        elif (path / "config.json").is_file() or (path / adapters.CONFIG).is_file():
            found[name] = _contents(Checkpoint.named(name).files(), path.resolve())
        elif name in paths or ("/" in name and name in names):
            found[name] = _contents(_files_under(path), path)
        folder = path if path.is_dir() else path.parent
        if folder.resolve() not in folders:
            folders.add(folder.resolve())
            waiting += [f"{folder}/{inner}" for inner in _listed_in(folder, inner_names) if folder != Path()]
        waiting.sort()  # so that the order of a set never decides by which name a folder is reached
    return found


def _listed_in(folder: Path, names: list[str]) -> list[str]:
    """The names that may lie in a folder. One listing is far quicker than a look for each of a table's strings."""
    entries = {".", *(_folded(path.name) for path in folder.iterdir())}
    return [name for name in names if _folded(name.partition("/")[0]) in entries]


def _folded(name: str) -> str:
    """Some file systems ignore case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def _files_under(folder: Path) -> list[Path]:
    entries = list(islice(folder.rglob("*"), _MOST_FILES + 1))
    if len(entries) > _MOST_FILES or any(path.is_symlink() and path.is_dir() for path in entries):
        raise Unreadable(f"{folder} holds too much to read")
    return sorted(path for path in entries if path.is_file() and "__pycache__" not in path.parts)


def _contents(files: list[Path], folder: Path) -> list[Any]:
    stats = {path: path.stat() for path in files}
    if sum(stat.st_size for stat in stats.values()) <= _MOST_BYTES:
        return [(os.path.relpath(path, folder), xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files]
    if any(time.time() - max(stat.st_ctime, stat.st_mtime) < SETTLING_SECONDS for stat in stats.values()):
        raise Unreadable(f"a file in {folder} has only just changed")
    return [(str(path), s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()]
