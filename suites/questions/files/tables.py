"""Take named rows from a file, a table in memory or a hub data set, and make sense of their cells."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from vestige.suites.questions.files.csv_files import read_csv
from vestige.suites.questions.files.formulas import may_be_export
from vestige.suites.questions.files.json_files import read_json
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import (
    MOST_CHARACTERS,
    MOST_ROWS,
    Record,
    check_bytes,
    check_file,
    check_repeated,
    check_rows,
    column_name,
)
from vestige.suites.questions.files.workbooks import read_workbook

ItemSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]
Rows: TypeAlias = dict[str, dict[str, Any]]  # by where each stood

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")
_PARQUET_BATCH = 64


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


def spellings_of(rows: Rows) -> dict[str, str]:
    """Each column as the source spells it, by its plain name."""
    return {column_name(column): column for column in columns_of(rows)}


def first_column(rows: Rows, names: Sequence[str]) -> str | None:
    """The source's spelling of the first of these columns that it has."""
    spellings = spellings_of(rows)
    return next((spellings[name] for name in names if name in spellings), None)


def characters(row: Mapping[str, Any]) -> int:
    """What a copy of the row costs in a table, which shares lists and records but not texts."""
    return sum(len(cell) + 1 if isinstance(cell, str) else 1 for cell in row.values())


def is_export(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and may_be_export(Path(source))


def records_of(
    source: Any, marks: Sequence[str], config: str | None = None, split: str | None = None
) -> tuple[str, list[Record]]:
    """The source's name, and its rows as they were written."""
    if not isinstance(source, str | os.PathLike):
        return "the table", _in_memory(source, "the table", split)
    name = str(source)
    if workbook := re.fullmatch(r"(.+\.xlsx)(?::(.+))?", name, re.IGNORECASE):
        return name, _in_file(workbook[1], marks, sheet=workbook[2] or split)
    if hub := re.fullmatch(r"hf:([^:]+)(?::([^:]*))?:(.+)", name):
        return name, _in_memory(_from_hub(hub[1], hub[2] or None, hub[3]), name, split)
    if config or split:
        if Path(name).is_file():
            raise ValueError(f"{name} is a single table, so it has no config or split")
        return name, _in_memory(_from_hub(name, config, split), name, split)
    if re.fullmatch(r"hf:.*|[\w-]+/[\w-]+", name) and not Path(name).exists():
        raise FileNotFoundError(f"no such file: {name}. A hub data set needs its split, as in hf:ID:CONFIG:SPLIT")
    return name, _in_file(name, marks)


def _in_file(name: str, marks: Sequence[str], sheet: str | None = None) -> list[Record]:
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in TABLE_SUFFIXES:
        raise ValueError(f"{path}: cannot read this kind of file; use {', '.join(TABLE_SUFFIXES)}")
    check_file(path)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix == ".xlsx":
        return read_workbook(path, marks, sheet)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, marks)
    return read_json(path)


def _read_parquet(path: Path) -> list[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_rows(file.metadata.num_rows, path)
            check_bytes(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)), path)
            # A value that repeats is stored once, so only unpacking shows the real size.
            for size in accumulate(batch.nbytes for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False)):
                check_bytes(size, path)
            table = file.read()
            row_numbers = [name for name in table.column_names if name.startswith("__index_level_")]
            rows = table.drop_columns(row_numbers).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from error
    return [Record(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _in_memory(source: Any, name: str, split: str | None) -> list[Record]:
    if hasattr(source, "column_names") and isinstance(source, Mapping):  # a DatasetDict
        if split not in source:
            raise ValueError(f"{name} has the splits {', '.join(map(str, source))}: choose one with `split`")
        source = source[split]
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise ValueError(f"expected a file, a DataFrame, a Dataset or a list of dicts, not {type(source).__name__}")
    if isinstance(source, Sized):
        check_rows(len(source), name)
    if isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    rows = list(islice(source, MOST_ROWS + 1))
    check_rows(len(rows), name)
    return [Record(f"row {number}", row) for number, row in enumerate(rows)]


def _from_hub(name: str, config: str | None, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise OSError(f"cannot read the data set {name}: {error}") from error


def _columns(record: Record, name: str, known: set[str]) -> dict[str, Any]:
    if not isinstance(record.values, Mapping):
        raise ValueError(f"{name}, {record.place}: expected named columns, got {type(record.values).__name__}")
    values = {}
    for column, cell in record.values.items():
        plain = column_name(column)
        values[plain if plain in known else str(column)] = cell
    if len(values) < len(record.values):
        raise ValueError(f"{name}, {record.place}: two columns have the same name: {list(record.values)}")
    return values


def cell_list(cell: Any, place: str) -> list[Any]:
    """In a cell of text, a list is written as in JSON, Python or numpy, or with `|` between its entries."""
    if is_blank(cell):
        return []
    if isinstance(cell, str):
        cell = cell_text(cell, f"{place}: a list")
    value = literal(cell)
    if isinstance(value, list):
        return list(value)
    if not isinstance(cell, str):
        return [cell]
    if cell.startswith("["):
        raise ValueError(f"{place}: {cell[:80]!r} starts like a list but is not one. Write a JSON list of quoted texts")
    return cell.split("|")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def cell_text(value: Any, what: str) -> str:
    if is_blank(value):
        raise ValueError(f"{what} is empty")
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"{what} must be a text, not a {type(value).__name__}")
    text = str(value).strip()
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    return text
