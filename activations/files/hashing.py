"""Content hashes of plain data, and of the code that is running."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

_LIBRARIES = ("torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas", "rouge-score", "nltk", "regex")
_FOLDERS = ("activations", "probes", "suites", "unlearning", "analyses")


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


@cache
def code_digest() -> str:
    """Of Vestige's source and its libraries' versions, so that no result of a fault outlives the fix."""
    root = Path(__file__).parents[2]
    files = sorted(path for part in _FOLDERS for path in (root / part).rglob("*.py"))
    return digest([[xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files], list(map(version, _LIBRARIES))])
