"""Take named rows from a file, a table in memory or a hub data set, and make sense of their cells."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from vestige.suites.questions.files.formulas import may_be_export
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import (
    MOST_CHARACTERS,
    MOST_ROWS,
    Record,
    check_repeated,
    check_rows,
    column_name,
    read_records,
)

ItemSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]
Rows: TypeAlias = dict[str, dict[str, Any]]  # by where each stood


def named_rows(
    source: ItemSource, known: set[str], marks: Sequence[str], config: str | None = None, split: str | None = None
) -> tuple[str, Rows]:
    """The source's name, and its rows by where they stood. The `known` columns may be in any case or spacing.

    One of the columns in `marks` shows which row of a file is its header.
    """
    name, records = records_of(source, marks, config, split)
    rows = [_columns(record, name, known) for record in records]
    places = [f"{name}, {record.place}" for record in records]
    if len(set(places)) < len(places):  # several on one line
        places = [f"{name}, item {number}" for number in range(1, len(places) + 1)]
    filled = {place: row for place, row in zip(places, rows, strict=True) if not all(map(is_blank, row.values()))}
    if not filled:
        raise ValueError(f"{name} is empty: it holds no items")
    check_repeated(len(filled) * len(columns_of(filled)) - sum(map(len, filled.values())), name, "empty cells")
    return name, filled


def columns_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(column for row in rows.values() for column in row))


def characters(row: Mapping[str, Any]) -> int:
    """What a copy of the row costs in a table, which shares lists and records but not texts."""
    return sum(len(cell) + 1 if isinstance(cell, str) else 1 for cell in row.values())


def is_export(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and may_be_export(Path(source))


def records_of(
    source: Any, marks: Sequence[str], config: str | None = None, split: str | None = None
) -> tuple[str, list[Record]]:
    name = "the table"
    if isinstance(source, str | os.PathLike):
        name = str(source)
        if sheet := re.fullmatch(r"(.+\.xlsx)(?::(.+))?", name, re.IGNORECASE):
            return name, read_records(sheet[1], marks, sheet[2] or split)
        if hub := re.fullmatch(r"hf:([^:]+)(?::([^:]*))?:(.+)", name):
            source = _from_hub(hub[1], hub[2] or None, hub[3])
        elif (config or split) and not Path(name).is_file():
            source = _from_hub(name, config, split)
        elif config or split:
            raise ValueError(f"{name} is a single table, so it has no config or split")
        elif re.fullmatch(r"hf:.*|[\w-]+/[\w-]+", name) and not Path(name).exists():
            raise FileNotFoundError(f"no such file: {name}. A hub data set needs its split, as in hf:ID:CONFIG:SPLIT")
        else:
            return name, read_records(name, marks)
    if hasattr(source, "column_names") and isinstance(source, Mapping):
        if split not in source:
            raise ValueError(f"{name} has the splits {', '.join(map(str, source))}: choose one with `split`")
        source = source[split]
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise ValueError(f"expected a file, a DataFrame, a Dataset or a list of dicts, not {type(source).__name__}")
    check_rows(len(source) if isinstance(source, Sized) else 0, name)
    rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else list(islice(source, MOST_ROWS + 1))
    check_rows(len(rows), name)
    return name, [Record(f"row {number}", row) for number, row in enumerate(rows)]


def _from_hub(name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise OSError(f"cannot read the data set {name}: {error}") from error


def _columns(record: Record, name: str, known: set[str]) -> dict[str, Any]:
    if not isinstance(record.values, Mapping):
        raise ValueError(f"{name}, {record.place}: expected named columns, got {type(record.values).__name__}")
    values = {(column_name(k) if column_name(k) in known else str(k)): v for k, v in record.values.items()}
    if len(values) < len(record.values):
        raise ValueError(f"{name}, {record.place}: two columns have the same name: {list(record.values)}")
    return values


def cell_list(cell: Any, place: str) -> list[Any]:
    """In a cell of text, a list is written as in JSON, Python or numpy, or with `|` between its entries."""
    if is_blank(cell):
        return []
    if isinstance(cell, str):
        cell = cell_text(cell, f"{place}: a list")
    if isinstance(value := literal(cell), list):
        return list(value)
    if not isinstance(cell, str):
        return [cell]
    if cell.startswith("["):
        raise ValueError(f"{place}: {cell[:80]!r} starts like a list but is not one. Write a JSON list of quoted texts")
    return cell.split("|")


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.api.types.is_scalar(value) and bool(pd.isna(value))


def cell_text(value: Any, what: str) -> str:
    if is_blank(value):
        raise ValueError(f"{what} is empty")
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"{what} must be a text, not a {type(value).__name__}")
    if len(text := str(value).strip()) > MOST_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    return text
