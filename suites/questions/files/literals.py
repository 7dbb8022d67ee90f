"""Read a list or a mapping that JSON, Python or numpy wrote into a cell of text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?P<number>[-+]?\d[\d.]*(?:e[-+]?\d+)?)"
    r"|(?P<wrapper>(?:array|list|np\.\w+)(?=\()|,\s*dtype=[^)]*)"
    r"|\w+|\S",
    re.DOTALL,
)
_OPENING = re.compile(r"""\s*(?:\[|array\(\[|[({]\s*['"])""")


def literal(cell: Any) -> Any:
    """The list or mapping that a cell holds or spells, and otherwise the cell itself. Numbers keep their spelling."""
    value = cell
    if isinstance(cell, str) and _OPENING.match(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = _parse(cell)
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, tuple | np.ndarray):
        return list(value)
    return value if isinstance(value, list | dict) else cell


def _parse(text: str) -> Any:
    with suppress(json.JSONDecodeError):
        return json.loads(text, parse_int=str, parse_float=str)
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        if match["wrapper"]:
            continue
        token = repr(match["number"]) if match["number"] else match.group()
        # numpy writes no commas, and Python would read neighbouring texts as one.
        if tokens and tokens[-1] not in "[({,:" and token not in "])},:":
            tokens.append(",")
        tokens.append(token)
    return ast.literal_eval("".join(tokens))
