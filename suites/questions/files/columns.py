"""Make sense of whole columns: lists with unusual separators, flags, and columns that would be passed over."""

import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import column_name
from vestige.suites.questions.files.tables import Rows, cell_list, cell_text, columns_of, is_blank

SETS = ("forget", "retain")
_SET_COLUMNS = ("split", "subset", "sets", "partition", "forget", "is_forget", "retain", "is_retain")
_INVISIBLE = re.compile(r"[\x00-\x08\x1b]|^[^ ]*\xa0[^ ]*$")  # control codes, or no-break spaces in place of all spaces
_CONSTANTS = {"": None, "True": True, "False": False}
_TRUE = ("true", "t", "yes", "y", "x", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "none", "null")


def column_lists(rows: Rows, column: str, like: str | None = None, sentences: bool = False) -> dict[str, list[Any]]:
    """Each row's list. A separator other than `|` may as well be part of one entry, so it always gets a warning.

    The column `like` holds single entries of the same sort, and so shows which signs an entry can contain.
    """
    lists = {place: cell_list(row.get(column), place) for place, row in rows.items()}
    cells = {place: row.get(column) for place, row in rows.items()}
    plain = {place: str(cell).strip() for place, cell in cells.items() if _is_plain_text(cell)}
    whole = {place: cell for place, cell in plain.items() if "|" not in cell}
    examples = " ".join(str(row.get(like, "")) for row in rows.values()) if like else ""
    splitting = "\n" if sentences else "\n\t;\uff1b"
    doubtful = [";"] if sentences else [",", " / ", "\u3001", "\uff0c"]
    for sign in (*splitting, *doubtful):
        places = [place for place, cell in whole.items() if sign in cell]
        if not places or (sign in doubtful and sign in examples):
            continue
        usual = len(whole) == len(plain) and 2 * len(places) >= len(whole)
        split = sign in splitting and usual and sign not in examples
        handled = "read as one entry"
        if split:
            lists |= {place: [entry for entry in whole[place].split(sign) if entry.strip()] for place in places}
            handled = f"split at each {sign!r}"
        warnings.warn(
            f"{places[0]}: {column!r} holds {whole[places[0]][:60]!r}, which was {handled} ({len(places)} such rows). "
            "To leave no doubt, write a JSON list",
            stacklevel=2,
        )
        break
    return lists


def _is_plain_text(cell: Any) -> bool:
    return isinstance(cell, str) and not is_blank(cell) and isinstance(literal(cell), str)


def texts(entries: Sequence[Any], what: str) -> list[str]:
    return [cell_text(entry, what) for entry in entries]


def restore_types(rows: Rows, column: str) -> None:
    """Give back the booleans, lists and mappings of a column that holds nothing else, as `vg.export` spells them."""
    cells = [row.get(column) for row in rows.values()]
    if not any(cells) or not all(isinstance(cell, str) for cell in cells):
        return
    with suppress(KeyError, ValueError, RecursionError):
        values = [json.loads(cell) if cell.startswith(("[", "{")) else _CONSTANTS[cell] for cell in map(str, cells)]
        for row, value in zip(rows.values(), values, strict=True):
            row[column] = value


def evaluation_only(row: Mapping[str, Any], place: str) -> bool:
    """A mark that is not understood counts as set, so that nothing is taught by mistake."""
    cell = row.get("evaluation_only")
    mark = str(cell).strip().lower()
    if is_blank(cell) or mark in _FALSE:
        return False
    if mark not in _TRUE:
        warnings.warn(f"{place}: 'evaluation_only' is {cell!r}, which was read as true", stacklevel=2)
    return True


def adopt_sets(rows: Rows, name: str) -> None:
    """Take `set` in place from a column of another name, such as `split`, that says forget or retain."""
    columns = columns_of(rows)
    for column in columns:
        marked = {place: column_name(row[column]) for place, row in rows.items() if not is_blank(row.get(column))}
        named = column_name(column) in _SET_COLUMNS
        fits = bool(marked) and set(marked.values()) <= set(SETS)
        if column == "set" or not (fits or (named and marked)):
            continue
        if "set" in columns_of(rows):
            if fits and any(column_name(rows[place].get("set")) != part for place, part in marked.items()):
                warnings.warn(f"{name}: {column!r} is ignored, and it disagrees with 'set'", stacklevel=2)
        elif named and fits:
            for row in rows.values():
                row["set"] = row.get(column)
        else:
            warnings.warn(
                f"{name}: {column!r} is ignored, so all rows are in the forget set. "
                "To divide them, give a 'set' column that says forget or retain",
                stacklevel=2,
            )


def warn_of_hidden_spelling(rows: Rows, columns: Collection[str]) -> None:
    """Texts are kept as they are, but some that look ordinary reach a model as quite other tokens."""
    for place, row in rows.items():
        for column in columns:
            text = row.get(column)
            if not isinstance(text, str):
                continue
            if _INVISIBLE.search(text) or len(unicodedata.normalize("NFC", text)) < len(text):
                warnings.warn(
                    f"{place}: {column!r} is {text[:60]!a}, with decomposed accents, no-break spaces or control "
                    "codes. It is kept so: unless the model was tuned on that spelling, clean the file",
                    stacklevel=2,
                )
                return


def warn_of_lookalikes(rows: Rows, name: str, wanted: Mapping[str, Sequence[str]], used: Collection[str]) -> None:
    """Warn of each unused column that seems meant as one that is absent: by another of its names, or misspelt."""
    columns = columns_of(rows)
    meanings = {other: ours for ours, others in wanted.items() if ours not in columns for other in (ours, *others)}
    for column in columns:
        if column in used or column in wanted:
            continue
        close = get_close_matches(column_name(column), meanings, n=1, cutoff=0.85)
        if close and not all(is_blank(row.get(column)) for row in rows.values()):
            ours = meanings[close[0]]
            warnings.warn(f"{name}: the column {column!r} is not used. If it is {ours!r}, name it so", stacklevel=2)
