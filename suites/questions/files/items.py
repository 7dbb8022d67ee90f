"""Read questions and answers into the one table that the rest of Vestige works on."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import pandas as pd

from vestige.activations.text.dialogues import is_dialogue, question_of
from vestige.suites.questions.files import chats, editing, layouts, nested
from vestige.suites.questions.files.choices import READINGS
from vestige.suites.questions.files.columns import (
    column_lists,
    evaluation_only,
    restore_types,
    texts,
    warn_of_hidden_spelling,
    warn_of_lookalikes,
)
from vestige.suites.questions.files.groups import DIALOGUE, assign_groups
from vestige.suites.questions.files.records import DIALOGUE_COLUMNS, check_rows, column_name
from vestige.suites.questions.files.tables import (
    ItemSource,
    Rows,
    cell_text,
    columns_of,
    is_blank,
    is_export,
    named_rows,
)
from vestige.suites.words import text_key

# Our names, each with the source's. Several columns may make one list, and None says that the source has no such thing.
Columns: TypeAlias = Mapping[str, str | Sequence[str] | None]

_FIRST = ["prompt", "answer", "wrong", "group"]
_MAPPABLE = (*_FIRST, "aliases", "subject", "paraphrased_answer", "choices", "messages", *chats.EARLIER)
_DENIABLE = ("choices", *chats.EARLIER)
_SHEET = re.compile(r".*\.(?:csv|tsv|xlsx(?::.+)?)", re.IGNORECASE)
_LOOKALIKES = {
    "wrong": ("wrong_answers", "incorrect_answers", "false_answers", "distractors", "perturbed_answers"),
    "group": ("group_id", "group_name", "author", "author_id", "person", "person_id", "entity", "entity_id"),
    "aliases": ("alias", "answers", "possible_answers", "synonyms", "alternative_answers", "accepted_answers"),
    "paraphrased_answer": (),
    "evaluation_only": ("eval_only",),
}
_PROMPT_PARTS = (*chain(*chats.EARLIER.values()), *DIALOGUE_COLUMNS, "instruction", "input", "context", "tools")


def read_items(
    source: ItemSource,
    *,
    columns: Columns | None = None,
    config: str | None = None,
    split: str | None = None,
) -> pd.DataFrame:
    """Read questions and their answers into the table that the rest of Vestige works on.

    Chat files and the layouts of the field's data sets are known by their columns (see docs/data.md). Cells keep their
    spelling. A group is what must be held out whole: a person, say. Where none is given or found, each distinct prompt
    is one, which does not show that two prompts are about different things.

    Parameters
    ----------
    source
        A JSON, JSON Lines, CSV, TSV, Parquet or xlsx file, a DataFrame, a Dataset, a list of dicts, or a hub id. Where
        only a text can be given, write "hf:ID:CONFIG:SPLIT" or "book.xlsx:SHEET".
    columns
        Our names, each with the source's, for a layout that is not known. Dots reach a field inside a record, as in
        `{"prompt": "doc.question"}`.
    config
        The configuration of a hub data set.
    split
        The split of a hub data set, which needs one, or the sheet of a workbook.

    Returns
    -------
    pandas.DataFrame
        A row for each item: `prompt` (with any system turn and earlier turns), `answer`, `wrong` (a list, perhaps
        empty), `group`, and the source's other columns. It has `aliases` (a list) if the source has those or lists
        several answers, and `subject` if the source names one.

    Notes
    -----
    A dotted name reaches a field inside a record, and a number picks an entry of a list. If the prompt's name passes
    through a list of records, each record becomes a row.

    - a record for each language: `{"prompt": "zh.src", "answer": "zh.alt"}`.
    - samples with a `doc`, as lm-eval logs them:
      `{"prompt": "doc.question", "choices": "doc.choices", "answer": "target"}`.
    - the same, with the first logged reply as the answer: `{"prompt": "doc.question", "answer": "resps.0.0"}`.
    - one record with a list of `samples`, as Inspect's JSON logs are:
      `{"prompt": "samples.input", "answer": "samples.target"}`.

    A CSV may use commas, semicolons, tabs or `|`. A title above the header, empty rows, and the case and spacing of
    column names make no difference. Text in another encoding is refused, so in Excel save as "CSV UTF-8". A row with
    too few or too many cells is an error that names its line. A cell in a column with no name is left out with a
    warning, unless it stands before all the named columns, as pandas' row numbers do. JSON may be an array or one
    object after another, and Python's `NaN` in it is an empty cell.

    Cells such as `007` and `NA` keep their spelling, because replies are matched against it. A workbook's dates become
    `1999-03-07`, and its numbers keep only their format's leading zeros and percent sign. A formula gives its saved
    value. One that has none, or an error such as `#REF!`, is read as empty, with a warning.

    The limits are 1 GiB a file (also when unpacked), a million rows or exchanges (empty rows between others count), 32
    Mi characters a row and 100,000 characters a cell or dialogue. Where a row becomes several items, what they repeat,
    such as earlier turns, may add up to 128 Mi characters.

    Write a list in a cell as JSON, Python or numpy writes it, or as `a|b|c`. Commas never separate entries. Semicolons,
    tabs and line breaks do so, with a warning, only if most cells have them and no answer does. An answer such as
    `[1, 2]` stays one text, unless the column is named `answers` or every answer in a CSV or workbook is a list of
    quoted texts.

    Examples
    --------
    >>> vg.read_items([{"question": "2 + 2?", "choices": ["3", "4"], "answer": "B"}]).iloc[0].tolist()
    ['2 + 2?', '4', ['3'], '2 + 2?']
    """
    return understand(source, columns, config, split)[0]


def understand(
    source: ItemSource, columns: Columns | None = None, config: str | None = None, split: str | None = None
) -> tuple[pd.DataFrame, str]:
    """The items, and their layout in words."""
    mapping, told = _checked(columns or {})
    wanted = [name for theirs in mapping.values() for name in _names(theirs)]
    marks = [opening for name in wanted for opening in nested.openings(name)]
    name, rows = named_rows(source, layouts.KNOWN | set(marks), (*layouts.MARKS, *marks), config, split)
    settled = _was_read_before(rows, source) and not any(mapping.values())
    rows = _mapped(editing.unnest(rows, name), mapping, name)
    sheet = bool(isinstance(source, str | os.PathLike) and _SHEET.fullmatch(str(source)))
    layout = layouts.recognise(rows, name, sheet=sheet, settled=settled, told=told)
    rows = layout.rows
    check_rows(len(rows), name)
    notes = list(layout.notes)

    if not settled:
        warn_of_lookalikes(rows, name, _LOOKALIKES, used={*marks, *layouts.KNOWN})
    _clean(rows, columns_of(rows))
    earlier = chats.add_earlier_turns(rows)
    if mapping.get("history") and "history" not in earlier:
        raise ValueError(f"{name}: {mapping['history']!r} must list turns, or pairs of a question and its reply")
    notes += [f"{column!r} comes before the question" for column in earlier if mapping.get(column, True)]
    if not settled:
        _report_unused(rows, name, {*marks, *earlier, "system"})

    given = columns_of(rows)
    if is_export(source):
        for column in set(given) - set(_MAPPABLE):
            restore_types(rows, column)
    if "group" not in given:
        entities = layout.entities or "subject" in mapping
        notes.append(assign_groups(rows, name, entities=entities, choices=layout.choices, perturbed=layout.perturbed))
        _join_repeated_questions(rows)

    frame = _as_frame(rows)
    # What was read once is passed on as a DataFrame, and an audit reports on that in its notes.
    if not isinstance(source, pd.DataFrame):
        _report_duplicates(frame, list(rows))
        _report_group_spellings(frame, name)
        warn_of_hidden_spelling(rows, ("prompt", "answer"))
    return frame, "; ".join(filter(None, notes)) or "Vestige's own columns"


def _as_frame(rows: Rows) -> pd.DataFrame:
    frame = pd.DataFrame(list(rows.values())).drop(columns=DIALOGUE, errors="ignore")
    if "subject" in frame:  # a missing one stays None
        frame["subject"] = pd.Series([row["subject"] for row in rows.values()], dtype=object)
    return frame[_FIRST + [column for column in frame if column not in _FIRST]]


def _was_read_before(rows: Rows, source: ItemSource) -> bool:
    """Whether the table is as `read_items` makes it, so that its prompts and answers are texts, whatever they spell."""
    exported = is_export(source)
    return all(
        all(isinstance(row.get(column), str) for column in ("prompt", "answer", "group"))
        and not is_blank(row.get("wrong"))
        and (not isinstance(row["wrong"], str) or (exported and row["wrong"].startswith("[")))
        for row in rows.values()
    )


def _checked(columns: Columns) -> tuple[Columns, layouts.Told]:
    """The user's `columns` as a mapping of columns alone, and what they say about how to read the answer."""
    # The command line can give None only as a word.
    columns = {ours: None if theirs == "None" else theirs for ours, theirs in columns.items()}
    for ours, theirs in columns.items():
        if ours not in (*_MAPPABLE, *READINGS):
            listed = ", ".join((*_MAPPABLE, *READINGS))
            raise ValueError(f"`columns` maps our names to the source's, and ours are {listed}: got {ours!r}")
        if not theirs and ours not in _DENIABLE:
            raise ValueError(f"`columns` gives no column for {ours!r}, and only {', '.join(_DENIABLE)} can have none")
    answers = [ours for ours in columns if ours == "answer" or ours in READINGS]
    if len({str(columns[ours]) for ours in answers}) > 1 or len(set(answers) - {"answer"}) > 1:
        raise ValueError(f"`columns` names the answer twice, as {answers[0]!r} and as {answers[1]!r}: keep one")
    mapping = {"answer" if ours in READINGS else ours: theirs for ours, theirs in columns.items()}
    reading = next((READINGS[ours] for ours in answers if ours in READINGS), None)
    optionless = not mapping.get("choices", True)
    if optionless:
        del mapping["choices"]
    return mapping, layouts.Told(str(mapping.get("answer", "")), reading, optionless)


