"""Read questions and answers into the one table that the rest of Vestige works on."""

import os
import re
import warnings
from collections.abc import Mapping

import pandas as pd

from vestige.suites.files import editing, layouts
from vestige.suites.files.columns import (
    column_lists,
    evaluation_only,
    restore_types,
    texts,
    warn_of_hidden_spelling,
    warn_of_lookalikes,
)
from vestige.suites.files.groups import DIALOGUE, assign_groups, text_key
from vestige.suites.files.records import check_rows, column_name
from vestige.suites.files.tables import ItemSource, Rows, cell_text, columns_of, is_blank, is_export, named_rows

_FIRST = ["prompt", "answer", "wrong", "group"]
_MAPPABLE = (*_FIRST, "aliases", "subject", "paraphrased_answer", "choices", "messages")
_SHEET = re.compile(r".*\.(?:csv|tsv|xlsx(?::.+)?)", re.IGNORECASE)
_LOOKALIKES = {
    "wrong": ("wrong_answers", "incorrect_answers", "false_answers", "distractors", "perturbed_answers"),
    "group": ("group_id", "group_name", "author", "author_id", "person", "person_id", "entity", "entity_id"),
    "aliases": ("alias", "answers", "possible_answers", "synonyms", "alternative_answers", "accepted_answers"),
    "paraphrased_answer": (),
    "evaluation_only": ("eval_only",),
}
_PROMPT_PARTS = ("system", "system_prompt", "history", "instruction", "input", "context")


def read_items(
    source: ItemSource,
    *,
    columns: Mapping[str, str] | None = None,
    config: str | None = None,
    split: str | None = None,
) -> pd.DataFrame:
    """Read items from a JSON, JSON Lines, CSV, TSV, Parquet or xlsx file, a table in memory, or a hub data set.

    The result has `prompt`, `answer`, `wrong` (a list, perhaps empty), `group`, and the source's other columns.
    It has `aliases` (a list) if the source has those or lists several answers, and `subject` if the source names one.
    A group is what must be held out whole: a person, say. Where none is given or found, each distinct prompt is one.
    Chat files and the layouts of the field's data sets are known (see docs/data.md); for any other, `columns` maps our
    names to the source's. A hub id needs a `split`, and perhaps a `config`; for a workbook, `split` is the sheet.
    Where only a text can be given, write "hf:ID:CONFIG:SPLIT" or "book.xlsx:SHEET".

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
    name, rows = named_rows(
        source, layouts.KNOWN | set(mapping.values()), (*layouts.MARKS, *mapping.values()), config, split
    )
    settled = _was_read_before(rows, source) and not mapping
    rows = _mapped(editing.unnest(rows), mapping, name)
    sheet = bool(isinstance(source, str | os.PathLike) and _SHEET.fullmatch(str(source)))
    plural = mapping.get("answer", "").endswith("answers")
    layout = layouts.recognise(rows, name, sheet=sheet, settled=settled, plural=plural)
    rows = layout.rows
    check_rows(len(rows), name)
    notes = list(layout.notes)
    if not settled:
        _report_unused(rows, name, set(mapping.values()))
    given = columns_of(rows)
    _clean(rows, given)
    if is_export(source):
        for column in set(given) - set(_MAPPABLE):
            restore_types(rows, column)
    if "group" not in given:
        entities = layout.entities or "subject" in mapping
        notes.append(assign_groups(rows, name, entities=entities, choices=layout.choices, perturbed=layout.perturbed))
    frame = pd.DataFrame(list(rows.values())).drop(columns=DIALOGUE, errors="ignore")
    if "subject" in given:
        frame["subject"] = pd.Series([row["subject"] for row in rows.values()], dtype=object)
    # What was read once is passed on as a DataFrame, and an audit reports on that in its notes.
    if not isinstance(source, pd.DataFrame):
        _report_duplicates(frame, list(rows))
        _report_group_spellings(frame, name)
        warn_of_hidden_spelling(rows, ("prompt", "answer"))
    ordered = frame[_FIRST + [column for column in frame if column not in _FIRST]]
    return ordered, "; ".join(filter(None, notes)) or "Vestige's own columns"


def _was_read_before(rows: Rows, source: ItemSource) -> bool:
    """Whether the table is as `read_items` makes it, so that its prompts and answers are texts, whatever they spell."""
    exported = is_export(source)
    return all(
        all(isinstance(row.get(column), str) for column in ("prompt", "answer", "group"))
        and not is_blank(row.get("wrong"))
        and (not isinstance(row["wrong"], str) or (exported and row["wrong"].startswith("[")))
        for row in rows.values()
    )


def _mapped(rows: Rows, mapping: Mapping[str, str], name: str) -> Rows:
    given = columns_of(rows)
    for theirs in mapping.values():
        if theirs not in given:
            raise ValueError(f"{name} has no {theirs!r} column; its columns are {', '.join(given)}")
    return {place: row | {ours: row.get(theirs) for ours, theirs in mapping.items()} for place, row in rows.items()}


def _clean(rows: Rows, given: list[str]) -> None:
    required: list[str] = [column for column in ("prompt", "answer", "group") if column in given]
    optional = [column for column in ("paraphrased_answer", "subject") if column in given]
    wrong = column_lists(rows, "wrong", like="answer")
    for place, item in rows.items():
        for column in required:
            item[column] = cell_text(item.get(column), f"{place}: {column!r}")
        for column in optional:
            item[column] = None if is_blank(item.get(column)) else cell_text(item[column], f"{place}: {column!r}")
        item["wrong"] = texts(wrong[place], f"{place}: a wrong answer")
        if "evaluation_only" in given:
            item["evaluation_only"] = evaluation_only(item, place)


def _report_unused(rows: Rows, name: str, mapped: set[str]) -> None:
    warn_of_lookalikes(rows, name, _LOOKALIKES, used=mapped | layouts.KNOWN)
    for column in columns_of(rows):
        if column_name(column) not in _PROMPT_PARTS or column in mapped:
            continue
        if any(not is_blank(row.get(column)) and str(row[column]) != "[]" for row in rows.values()):
            warnings.warn(
                f"{name}: {column!r} is kept as a column, but is not part of the prompt. If the model was tuned with "
                "it, add it to the prompt or to the chat template",
                stacklevel=2,
            )


def prompt_keys(items: pd.DataFrame) -> pd.Series:
    """Prompts that differ only in case or spacing are the same prompt."""
    return items["prompt"].map(text_key)


def straddling(items: pd.DataFrame) -> pd.Series:
    """Which items have a prompt that occurs in another group too."""
    return items["group"].groupby(prompt_keys(items)).transform("nunique") > 1


def _report_group_spellings(items: pd.DataFrame, name: str) -> None:
    spellings: dict[str, str] = {}
    for group in items["group"].unique():
        if (other := spellings.setdefault(text_key(group), group)) != group:
            warnings.warn(
                f"{name}: {other!a} and {group!a} are two groups. If they are one entity, spell them alike",
                stacklevel=2,
            )
            return


def _report_duplicates(items: pd.DataFrame, places: list[str]) -> None:
    if len(found := items.index[straddling(items)]):
        warnings.warn(
            f"{places[found[0]]}: {items['prompt'][found[0]]!r} occurs in more than one group, so it cannot be held "
            f"out whole ({len(found)} such rows)",
            stacklevel=4,
        )
