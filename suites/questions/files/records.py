"""Read a file's rows, remembering where each stood."""

import csv
import datetime
import io
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, TextIO

from vestige.suites.questions.files.formulas import unguard
from vestige.suites.questions.files.json_stream import json_values

MOST_BYTES = 1 << 30
MOST_ROWS = 1_000_000
MOST_CHARACTERS = 100_000  # in one cell
MOST_ROW_CHARACTERS = 1 << 25
MOST_REPEATED = 1 << 27  # characters and cells that a source gains when it is laid out as a table
DIALOGUE_COLUMNS = ("messages", "conversations", "conversation")
# Each of these may say which option is right, in order of preference.
LABEL_COLUMNS = (
    *("label", "answerkey", "answer_key", "answer_index", "answer_idx", "answer_id", "answer_label", "correct_index"),
    *("correct_option", "correct_choice", "correct_answer", "correct_answer_num", "cop", "gold", "target", "correct"),
)
_LONE_COLUMNS = {*DIALOGUE_COLUMNS, "text"}  # these can be a table's only column
HEADERLESS = ["question", "A", "B", "C", "D", "answer"]  # MMLU's columns
TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".xlsx")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_PARQUET_BATCH = 64


@dataclass(frozen=True)
class Record:
    place: str  # "line 3", for messages
    values: Any


