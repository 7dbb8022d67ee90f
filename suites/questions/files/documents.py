"""Read raw text: a text file, a folder, a list of strings, or a table with a `text` column."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from vestige.suites.questions.files import layouts
from vestige.suites.questions.files.headers import NoHeader
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.records import MOST_ROWS, check_bytes, check_rows, column_name, read_text
from vestige.suites.questions.files.tables import TABLE_SUFFIXES, ItemSource, is_blank, records_of

DocumentSource: TypeAlias = ItemSource | Iterable[str | os.PathLike[str]]

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_SUFFIXES = (*_TEXT_SUFFIXES, *TABLE_SUFFIXES)
_MARKS = ("text", *layouts.MARKS)
_OF_ITEMS = set(layouts.MARKS) - {"labels"}  # a corpus may have labels too


class _HoldsItems(ValueError):
    """The source has questions and answers."""


def read_documents(source: DocumentSource) -> pd.DataFrame:
    """Read raw text as a table with a row for each document.

    A document is kept whole, whatever its length. Questions with answers are refused: `read_items` reads those.

    Parameters
    ----------
    source
        A text file (.txt, .text or .md, in UTF-8) is one document. A table, in any form that `read_items` takes, has
        one in each row's `text`, and a JSON file may hold bare strings. A folder stands for every such file below it.
        A list holds texts, or the names of files and folders.

    Returns
    -------
    pandas.DataFrame
        Each document's `text`, and its `group` if the source gives one.

    Examples
    --------
    >>> vg.read_documents(["Rome was founded on a hill.", "Its senate met in the Curia."])["text"].tolist()
    ['Rome was founded on a hill.', 'Its senate met in the Curia.']
    """
    rows = list(islice(_documents(_listed(source)), MOST_ROWS + 1))
    name = _name(source)
    check_rows(len(rows), name)
    if not rows:
        raise ValueError(f"{name} is empty: it holds no text")
    table = pd.DataFrame(rows)
    if "group" in table and table["group"].isna().any():
        raise ValueError(f"{name} gives a 'group' for some texts and not for others")
    return table


def read_lesson(source: DocumentSource) -> pd.DataFrame:
    """What a model can be trained on: documents, or else items."""
    source = _listed(source)
    try:
        return read_documents(source)
    except (_HoldsItems, NoHeader):
        items: Any = source
    return read_items(items)


def are_documents(lesson: pd.DataFrame) -> bool:
    return "answer" not in lesson


def _name(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the table"


def _listed(source: Any) -> Any:
    """A generator can be read only once."""
    if isinstance(source, Iterable) and not isinstance(source, Sized):
        return list(islice(source, MOST_ROWS + 1))
    return source


def _documents(source: Any) -> Iterator[dict[str, str]]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            yield from _in_folder(path)
            return
        if path.suffix.lower() in _TEXT_SUFFIXES:
            yield from _document(read_text(path), str(path))
            return
    name, records = records_of(source, _MARKS)
    for record in records:
        place = f"{name}, {record.place}"
        if isinstance(record.values, Mapping):
            yield from _in_row(record.values, name, place)
        elif not isinstance(source, str | os.PathLike) and _names_a_file(record.values):
            yield from _in_file(Path(record.values))
        else:
            yield from _document(record.values, place)


def _names_a_file(entry: Any) -> bool:
    """A list of file names, if it were taken for texts, would train a model on the names."""
    if not isinstance(entry, str):
        return isinstance(entry, os.PathLike)
    has_suffix = entry.lower().endswith(_SUFFIXES)
    if has_suffix and not re.search(r"\s", entry):
        return True
    return (has_suffix or "/" in entry) and os.path.exists(os.path.expanduser(entry))  # noqa: PTH110, PTH111


def _in_folder(folder: Path) -> Iterator[dict[str, str]]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not _is_hidden(path.relative_to(folder)))
    if unread := [path for path in files if path.suffix.lower() not in _SUFFIXES]:
        raise ValueError(f"{unread[0]} is no text that can be read: move it out, or save it as {', '.join(_SUFFIXES)}")
    check_bytes(sum(path.stat().st_size for path in files), folder)
    for path in files:
        yield from _in_file(path)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _in_file(path: Path) -> Iterator[dict[str, str]]:
    """One of several, which must all hold text."""
    try:
        yield from _documents(path)
    except _HoldsItems as error:
        raise ValueError(f"{error}: give it alone, or leave it out") from None
    except NoHeader as error:
        raise ValueError(str(error)) from None


def _in_row(row: Mapping[Any, Any], name: str, place: str) -> Iterator[dict[str, str]]:
    cells = {column_name(column): cell for column, cell in row.items()}
    if all(map(is_blank, cells.values())):
        return
    if _OF_ITEMS & cells.keys() or layouts.WIKIBIO.keys() <= cells.keys():
        raise _HoldsItems(f"{name} holds questions and answers, where raw text is needed")
    if "text" not in cells:
        raise _HoldsItems(f"{place} has no 'text' column; its columns are {', '.join(map(str, row))}")
    for document in _document(cells["text"], place):
        if not is_blank(cells.get("group")):
            document["group"] = str(cells["group"]).strip()
        yield document


def _document(text: Any, place: str) -> Iterator[dict[str, str]]:
    if is_blank(text):
        return
    if not isinstance(text, str):
        raise ValueError(f"{place}: expected a text or named columns, got {type(text).__name__}")
    yield {"text": text.strip()}
