"""Find the header among the first rows of a CSV or a sheet, and name the cells of the rows under it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vestige.suites.questions.files.records import DIALOGUE_COLUMNS, LABEL_COLUMNS, Record, check_bytes, column_name

TITLE_ROWS = 50  # the header is looked for in this many
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]
_LONE_COLUMNS = {*DIALOGUE_COLUMNS, "text"}  # these can be a table's only column


class NoHeader(ValueError):
    """No row of a table has one of the columns that were looked for."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    titles: int  # how many rows come before the table
    written: bool = True  # MMLU's files have no row of names

    @property
    def data_start(self) -> int:
        return self.titles + self.written


def find_header(rows: list[list[str]], marks: Sequence[str]) -> Header | None:
    """The first row that has one of the columns in `marks`. A row of one cell may be a title, so it is tried last."""
    wants_items = "answer" in marks
    for number, cells in enumerate(rows):
        known = set(marks) & set(map(column_name, cells))
        only_titles_above = all(_count_filled(above) < 2 for above in rows[:number])
        names_a_column = any(len(name) > 1 for name in known)  # "q" may be an option
        if wants_items and only_titles_above and _is_mmlu_row(cells) and not names_a_column:
            return Header(_MMLU_COLUMNS, number, written=False)
        if known and _count_filled(cells) > 1:
            return Header(cells, number)
    for number, cells in enumerate(rows):
        names = set(map(column_name, cells))
        has_label = wants_items and len(names) > 2 and not names.isdisjoint(LABEL_COLUMNS)
        if has_label or set(marks) & _LONE_COLUMNS & names:
            return Header(cells, number)
    return None


def is_filled(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_mmlu_row(cells: list[str]) -> bool:
    """Whether it is a question, four options and a letter."""
    width = len(_MMLU_COLUMNS)
    if len(cells) < width or is_filled(cells[width:]):
        return False
    return cells[width - 1].strip().upper() in ("A", "B", "C", "D")


def named_records(header: Header, rows: Iterable[tuple[str, list[str]]], path: Path) -> list[Record]:
    """A record for each row, which comes with its place and has a cell under each name."""
    columns = {index: name.strip() for index, name in enumerate(header.names) if name.strip()}
    if len(set(map(column_name, columns.values()))) < len(columns):
        raise ValueError(f"{path}: two columns have the same name: {header.names}")
    # Before the first name, pandas writes its row numbers.
    unnamed = [index for index in range(min(columns), len(header.names)) if index not in columns]
    records = []
    left_out = []
    size = 0
    for place, cells in rows:
        records.append(Record(place, {name: cells[index] for index, name in columns.items()}))
        left_out += [(place, cells[index]) for index in unnamed if cells[index].strip()]
        size += sum(map(len, cells))
        check_bytes(size, path)  # a workbook stores a text that repeats only once
    if left_out:
        place, cell = left_out[0]
        warnings.warn(
            f"{path}, {place}: {cell[:60]!r} is in a column with no name, and is left out ({len(left_out)} such "
            "cells). Name the column, or see whether the row's cells have shifted",
            stacklevel=2,
        )
    return records
