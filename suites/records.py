"""Read a file's rows, remembering where each stood."""

import csv
import datetime
import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

MOST_BYTES = 1 << 30
MOST_ROWS = 1_000_000
MOST_CHARACTERS = 100_000  # in one cell
HEADERLESS = ["question", "A", "B", "C", "D", "answer"]  # MMLU's columns
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50


@dataclass(frozen=True)
class Record:
    place: str  # "line 3", for messages
    values: Any


def column_name(header: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def check_rows(count: int, name: Any) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"{name} has more than {MOST_ROWS:,} rows, which is the limit")


def read_records(source: str | os.PathLike[str], marks: Sequence[str], sheet: str | None = None) -> list[Record]:
    """Cells stay text. A table's header is its first row with one of the columns in `marks`."""
    path, suffix = Path(source).expanduser(), Path(source).suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path}: cannot read this kind of file; use {', '.join(_SUFFIXES)}")
    _check_bytes(path.stat().st_size, path)
    if suffix == ".parquet":
        return _parquet(path)
    if suffix == ".xlsx":
        return _workbook(path, marks, sheet)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    return _limited(_delimited(text, path, marks) if suffix in (".csv", ".tsv") else _json(text, path), path)


def _check_bytes(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} holds {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB")


def _limited(records: Iterable[Record], path: Path) -> list[Record]:
    check_rows(len(kept := list(islice(records, MOST_ROWS + 1))), path)
    return kept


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
            # A cut line of JSON Lines is only noticed on the next one.
            where = error.lineno if found.group() == "[" or text.startswith("{\n", found.start()) else line
            raise ValueError(f"{path}, line {where}: not valid JSON ({error.msg})") from error
        except RecursionError as error:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from error
        if isinstance(value, list):
            yield from (Record(f"item {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)


def _delimited(text: str, path: Path, marks: Sequence[str]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    opening = [line[:10_000] for line in lines[:_TITLE_ROWS]]
    for separator in _SEPARATORS:
        first = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in opening]
        if header := _header(first, marks):
            break
    else:
        raise ValueError(f"{path} has no {marks[0]!r} column; it starts with {text.strip().splitlines()[0][:80]!r}")
    start, names = header
    reader = csv.reader(lines[start:], delimiter=separator, strict=True, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            if any(map(str.strip, names[len(cells) :])) and any(map(str.strip, cells)):
                raise ValueError(f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}")
            yield from _named(names, cells, path, f"line {line}")
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _header(rows: list[list[str]], marks: Sequence[str]) -> tuple[int, list[str]] | None:
    """How many rows come before the data, and the columns' names."""
    for number, cells in enumerate(rows):
        if sum(map(bool, cells)) > 1 and set(marks) & set(map(column_name, cells)):
            return number + 1, cells
        # MMLU's files have no header. They are known by their rows: a question, four options and a letter.
        width, titles = len(HEADERLESS), all(sum(map(bool, above)) < 2 for above in rows[:number])
        shaped = "answer" in marks and len(cells) >= width and not any(map(str.strip, cells[width:]))
        if titles and shaped and cells[width - 1].strip().upper() in HEADERLESS[1:5]:
            return number, HEADERLESS
    return None


def _named(names: list[str], cells: list[str], path: Any, place: str) -> Iterator[Record]:
    if not any(map(str.strip, cells)):
        return
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError(f"{path}, {place}: {len(cells)} cells under a header of {len(names)}")
    values = {
        name.strip(): cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name.strip()
    }
    if len(set(map(column_name, values))) < sum(bool(name.strip()) for name in names):
        raise ValueError(f"{path}: two columns have the same name: {names}")
    yield Record(place, values)


def _parquet(path: Path) -> list[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_rows(file.metadata.num_rows, path)
            _check_bytes(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)), path)
            rows = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from error
    return [Record(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _workbook(path: Path, marks: Sequence[str], wanted: str | None) -> list[Record]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(sum(member.file_size for member in archive.infolist()), path)
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole .xlsx workbook") from error
    try:
        tables = {}
        for sheet in (
            sheet for sheet in book.worksheets if wanted is None or column_name(sheet.title) == column_name(wanted)
        ):
            sheet.reset_dimensions()  # some programs record the wrong ones, which would cut the table short
            rows = ([_shown(cell) for cell in row] for row in sheet.iter_rows())
            if header := _header(opening := list(islice(rows, _TITLE_ROWS)), marks):
                tables[sheet.title] = (header, chain(opening[header[0] :], rows))
        if not tables:
            named = "" if wanted is None else f" named {wanted!r}"
            raise ValueError(
                f"{path} has no sheet{named} with an {marks[0]!r} column; it has {', '.join(book.sheetnames)}"
            )
        if len(tables) > 1:
            raise ValueError(
                f"{path} has items in several sheets ({', '.join(tables)}): choose one, as in {path}:{min(tables)}"
            )
        (((start, names), cells),) = tables.values()
        found = (_named(names, row, path, f"row {number}") for number, row in enumerate(cells, start + 1))
        return _limited(chain.from_iterable(found), path)
    finally:
        book.close()


def _shown(cell: Any) -> str:
    """A cell as text. A number keeps the zeros that its format pads it with, and a date is written as 1999-03-07."""
    value = cell.value
    if cell.data_type == "e":
        return ""  # an error such as #REF! is no answer
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if cell.number_format.endswith("%"):
            return f"{100 * value:.12g}%"
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(digits) if value == int(value) else f"{value:.15g}"
    return "" if value is None else str(value)
