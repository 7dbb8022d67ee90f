"""A content hash of plain data."""

import json
from typing import Any

import xxhash


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
