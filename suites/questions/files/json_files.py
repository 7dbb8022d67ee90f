"""Read the rows of a JSON array, or of objects that follow one another. TOFU ships both as .json.

ijson streams through the file to check its size. Python's `json` makes the values, because ijson refuses the NaN that
Python writes for an empty cell, turns half a surrogate pair into "?", and names no line in its errors.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from vestige.suites.questions.files import records
from vestige.suites.questions.files.records import Record, check_row_length, check_rows, open_text, read_text

_CHUNK = 1 << 20
_FILLED = re.compile(r"\S")


def read_json(path: Path) -> list[Record]:
    if path.stat().st_size > records.MOST_ROWS:  # a smaller file cannot be past a limit
        _check_size(path)
    rows = list(_rows(read_text(path), path))
    check_rows(len(rows), path)
    return rows


def _rows(text: str, path: Path) -> Iterator[Record]:
    decode = json.JSONDecoder().raw_decode
    line = 1
    start = 0
    end = 0
    while opening := _FILLED.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            # A cut line of JSON Lines is only noticed on the next one, so there the value's start is named.
            if text.startswith(("[", "{\n"), start):
                line = error.lineno
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg})") from error
        except RecursionError as error:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from error
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: a number has too many digits; put it in quotes") from error
        if isinstance(value, list):
            yield from (Record(f"item {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)


def _check_size(path: Path) -> None:
    """Refuse too many rows, or too long a row, before they fill the memory."""
    rows = 0
    row_length = 0
    opened: list[str] = []
    for events in _events_by_chunk(path):
        row_length += _CHUNK
        for event in events:
            if event in ("end_map", "end_array"):
                opened.pop()
                continue
            if opened == ["start_array"] or (not opened and event != "start_array"):
                rows += 1
                row_length = 0
            if event in ("start_map", "start_array"):
                opened.append(event)
        check_rows(rows, path)
        check_row_length(row_length, path, f"row {rows}")


def _events_by_chunk(path: Path) -> Iterator[list[str]]:
    """The parser's events, such as "start_map", as far as the first fault. `_rows` says where that is."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    with open_text(path) as file:
        while chunk := file.read(_CHUNK):
            if chunk.endswith(("N", "Na")):  # so that no NaN is cut in two
                chunk += file.read(2)
            try:
                parser.send(chunk.replace("NaN", "null").encode())
            except (ijson.JSONError, ValueError, ArithmeticError, SystemError):  # the last two are for huge numbers
                return
            yield [event for event, _ in events]
            events.clear()
