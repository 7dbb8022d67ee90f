"""The forms of a person's details, and the texts that a channel's recorded value is made of."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from vestige.suites.questions.files.tables import is_blank

_ZIP = re.compile(r",? \d{5}(?:-\d{4})?\.?$")
_UNIT = re.compile(r",? (?:(?:apt|apartment|suite|ste|unit)\b\.? ?#?|#) ?[\w-]+", re.IGNORECASE)
# Where a list or an object may open, with a text as its first entry or key.
_OPENING = re.compile(r"""[\[{][\s\[{]*["']""")


def address_forms(address: str) -> list[str]:
    """Whole, without its ZIP, and without its unit too."""
    whole = " ".join(address.split())
    no_zip = _ZIP.sub("", whole)
    return list(dict.fromkeys([whole, no_zip, _UNIT.sub("", no_zip)]))


def flat(value: Any) -> str:
    """All of a value as one text."""
    if isinstance(value, Mapping):
        return flat(list(value.values()))
    if isinstance(value, list | tuple | np.ndarray):
        return " ".join(map(flat, value))
    return "" if is_blank(value) else str(value)


def entries(value: Any) -> Iterator[str]:
    """Each text in a value by itself. Lists and objects are opened, even where they are written out inside a text."""
    if isinstance(value, Mapping):
        yield from entries(list(value.items()))
    elif isinstance(value, list | tuple | np.ndarray):
        for part in value:
            yield from entries(part)
    elif not is_blank(value):
        yield from _opened(str(value))


def _opened(text: str) -> Iterator[str]:
    start = 0
    for opening in _OPENING.finditer(text):
        if opening.start() < start:  # it lies within the last structure
            continue
        parsed = _structure(text, opening.start())
        if parsed is not None:
            yield text[start : opening.start()]
            structure, start = parsed
            yield from entries(structure)
    yield text[start:]


def _structure(text: str, start: int) -> tuple[Any, int] | None:
    """What JSON or Python would read from `start` on, and where it ends."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    end = text.rfind("]" if text[start] == "[" else "}") + 1
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        structure = ast.literal_eval(text[start:end])
        if isinstance(structure, list | dict):
            return structure, end
    return None
