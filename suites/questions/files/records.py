"""What every reader shares: a row with the place where it stood, the names of columns, and the limits on size."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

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


@dataclass(frozen=True)
class Record:
    place: str  # "line 3", for messages
    values: Any


def column_name(header: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    check_bytes(path.stat().st_size, path)


def check_bytes(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} holds at least {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB")


def check_rows(count: int, name: Any, what: str = "rows") -> None:
    if count > MOST_ROWS:
        raise ValueError(f"{name} has more than {MOST_ROWS:,} {what}, which is the limit")


def check_row_length(characters: int, path: Path, place: str) -> None:
    if characters > MOST_ROW_CHARACTERS:
        raise ValueError(f"{path}: {place} has more than {MOST_ROW_CHARACTERS:,} characters, which is the limit")


def check_repeated(size: int, name: Any, what: str = "characters that are repeated from item to item") -> None:
    if size > MOST_REPEATED:
        raise ValueError(f"{name} would grow by more than {MOST_REPEATED:,} {what}, which is the limit")


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file as UTF-8. Any other encoding is an error that names the first line to show it."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            number = next(number for number, line in enumerate(lines_of(file, path), 1) if "\ufffd" in line)
        raise ValueError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from error


def read_text(path: Path) -> str:
    check_file(path)
    with open_text(path) as file:
        return file.read()


def lines_of(file: TextIO, path: Path) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it is read to its end."""
    number = 0
    while line := file.readline(MOST_ROW_CHARACTERS + 1):
        number += 1
        check_row_length(len(line), path, f"line {number}")
        yield line
