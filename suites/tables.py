"""Read the rows and cells of a file or table, remembering where each stood."""

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

ItemSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

_SEPARATORS = ",;\t|"
_MMLU = ["question", "A", "B", "C", "D", "answer"]


@dataclass(frozen=True)
class Record:
    place: str  # "line 3", for messages
    values: Any


def named_rows(source: ItemSource, known: set[str], required: str) -> tuple[str, dict[str, dict[str, Any]]]:
    """The source's name, and its rows by where they stood. The `known` columns may be in any case or spacing."""
    if isinstance(source, str | os.PathLike):
        name, records = str(source), read_records(source, required)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        given: Any = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
        name, records = "the table", [Record(f"row {number}", row) for number, row in enumerate(given)]
    else:
        raise ValueError(f"expected a file, a DataFrame or a list of dicts, not {type(source).__name__}")
    rows = [_columns(record, name, known) for record in records]
    places = [f"{name}, {record.place}" for record in records]
    if len(set(places)) < len(places):  # several on one line
        places = [f"{name}, item {number}" for number in range(1, len(places) + 1)]
    filled = {place: row for place, row in zip(places, rows, strict=True) if not all(map(is_blank, row.values()))}
    if not filled:
        raise ValueError(f"{name} is empty: it holds no items")
    return name, filled


def _columns(record: Record, name: str, known: set[str]) -> dict[str, Any]:
    if not isinstance(record.values, Mapping):
        raise ValueError(f"{name}, {record.place}: expected named columns, got {type(record.values).__name__}")
    values = {(column_name(k) if column_name(k) in known else str(k)): v for k, v in record.values.items()}
    if len(values) < len(record.values):
        raise ValueError(f"{name}, {record.place}: two columns have the same name: {list(record.values)}")
    return values


def cell_list(cell: Any, place: str) -> list[Any]:
    """In a cell of text, a list is written as in JSON or Python, or with `|` between its entries."""
    if is_blank(cell):
        return []
    if isinstance(cell, list | tuple | np.ndarray):
        return list(cell)
    if not isinstance(cell, str):
        return [cell]
    if not cell.lstrip().startswith("["):
        return cell.split("|")
    try:
        with suppress(json.JSONDecodeError):
            return list(json.loads(cell))
        return list(ast.literal_eval(cell.strip()))  # as pandas writes a list
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{place}: {cell!r} starts like a list but is not one") from error


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.api.types.is_scalar(value) and bool(pd.isna(value))


def cell_text(value: Any, what: str) -> str:
    if is_blank(value):
        raise ValueError(f"{what} is empty")
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"{what} must be a text, not a {type(value).__name__}")
    return str(value).strip()


def column_name(header: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def read_records(source: str | os.PathLike[str], required: str) -> list[Record]:
    """Cells of a CSV file stay text. Its header is the first row with the `required` column."""
    path = Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    suffix = path.suffix.lower()
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        raise ValueError(f"{path}: cannot read this kind of file; use .json, .jsonl, .csv or .tsv")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    return list(_delimited(text, path, required) if suffix in (".csv", ".tsv") else _json(text, path))


def _json(text: str, path: Path) -> Iterator[Record]:
    """An array, or objects one after another: TOFU ships both under the name .json."""
    decoder, gap = json.JSONDecoder(), re.compile(r"\S")
    end, counted, line = 0, 0, 1
    while found := gap.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            where = error.lineno if found.group() == "[" else line
            raise ValueError(f"{path}, line {where}: not valid JSON ({error.msg})") from error
        if isinstance(value, list):
            yield from (Record(f"item {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)


def _delimited(text: str, path: Path, required: str) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    header = next(
        (
            (number, separator, cells)
            for number, line in enumerate(lines[:50], 1)
            for separator in _SEPARATORS
            if len(cells := next(csv.reader([line[:10_000]], delimiter=separator), [])) > 1
            and required in map(column_name, cells)
        ),
        None,
    )
    if header is None and (separator := _mmlu_separator(lines)):
        header = (0, separator, _MMLU)
    if header is None:
        raise ValueError(f"{path} has no {required!r} column; it starts with {text.strip().splitlines()[0][:80]!r}")
    start, separator, names = header
    named = [column_name(name) for name in names if name.strip()]
    if len(set(named)) < len(named):
        raise ValueError(f"{path}, line {start}: two columns have the same name: {names}")
    reader = csv.reader(lines[start:], delimiter=separator, strict=True, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(names) :]) or any(map(str.strip, names[len(cells) :])):
                    raise ValueError(f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}")
                values = {name.strip(): cell for name, cell in zip(names, cells, strict=False) if name.strip()}
                yield Record(f"line {line}", values)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _mmlu_separator(lines: list[str]) -> str | None:
    """MMLU's files have no header. They are known by their rows: a question, four options and a letter."""
    for separator in _SEPARATORS:
        rows = [row for row in csv.reader(lines[:50], delimiter=separator) if any(map(str.strip, row))][:3]
        if rows and all(len(row) == len(_MMLU) and row[-1].strip().upper() in _MMLU[1:5] for row in rows):
            return separator
    return None