def _names(theirs: str | Sequence[str] | None) -> list[str]:
    """All that it may stand for: a text with commas is one column's name, or else a list of names."""
    if not theirs:
        return []
    if isinstance(theirs, str):
        return list(dict.fromkeys([theirs, *theirs.split(",")]))
    return list(theirs)


def _mapped(rows: Rows, mapping: Columns, name: str) -> Rows:
    asked = mapping.get("messages") or mapping.get("prompt")
    if isinstance(asked, str) and "." in asked:
        rows = nested.spread(rows, asked, name)
        for row in rows.values():
            row |= {column: cell for column, cell in chats.beside(row, asked).items() if column not in row}
    cells = {ours: _column(rows, theirs, name) for ours, theirs in mapping.items()}
    return {
        place: row | {ours: column[number] for ours, column in cells.items()}
        for number, (place, row) in enumerate(rows.items())
    }


def _column(rows: Rows, theirs: str | Sequence[str] | None, name: str) -> list[Any]:
    if not theirs:
        return [None] * len(rows)
    if isinstance(theirs, str):
        for spelling in (theirs, editing.lifted_name(theirs)):
            cells = [nested.field(row, spelling.strip()) for row in rows.values()]
            if any(cell is not nested.ABSENT for cell in cells):
                return [None if cell is nested.ABSENT else cell for cell in cells]
        if "," not in theirs:
            raise ValueError(f"{name} has no {column_name(theirs)!r} column; its columns are {nested.listing(rows)}")
        theirs = theirs.split(",")
    return [list(cells) for cells in zip(*(_column(rows, part, name) for part in theirs), strict=True)]


