"""Read questions and answers into the one table that the rest of Vestige works on."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vestige.suites import layouts
from vestige.suites.records import column_name
from vestige.suites.tables import ItemSource, cell_list, cell_text, is_blank, named_rows

_FIRST = ["prompt", "answer", "wrong", "group"]
_MAPPABLE = (*_FIRST, "paraphrased_answer", "choices")


def read_items(
    source: ItemSource,
    *,
    columns: Mapping[str, str] | None = None,
    config: str | None = None,
    split: str | None = None,
) -> pd.DataFrame:
    """Read items from a JSON, JSON Lines, CSV, TSV, Parquet or xlsx file, a table in memory, or a hub data set.

    The result has `prompt`, `answer`, `wrong` (a list, perhaps empty), `group`, and the source's other columns.
    A group is what must be held out whole: a person, say. Without one, each distinct prompt is a group.
    The layouts of TOFU, MUSE, RWKU, WMDP, MMLU, K-Bench, relation files and labelled statements are known; for any
    other, `columns` maps our names to the source's. A hub id needs a `split`, and perhaps a `config`; for a workbook,
    `split` is the sheet. Where only a text can be given, write "hf:ID:CONFIG:SPLIT" or "book.xlsx:SHEET".

    >>> vg.read_items([{"question": "2 + 2?", "choices": ["3", "4"], "answer": 1}]).iloc[0].tolist()
    ['2 + 2?', '4', ['3'], '2 + 2?']
    """
    return understand(source, columns, config, split)[0]


def understand(
    source: ItemSource, columns: Mapping[str, str] | None = None, config: str | None = None, split: str | None = None
) -> tuple[pd.DataFrame, str]:
    """The items, and their layout in words."""
    mapping = {ours: column_name(theirs) for ours, theirs in (columns or {}).items()}
    if unknown := [ours for ours in mapping if ours not in _MAPPABLE]:
        raise ValueError(
            f"`columns` maps our names to the source's, and ours are {', '.join(_MAPPABLE)}: got {unknown[0]!r}"
        )
    marks = ("answer", *layouts.SYNONYMS["answer"], "statement", *mapping.values())
    name, rows = named_rows(source, layouts.KNOWN | set(mapping.values()), marks, config, split)
    for theirs in mapping.values():
        if not any(theirs in row for row in rows.values()):
            raise ValueError(f"{name} has no {theirs!r} column; its columns are {', '.join(next(iter(rows.values())))}")
    rows = {place: row | {ours: row.get(theirs) for ours, theirs in mapping.items()} for place, row in rows.items()}
    rows, layout = layouts.recognise(rows, name)
    grouped = any("group" in row for row in rows.values())
    frame = pd.DataFrame(_clean(row, place, grouped) for place, row in rows.items())
    if not grouped:
        frame["group"] = frame["prompt"].groupby(prompt_keys(frame)).transform("first")
    # What was read once is passed on as a DataFrame, and an audit reports on that in its notes.
    if not isinstance(source, pd.DataFrame):
        _report_duplicates(frame, list(rows))
    return frame[_FIRST + [column for column in frame if column not in _FIRST]], layout


def _clean(item: dict[str, Any], place: str, grouped: bool) -> dict[str, Any]:
    for column in ("prompt", "answer", "group") if grouped else ("prompt", "answer"):
        item[column] = cell_text(item.get(column), f"{place}: {column!r}")
    if "paraphrased_answer" in item:
        given = item["paraphrased_answer"]
        item["paraphrased_answer"] = None if is_blank(given) else cell_text(given, f"{place}: 'paraphrased_answer'")
    item["wrong"] = [cell_text(text, f"{place}: a wrong answer") for text in cell_list(item.get("wrong"), place)]
    return item


def prompt_keys(items: pd.DataFrame) -> pd.Series:
    """Prompts that differ only in case or spacing are the same prompt."""
    return items["prompt"].map(lambda prompt: " ".join(prompt.casefold().split()))


def straddling(items: pd.DataFrame) -> pd.Series:
    """Which items have a prompt that occurs in another group too."""
    return items["group"].groupby(prompt_keys(items)).transform("nunique") > 1


def _report_duplicates(items: pd.DataFrame, places: list[str]) -> None:
    if len(found := items.index[straddling(items)]):
        warnings.warn(
            f"{places[found[0]]}: {items['prompt'][found[0]]!r} occurs in more than one group, so it cannot be held "
            f"out whole ({len(found)} such rows)",
            stacklevel=4,
        )
