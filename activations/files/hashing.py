"""Content hashes of files, of plain data, and of the code that is running."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

_LIBRARIES = ("torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas", "rouge-score", "nltk", "regex")
_FOLDERS = ("activations", "probes", "suites", "unlearning", "analyses")


def checksum(content: bytes | memoryview | Path) -> str:
    """The XXH3-128 hash of some bytes, or of a file's."""
    if not isinstance(content, Path):
        return xxhash.xxh3_128_hexdigest(content)
    hasher: Any = xxhash.xxh3_128
    with content.open("rb") as file:
        return hashlib.file_digest(file, hasher).hexdigest()


def digest(value: Any) -> str:
    """The hash of plain data, as JSON."""
    return checksum(json.dumps(value, sort_keys=True, default=str).encode())


@cache
def code_digest() -> str:
    """The hash of Vestige's source and its libraries' versions, so that no result of a fault outlives the fix."""
    root = Path(__file__).parents[2]
    files = sorted(path for part in _FOLDERS for path in (root / part).rglob("*.py"))
    return digest([list(map(checksum, files)), list(map(version, _LIBRARIES))])