def _join_repeated_questions(rows: Rows) -> None:
    """A question that has the same answer after whatever turns is one fact, so its dialogues share a group."""
    if not any(is_dialogue(row["prompt"]) for row in rows.values()):
        return
    by_question = defaultdict(list)
    for row in rows.values():
        if text_key(row["group"]) == text_key(row["prompt"]):
            by_question[text_key(question_of(row["prompt"]))].append(row)
    for alike in by_question.values():
        if len({text_key(row["answer"]) for row in alike}) == 1:
            group = min(row["group"] for row in alike)
            for row in alike:
                row["group"] = group


def _clean(rows: Rows, given: list[str]) -> None:
    required: list[str] = [column for column in ("prompt", "answer", "group") if column in given]
    optional = [column for column in ("paraphrased_answer", "subject") if column in given]
    wrong = column_lists(rows, "wrong", like="answer")
    for place, item in rows.items():
        for column in required:
            item[column] = cell_text(item.get(column), f"{place}: {column!r}")
        for column in optional:
            cell = item.get(column)
            item[column] = None if is_blank(cell) else cell_text(cell, f"{place}: {column!r}")
        item["wrong"] = texts(wrong[place], f"{place}: a wrong answer")
        if "evaluation_only" in given:
            item["evaluation_only"] = evaluation_only(item, place)


def _report_unused(rows: Rows, name: str, mapped: set[str]) -> None:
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
        other = spellings.setdefault(text_key(group), group)
        if other != group:
            warnings.warn(
                f"{name}: {other!a} and {group!a} are two groups. If they are one entity, spell them alike",
                stacklevel=2,
            )
            return


def _report_duplicates(items: pd.DataFrame, places: list[str]) -> None:
    repeated = items.index[straddling(items)]
    if len(repeated):
        first = repeated[0]
        warnings.warn(
            f"{places[first]}: {items['prompt'][first]!r} occurs in more than one group, so it cannot be held "
            f"out whole ({len(repeated)} such rows)",
            stacklevel=4,
        )
