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
        found = (field(value[key], rest) for key, rest in _steps(value, name))
        return next((inner for inner in found if inner is not ABSENT), ABSENT)
    if not isinstance(value, list):
        return ABSENT
    first, _, rest = name.partition(".")
    if _INDEX.fullmatch(first):
        return field(value[int(first)], rest) if -len(value) <= int(first) < len(value) else ABSENT
    each = [field(entry, name) for entry in value]
    return [None if inner is ABSENT else inner for inner in each] if any(i is not ABSENT for i in each) else ABSENT


def _steps(record: Mapping[Any, Any], name: str) -> Iterator[tuple[Any, str]]:
    """Each key that the name can start with, and the rest of the name. A key may itself have dots."""
    for end in (len(name), *(dot.start() for dot in reversed(list(re.finditer(r"\.", name))))):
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
    found: Rows = {}
    repeated = 0
    for place, row in rows.items():
        for number, (own, copies) in enumerate(_records(row, name), 1):
            found[f"{place}, record {number}" if copies else place] = own
            repeated += characters(own) if copies and number > 1 else 0
            check_rows(len(found), source)
            check_repeated(repeated, source)
    return found


def _records(value: Any, name: str) -> Iterator[tuple[Any, bool]]:
    """The value once for each record, which stands in place of its list; and whether there was such a list."""
    held = literal(value) if name else None
    if isinstance(held, list) and held and not _INDEX.fullmatch(name.partition(".")[0]):
        for entry in held:
            yield from ((record, True) for record, _ in _records(entry, name))
    elif isinstance(held, Mapping) and (step := next(_steps(held, name), None)):
        key, rest = step
        yield from (({**held, key: inner}, listed) for inner, listed in _records(held[key], rest))
    else:
        yield value, False


def fields(record: Mapping[Any, Any], depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each value that is no record, with its dotted name."""
    for key, cell in record.items():
        if isinstance(value := literal(cell), Mapping) and value and depth > 1:
            yield from ((f"{key}.{name}", inner) for name, inner in fields(value, depth - 1))
        else:
            yield str(key), value


def listing(rows: Rows) -> str:
    """The names that `columns` can use, for a message."""
    names: dict[str, None] = {}
    for row in list(rows.values())[:_MOST_LISTED]:
        for name, value in fields(row):
            first = value[0] if isinstance(value, list) and value else None
            inner = [f"{name}.{own}" for own, _ in fields(first, 1)] if isinstance(first, Mapping) else [name]
            names |= dict.fromkeys(inner)
    # Those of the table itself come first, so that a record with many fields hides none.
    ordered = sorted(names, key=lambda name: name.count("."))
    return ", ".join(ordered[:_MOST_LISTED]) + (" and more" if len(ordered) > _MOST_LISTED else "")
