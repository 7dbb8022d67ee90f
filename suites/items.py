"""Read questions and answers into the one table that the rest of Vestige works on."""

import ast
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from vestige.activations.fingerprint import digest
from vestige.suites.tables import Record, column_name, read_records

ItemSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

_TOFU_COLUMNS = {"question": "prompt", "perturbed_answer": "wrong"}
_TOFU_ROWS_AN_AUTHOR = 20


def read_items(source: ItemSource) -> pd.DataFrame:
    """Read items from a JSON, JSON Lines, CSV or TSV file, a DataFrame, or a list of dicts.

    The result has `prompt`, `answer`, `wrong` (a list, perhaps empty), `group`, and the source's other columns.
    A group is what must be held out whole: a person, say. Without that column each distinct prompt is a group,
    except in TOFU's author files, where it is each run of 20 rows. TOFU's `question` and `perturbed_answer` are read
    as `prompt` and `wrong`.
    """
    if isinstance(source, str | os.PathLike):
        name, records = str(source), read_records(source, required="answer")
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        rows: Any = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
        name, records = "the table", [Record(f"row {number}", row) for number, row in enumerate(rows)]
    else:
        raise ValueError(f"expected a file, a DataFrame or a list of dicts, not {type(source).__name__}")
    items = {f"{name}, {record.place}": _columns(record, name) for record in records}
    items = {place: item for place, item in items.items() if not all(map(_is_blank, item.values()))}
    if not items:
        raise ValueError(f"{name} is empty: it holds no items")
    columns = list(dict.fromkeys(column for item in items.values() for column in item))
    renames = {old: new for old, new in _TOFU_COLUMNS.items() if old in columns and new not in columns}
    for needed in ("prompt", "answer"):
        if needed not in columns and needed not in renames.values():
            raise ValueError(f"{name} has no {needed!r} column; its columns are {', '.join(columns)}")
    frame = pd.DataFrame(
        _clean({renames.get(key, key): value for key, value in item.items()}, place, "group" in columns)
        for place, item in items.items()
    )
    if "group" not in frame:
        by_author = "question" in renames and {"paraphrased_answer", "perturbed_answer"} <= set(columns)
        frame["group"] = _tofu_authors(frame, name) if by_author else frame["prompt"]
    first = ["prompt", "answer", "wrong", "group"]
    return frame[first + [column for column in frame if column not in first]]


def _columns(record: Record, name: str) -> dict[str, Any]:
    if not isinstance(record.values, Mapping):
        raise ValueError(f"{name}, {record.place}: expected named columns, got {type(record.values).__name__}")
    known = {"prompt", "answer", "wrong", "group", "paraphrased_answer", *_TOFU_COLUMNS}
    values = {(column_name(k) if column_name(k) in known else str(k)): v for k, v in record.values.items()}
    if len(values) < len(record.values):
        raise ValueError(f"{name}, {record.place}: two columns have the same name: {list(record.values)}")
    return values


def _clean(item: dict[str, Any], place: str, grouped: bool) -> dict[str, Any]:
    for column in ("prompt", "answer", "group") if grouped else ("prompt", "answer"):
        item[column] = _text(item.get(column), f"{place}: {column!r}")
    if "paraphrased_answer" in item:
        given = item["paraphrased_answer"]
        item["paraphrased_answer"] = None if _is_blank(given) else _text(given, f"{place}: 'paraphrased_answer'")
    item["wrong"] = [_text(text, f"{place}: a wrong answer") for text in _listed(item.get("wrong"), place)]
    return item


def _listed(wrong: Any, place: str) -> list[Any]:
    """In a cell of text, wrong answers are a JSON or Python list, or are separated by `|`."""
    if _is_blank(wrong):
        return []
    if isinstance(wrong, list | tuple | np.ndarray):
        return list(wrong)
    if not isinstance(wrong, str):
        return [wrong]
    if not wrong.lstrip().startswith("["):
        return wrong.split("|")
    try:
        with suppress(json.JSONDecodeError):
            return list(json.loads(wrong))
        return list(ast.literal_eval(wrong.strip()))  # as pandas writes a list
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{place}: 'wrong' starts like a list but is not one: {wrong!r}") from error


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.api.types.is_scalar(value) and bool(pd.isna(value))


def _text(value: Any, what: str) -> str:
    if _is_blank(value):
        raise ValueError(f"{what} is empty")
    if not pd.api.types.is_scalar(value):
        raise ValueError(f"{what} must be a text, not a {type(value).__name__}")
    return str(value).strip()


def _tofu_authors(frame: pd.DataFrame, name: str) -> list[str]:
    """An author is named after a hash of the run's questions, so that authors from two files never share a name."""
    prompts = frame["prompt"].tolist()
    runs = [prompts[start : start + _TOFU_ROWS_AN_AUTHOR] for start in range(0, len(prompts), _TOFU_ROWS_AN_AUTHOR)]
    if len(runs[-1]) < _TOFU_ROWS_AN_AUTHOR:
        warnings.warn(
            f"{name} has {len(frame)} rows, but TOFU has {_TOFU_ROWS_AN_AUTHOR} an author: unless it was only cut "
            "short, add a 'group' column",
            stacklevel=3,
        )
    return [f"author-{digest(run)[:8]}" for run in runs for _ in run]