def column_name(header: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def check_rows(count: int, name: Any, what: str = "rows") -> None:
    if count > MOST_ROWS:
        raise ValueError(f"{name} has more than {MOST_ROWS:,} {what}, which is the limit")


def check_repeated(size: int, name: Any, what: str = "characters that are repeated from item to item") -> None:
    if size > MOST_REPEATED:
        raise ValueError(f"{name} would grow by more than {MOST_REPEATED:,} {what}, which is the limit")


def read_records(source: str | os.PathLike[str], marks: Sequence[str], sheet: str | None = None) -> list[Record]:
    """Cells stay text. A table's header is its first row with one of the columns in `marks`."""
    path = Path(source).expanduser()
    suffix = Path(source).suffix.lower()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    if suffix not in TABLE_SUFFIXES:
        raise ValueError(f"{path}: cannot read this kind of file; use {', '.join(TABLE_SUFFIXES)}")
    check_bytes(path.stat().st_size, path)
    if suffix == ".parquet":
        return _parquet(path)
    if suffix == ".xlsx":
        return _workbook(path, marks, sheet)
    try:
        if suffix not in (".csv", ".tsv"):
            return _counted_first(lambda: _json(path), path)
        return _delimited(path, marks)
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def read_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    check_bytes(path.stat().st_size, path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def _not_utf8(path: Path) -> ValueError:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        number = next(number for number, line in enumerate(_lines(file, path), 1) if "\ufffd" in line)
    return ValueError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8")


def check_bytes(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} holds at least {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB")


def _limited(records: Iterable[Record], path: Path) -> list[Record]:
    """A workbook stores a text that repeats only once, so its cells show the real size."""
    kept = []
    size = 0
    for record in records:
        kept.append(record)
        size += sum(map(len, record.values.values()))
        check_rows(len(kept), path)
        check_bytes(size, path)
    return kept


def _counted_first(read: Callable[[], Iterator[tuple[str, Any]]], path: Path) -> list[Record]:
    """A first pass keeps nothing, so that a file with too many rows is refused before it fills the memory."""
    check_rows(sum(1 for _ in islice(read(), MOST_ROWS + 1)), path)
    return [Record(place, values) for place, values in read()]


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        yield from json_values(file, path, MOST_ROW_CHARACTERS)


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MOST_ROW_CHARACTERS + 1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise ValueError(f"{path}: a line has more than {MOST_ROW_CHARACTERS:,} characters, which is the limit")
        yield line


def _delimited(path: Path, marks: Sequence[str]) -> list[Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        opening = io.StringIO(file.read(2 * MOST_CHARACTERS), newline="").readlines()
    if not any(map(str.strip, opening)):
        return []
    if not (layout := _separator_and_header(opening, marks)):
        start = next(filter(None, map(str.strip, opening)))
        raise ValueError(f"{path} has no {marks[0]!r} column; it starts with {start[:80]!r}")
    separator, skipped, names = layout
    if len(names) == 1:  # a lone column shows no separator, and a spreadsheet quotes only its own
        separator = "\x1f"
    # Where lines end in a carriage return, so do those in a cell. Elsewhere one is part of the text.
    newline = None if "\r" in opening[0] else ""
    records: list[Record] = []
    for row in _counted_first(lambda: _cells(path, separator, skipped, newline), path):
        if any(map(str.strip, names[len(row.values) :])):
            raise ValueError(f"{path}, {row.place}: {len(row.values)} cells under a header of {len(names)}")
        records += _named(names, row.values, path, row.place)
    unguard([record.values for record in records], path)
    return records


def _cells(path: Path, separator: str, skipped: int, newline: str | None) -> Iterator[tuple[str, list[str]]]:
    with path.open(encoding="utf-8-sig", newline=newline) as file:
        reader = csv.reader(_lines(file, path), delimiter=separator, strict=True, skipinitialspace=True)
        line = 1
        try:
            for number, cells in enumerate(reader):
                if number >= skipped and any(map(str.strip, cells)):
                    yield f"line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _separator_and_header(opening: list[str], marks: Sequence[str]) -> tuple[str, int, list[str]] | None:
    """The separator that shows a header soonest. A header of one cell may be a title, so it comes last."""
    found = []
    for separator in _SEPARATORS:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(csv.reader(opening, delimiter=separator, skipinitialspace=True), _TITLE_ROWS))
        if header := _header(rows, marks):
            found.append((separator, *header))
    return min(found, key=lambda layout: (len(layout[2]) == 1, layout[2] is HEADERLESS, layout[1]), default=None)


def _header(rows: list[list[str]], marks: Sequence[str]) -> tuple[int, list[str]] | None:
    """How many rows come before the data, and the columns' names."""
    for number, cells in enumerate(rows):
        # MMLU's files have no header. They are known by their rows: a question, four options and a letter.
        width = len(HEADERLESS)
        titles = all(sum(map(bool, above)) < 2 for above in rows[:number])
        shaped = "answer" in marks and len(cells) >= width and not any(map(str.strip, cells[width:]))
        headerless = titles and shaped and cells[width - 1].strip().upper() in HEADERLESS[1:5]
        named = set(marks) & set(map(column_name, cells))
        if sum(map(bool, cells)) > 1 and any(len(name) > 1 or not headerless for name in named):  # "q" may be an option
            return number + 1, cells
        if headerless:
            return number, HEADERLESS
    for number, cells in enumerate(rows):
        named = set(map(column_name, cells))
        labelled = "answer" in marks and len(named) > 2 and not named.isdisjoint(LABEL_COLUMNS)
        if labelled or set(marks) & _LONE_COLUMNS & named:
            return number + 1, cells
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


def _workbook(path: Path, marks: Sequence[str], wanted: str | None) -> list[Record]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(member.file_size for member in archive.infolist()), path)
            for member in archive.namelist():
                if member.startswith("xl/worksheets/"):
                    _check_sheet(archive, member, path)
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


def _check_sheet(archive: zipfile.ZipFile, member: str, path: Path) -> None:
    """Count the rows that hold a value in the sheet's bytes, since openpyxl takes a minute to read a million."""
    rows = -1  # the header
    rest = b""
    with archive.open(member) as file:
        while chunk := file.read(1 << 20):
            *whole, rest = (rest[-(1 << 20) :] + chunk).split(b"</row>")
            rows += sum(b"</v>" in row or b"</is>" in row for row in whole)
            check_rows(rows, path)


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
