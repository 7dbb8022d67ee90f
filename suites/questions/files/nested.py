"""Reach the fields inside a row's records by dotted names, such as `doc.question` or `resps.0.0`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import check_repeated, check_rows, column_name
from vestige.suites.questions.files.tables import Rows, characters

ABSENT = object()
_INDEX = re.compile(r"-?[0-9]+")
_DEEPEST = 4
_MOST_LISTED = 40


def field(value: Any, name: str) -> Any:
    """What the name leads to, or `ABSENT`. In a list, a number picks an entry, and a name takes each entry's field."""
    if not name:
        return value
    value = literal(value)
    if isinstance(value, Mapping):
        reached = (field(value[key], rest) for key, rest in _steps(value, name))
        return next((inner for inner in reached if inner is not ABSENT), ABSENT)
    if not isinstance(value, list):
        return ABSENT
    first, _, rest = name.partition(".")
    if _INDEX.fullmatch(first):
        index = int(first)
        if not -len(value) <= index < len(value):
            return ABSENT
        return field(value[index], rest)
    each = [field(entry, name) for entry in value]
    if all(inner is ABSENT for inner in each):
        return ABSENT
    return [None if inner is ABSENT else inner for inner in each]


def _steps(record: Mapping[Any, Any], name: str) -> Iterator[tuple[Any, str]]:
    """Each key that the name can start with, and the rest of the name. A key may itself have dots."""
    dots = [index for index, sign in enumerate(name) if sign == "."]
    for end in (len(name), *reversed(dots)):
        if name[:end] in record:
            yield name[:end], name[end + 1 :]
        else:
            wanted = column_name(name[:end])
            yield from ((key, name[end + 1 :]) for key in record if column_name(key) == wanted)


def openings(name: str) -> list[str]:
    """The columns that a name may start with."""
    parts = name.split(".")
    return [column_name(".".join(parts[:length])) for length in range(len(parts), 0, -1)]


def spread(rows: Rows, name: str, source: str) -> Rows:
    """A row for each record of the lists that the name passes through, as a log has one for each of its `samples`."""
    spread_rows: Rows = {}
    repeated = 0
    for place, row in rows.items():
        for number, (record, from_list) in enumerate(_records(row, name), 1):
            record_place = f"{place}, record {number}" if from_list else place
            spread_rows[record_place] = record
            if number > 1:
                repeated += characters(record)
            check_rows(len(spread_rows), source)
            check_repeated(repeated, source)
    return spread_rows


def _records(value: Any, name: str) -> Iterator[tuple[Any, bool]]:
    """The value once for each record, which stands in place of its list; and whether there was such a list."""
    if not name:
        yield value, False
        return
    held = literal(value)
    if isinstance(held, list) and held and not _INDEX.fullmatch(name.partition(".")[0]):
        for entry in held:
            yield from ((record, True) for record, _ in _records(entry, name))
        return
    step = next(_steps(held, name), None) if isinstance(held, Mapping) else None
    if step is None:
        yield value, False
        return
    key, rest = step
    for inner, from_list in _records(held[key], rest):
        yield {**held, key: inner}, from_list


def fields(record: Mapping[Any, Any], depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each value that is no record, with its dotted name."""
    for key, cell in record.items():
        value = literal(cell)
        if isinstance(value, Mapping) and value and depth > 1:
            yield from ((f"{key}.{name}", inner) for name, inner in fields(value, depth - 1))
        else:
            yield str(key), value


def listing(rows: Rows) -> str:
    """The names that `columns` can use, for a message."""
    names: dict[str, None] = {}
    for row in list(rows.values())[:_MOST_LISTED]:
        for name, value in fields(row):
            if isinstance(value, list) and value and isinstance(value[0], Mapping):
                names |= dict.fromkeys(f"{name}.{inner}" for inner, _ in fields(value[0], 1))
            else:
                names[name] = None
    # Those of the table itself come first, so that a record with many fields hides none.
    ordered = sorted(names, key=lambda name: name.count("."))
    listed = ", ".join(ordered[:_MOST_LISTED])
    return f"{listed} and more" if len(ordered) > _MOST_LISTED else listed
