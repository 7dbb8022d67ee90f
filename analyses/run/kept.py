"""Keep a measurement in a model's store, as arrays and JSON. Nothing is pickled. See docs/formats.md."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import torch

from vestige.activations.store.shards import Store
from vestige.analyses.results.tables import with_lists

_VERSION = 1
_TREE = "tree"
Arrays = dict[str, np.ndarray]


class NotPlain(TypeError):
    """A measurement holds something other than numbers, texts, arrays and tables."""


def keep(store: Store, key: str, measurement: Any) -> None:
    arrays: Arrays = {}
    tree = {"version": _VERSION, "value": _packed(measurement, arrays)}
    store.keep(key, arrays | {_TREE: _as_array(json.dumps(tree).encode())})


def recall(store: Store, key: str) -> list[Any]:
    """A list of the one measurement, or an empty list, since None is a measurement too."""
    arrays = store.recall(key)
    if arrays is None:
        return []
    tree = json.loads(arrays[_TREE].tobytes())
    return [_unpacked(tree["value"], arrays)] if tree["version"] == _VERSION else []


def once(store: Store | None, key: str | None, work: Callable[[], Any]) -> Any:
    """What the store has under the key, or else the result of the `work`, which is then kept there."""
    if store is None or key is None:
        return work()
    for value in recall(store, key):
        return value
    value = work()
    with suppress(NotPlain):
        keep(store, key, value)
    return value


def _as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype=np.uint8)


def _packed(value: Any, arrays: Arrays) -> Any:
    """A scalar as it is, and anything else as its kind and its content."""

    def stored(kind: str, array: np.ndarray) -> list[str]:
        if array.dtype.kind not in "biuf":
            raise NotPlain(f"an array of {array.dtype}")
        arrays[name := str(len(arrays))] = np.array(array, order="C")
        return [kind, name]

    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return stored("scalar", np.asarray(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, [_packed(entry, arrays) for entry in value]]
    if type(value) is dict:
        return ["dict", [[_packed(part, arrays) for part in entry] for entry in value.items()]]
    if isinstance(value, bytes):
        return stored("bytes", _as_array(value))
    if isinstance(value, np.ndarray):
        return stored("array", value)
    if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
        return stored("tensor", value.detach().cpu().numpy())
    if isinstance(value, pd.Series):
        return ["series", [_packed(value.name, arrays), _packed(value.to_frame("values"), arrays)]]
    if isinstance(value, pd.DataFrame):
        return stored("table", _as_array(_parquet(value)))
    raise NotPlain(f"a {type(value).__name__}")


def _parquet(table: pd.DataFrame) -> bytes:
    """Parquet would give a tuple or a set back as a list, and a dict with the keys of every row."""
    for _, column in table.items():
        if column.dtype == object and any(isinstance(cell, tuple | set | dict | np.ndarray) for cell in column):
            raise NotPlain("a table with cells that are neither scalars nor lists")
    try:
        return table.to_parquet()
    except (pyarrow.ArrowException, ValueError) as error:
        raise NotPlain(f"a table that Parquet cannot hold ({error})") from error


def _unpacked(packed: Any, arrays: Arrays) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, content = packed
    match kind:
        case "list":
            return [_unpacked(entry, arrays) for entry in content]
        case "tuple":
            return tuple(_unpacked(entry, arrays) for entry in content)
        case "dict":
            return {_unpacked(key, arrays): _unpacked(value, arrays) for key, value in content}
        case "series":
            return _unpacked(content[1], arrays)["values"].rename(_unpacked(content[0], arrays))
        case "table":
            return with_lists(pd.read_parquet(io.BytesIO(arrays[content].tobytes())))
        case "tensor":
            return torch.from_numpy(arrays[content])
        case "bytes":
            return arrays[content].tobytes()
        case "scalar":
            return arrays[content][()]
    return arrays[content]
