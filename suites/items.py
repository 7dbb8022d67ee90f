"""Read questions and answers into the one table that the rest of Vestige works on."""

import warnings
from typing import Any

import pandas as pd

from vestige.activations.hashing import digest
from vestige.suites.tables import ItemSource, cell_list, cell_text, is_blank, named_rows

_TOFU_COLUMNS = {"question": "prompt", "perturbed_answer": "wrong"}
_TOFU_ROWS_AN_AUTHOR = 20
_COLUMNS = {"prompt", "answer", "wrong", "group", "paraphrased_answer", *_TOFU_COLUMNS}


def read_items(source: ItemSource) -> pd.DataFrame:
    """Read items from a JSON, JSON Lines, CSV or TSV file, a DataFrame, or a list of dicts.

    The result has `prompt`, `answer`, `wrong` (a list, perhaps empty), `group`, and the source's other columns.
    A group is what must be held out whole: a person, say. Without that column each distinct prompt is a group,
    except in TOFU's author files, where it is each run of 20 rows. TOFU's `question` and `perturbed_answer` are read
    as `prompt` and `wrong`.
    """
    name, items = named_rows(source, _COLUMNS, required="answer")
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


def _clean(item: dict[str, Any], place: str, grouped: bool) -> dict[str, Any]:
    if set("ABCD") <= item.keys() and str(item["answer"]).strip().upper() in tuple("ABCD"):
        options = {letter: item.pop(letter) for letter in "ABCD"}
        item["answer"] = options.pop(item["answer"].strip().upper())
        item["wrong"] = list(options.values())
    for column in ("prompt", "answer", "group") if grouped else ("prompt", "answer"):
        item[column] = cell_text(item.get(column), f"{place}: {column!r}")
    if "paraphrased_answer" in item:
        given = item["paraphrased_answer"]
        item["paraphrased_answer"] = None if is_blank(given) else cell_text(given, f"{place}: 'paraphrased_answer'")
    item["wrong"] = [cell_text(text, f"{place}: a wrong answer") for text in cell_list(item.get("wrong"), place)]
    return item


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
