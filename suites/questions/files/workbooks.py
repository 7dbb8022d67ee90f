"""Read the rows of an .xlsx workbook, with every cell as the text that it shows.

calamine reads the saved values, and is quick enough to refuse a long sheet at once. It does not say how a number is
formatted, or that an empty cell holds a formula, so openpyxl reads those two things from the chosen sheet.
"""

import datetime
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from vestige.suites.questions.files.headers import TITLE_ROWS, Header, NoHeader, find_header, is_filled, named_records
from vestige.suites.questions.files.records import Record, check_bytes, check_rows, column_name

_FORMULA_OR_ERROR = ("f", "e")  # openpyxl's types of cell


def read_workbook(path: Path, marks: Sequence[str], wanted: str | None) -> list[Record]:
    """The rows of the sheet named `wanted`, or else of the only sheet with one of the columns in `marks`."""
    import openpyxl
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(member.file_size for member in archive.infolist()), path)
        with CalamineWorkbook.from_path(path) as book:
            sheet, header = _choose_sheet(book, marks, wanted, path)
        last_row, _ = sheet.end
        check_rows(last_row + 1 - header.data_start, path)
        with closing(openpyxl.load_workbook(path, read_only=True)) as styled:
            return named_records(header, _shown_rows(sheet, styled[sheet.name], header, path), path)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole .xlsx workbook") from error
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from error


def _choose_sheet(book: Any, marks: Sequence[str], wanted: str | None, path: Path) -> tuple[Any, Header]:
    tables = {}
    for name in book.sheet_names:
        if wanted is not None and column_name(name) != column_name(wanted):
            continue
        sheet = book.get_sheet_by_name(name)
        opening = [[_shown(value) for value in row] for row in islice(_saved_rows(sheet), TITLE_ROWS)]
        if header := find_header(opening, marks):
            tables[name] = (sheet, header)
    if not tables:
        named = "" if wanted is None else f" named {wanted!r}"
        sheets = ", ".join(book.sheet_names)
        raise NoHeader(f"{path} has no sheet{named} with the column {marks[0]!r}; it has {sheets}")
    if len(tables) > 1:
        raise ValueError(
            f"{path} has items in several sheets ({', '.join(tables)}): choose one, as in {path}:{min(tables)}"
        )
    return next(iter(tables.values()))


def _saved_rows(sheet: Any) -> Iterator[list[Any]]:
    """The values from cell A1 on. calamine leaves out the empty columns on the left."""
    if sheet.start is None:
        return
    _, first_column = sheet.start
    for values in sheet.iter_rows():
        yield [""] * first_column + values


def _shown_rows(sheet: Any, styled: Any, header: Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each filled row under the header, with its place. `styled` is the same sheet as openpyxl reads it."""
    styled.reset_dimensions()  # some programs record the wrong ones, which would cut the table short
    rows = enumerate(zip_longest(_saved_rows(sheet), styled.iter_rows(), fillvalue=()), 1)
    valueless = []
    for number, (values, cells) in islice(rows, header.data_start, None):
        texts = []
        for value, cell in zip_longest(values, cells):
            texts.append(_shown(value, cell))
            if not texts[-1] and cell is not None and cell.data_type in _FORMULA_OR_ERROR:
                valueless.append(cell.coordinate)
        if is_filled(texts):
            yield f"row {number}", texts
    if valueless:
        warnings.warn(
            f"{path}, cell {valueless[0]}: an error, or a formula with no saved value, is read as empty "
            f"({len(valueless)} such cells). To work out formulas, open the file in a spreadsheet and save it",
            stacklevel=2,
        )


def _shown(value: Any, cell: Any = None) -> str:
    """A value as text. A number keeps the zeros that its format pads it with, and a date is written as 1999-03-07."""
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    number_format = getattr(cell, "number_format", None) or "General"
    if number_format.endswith("%"):
        return f"{100 * value:.12g}%"
    if value != int(value):
        return f"{value:.15g}"
    if cell is not None and isinstance(cell.value, int):
        value = cell.value  # calamine's float would round a long one
    digits = len(number_format) if set(number_format) == {"0"} else 0
    return str(int(value)).zfill(digits)
