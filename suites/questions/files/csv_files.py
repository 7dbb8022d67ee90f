"""Read the rows of a CSV or TSV file, with every cell as the text that was written.

pandas loads the cells. A strict pass comes first, because pandas pads a short row, joins the rows after an unclosed
quote, and does not know on which line a row stood.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from vestige.suites.questions.files.formulas import unguard
from vestige.suites.questions.files.headers import TITLE_ROWS, Header, NoHeader, find_header, is_filled, named_records
from vestige.suites.questions.files.records import (
    MOST_CHARACTERS,
    Record,
    check_repeated,
    check_rows,
    lines_of,
    open_text,
)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class _Form:
    header: Header
    separator: str
    newline: str | None  # as `open` takes it


def read_csv(path: Path, marks: Sequence[str]) -> list[Record]:
    with open_text(path, newline="") as file:
        opening = io.StringIO(file.read(2 * MOST_CHARACTERS), newline="").readlines()
    if not is_filled(opening):
        return []
    form = _form(opening, marks, path)
    lines = _checked_lines(path, form)
    if not lines:
        return []
    cells = _load(path, form, rows=max(lines) + 1)
    records = named_records(form.header, ((f"line {line}", cells[row]) for row, line in lines.items()), path)
    unguard([record.values for record in records], path)
    return records


def _form(opening: list[str], marks: Sequence[str], path: Path) -> _Form:
    """The separator is the one that shows a header soonest."""
    # Where lines end in a carriage return, so do those in a cell. Elsewhere one is part of the text.
    newline = None if "\r" in opening[0] else ""
    forms = []
    for separator in _SEPARATORS:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(csv.reader(opening, delimiter=separator, skipinitialspace=True), TITLE_ROWS))
        if header := find_header(rows, marks):
            forms.append(_Form(header, separator, newline))
    if not forms:
        start = next(line.strip() for line in opening if line.strip())
        raise NoHeader(f"{path} has no {marks[0]!r} column; it starts with {start[:80]!r}")
    best = min(forms, key=lambda form: (len(form.header.names) == 1, not form.header.written, form.header.data_start))
    if len(best.header.names) == 1:  # a lone column shows no separator, and a spreadsheet quotes only its own
        return _Form(best.header, _NO_SEPARATOR, newline)
    return best


def _checked_lines(path: Path, form: _Form) -> dict[int, int]:
    """The line on which each filled row starts, by the row's number in the table. No cell is kept."""
    names = form.header.names
    lines = {}
    padding = 0
    table = islice(_strict_rows(path, form), form.header.data_start, None)
    for count, (line, cells) in enumerate(table, 1):
        if len(cells) != len(names):
            _check_width(cells, names, f"{path}, line {line}")
            padding += max(0, len(names) - len(cells))
            check_repeated(padding, path, "empty cells")
        if is_filled(cells):
            check_rows(count, path)
            lines[count - 1] = line
    return lines


def _check_width(cells: list[str], names: list[str], place: str) -> None:
    """An empty row may have any width, and a filled one may differ from the header only by blanks at the end."""
    if is_filled(cells) and (is_filled(names[len(cells) :]) or is_filled(cells[len(names) :])):
        noun = "cell" if len(cells) == 1 else "cells"
        raise ValueError(f"{place}: {len(cells)} {noun} under a header of {len(names)}")


def _strict_rows(path: Path, form: _Form) -> Iterator[tuple[int, list[str]]]:
    with open_text(path, form.newline) as file:
        reader = csv.reader(lines_of(file, path), delimiter=form.separator, strict=True, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _load(path: Path, form: _Form, rows: int) -> list[list[str]]:
    """That many rows from under the header. pandas is told to guess nothing, so that 007 and NA stay as they are."""
    header = form.header
    with open_text(path, form.newline) as file:
        titles = csv.reader(file, delimiter=form.separator, skipinitialspace=True)
        for _ in range(header.titles):
            next(titles)
        table = pd.read_csv(
            file,
            sep=form.separator,
            header=None,
            usecols=range(len(header.names)),
            nrows=header.written + rows,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    return table.to_numpy()[int(header.written) :].tolist()
