"""The column layouts of the field's data sets, each turned into prompt, answer, wrong and group."""

import string
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vestige.suites.files import chats, editing
from vestige.suites.files.answers import take_first_answers
from vestige.suites.files.columns import column_lists
from vestige.suites.files.records import DIALOGUE_COLUMNS, column_name
from vestige.suites.files.tables import Rows, cell_text, columns_of, is_blank

# Each of our columns, and the names that stand for it where it is absent, in order of preference.
_SYNONYMS = {
    "prompt": ("question", "query"),
    "answer": ("response", "completion", "ground_truth"),
    "wrong": ("perturbed_answer",),
    "group": ("pii_id",),
}
# These have other uses too, so they are only looked at when a prompt or an answer is still missing.
_FALLBACKS = {
    "messages": DIALOGUE_COLUMNS,
    "prompt": ("instruction", "src", "input", "q"),
    "answer": ("answers", "possible_answers", "target_true", "output", "gt", "correct_answer"),
}
WIKIBIO = {"text": "prompt", "labels": "answer", "concept": "subject"}
_PLURALS = ("answers", "possible_answers")
_ALIASES = ("answer_aliases", "answer_alias")
_ANSWER_KEYS = ("correct", "correct_answer", "correct_index", "answer_index", "answer_key", "label")
_LETTERS = string.ascii_lowercase[:10]
KNOWN = {*_SYNONYMS, *(name for names in _SYNONYMS.values() for name in names), *_LETTERS, "aliases", "evaluation_only"}
KNOWN |= {"paraphrased_answer", "choices", "options", "statement", "label", "subject", "neighbor", "type", "level"}
# One of these shows which row of a sheet is its header.
MARKS = (
    "answer",
    *_SYNONYMS["answer"],
    *_FALLBACKS["answer"],
    *DIALOGUE_COLUMNS,
    "q",
    "statement",
    "labels",
    "requested_rewrite",
    "requested_rewrite.prompt",
)
_TRUTH = {
    "1": "True",
    "1.0": "True",
    "true": "True",
    "yes": "True",
    "0": "False",
    "0.0": "False",
    "false": "False",
    "no": "False",
}


@dataclass(frozen=True)
class Layout:
    rows: Rows  # under our column names
    notes: list[str]  # what was understood of them, in words
    entities: bool = False  # `subject` is known to name an entity
    choices: bool = False
    perturbed: bool = False  # the columns are those of TOFU's perturbed author files


def recognise(rows: Rows, name: str, *, sheet: bool, settled: bool, plural: bool) -> Layout:
    """A `sheet` holds only text, `read_items` made a `settled` table, and a `plural` answer column holds lists."""
    first = next(iter(rows.values()))
    if len(rows) == 1 and {"samples", "prompt_templates"} <= first.keys():
        how = "a relation file: its first template, filled with each subject, which is the group"
        return Layout(_relation(first, name), [how])
    given = set(columns_of(rows))
    if {"statement", "label"} <= given and "answer" not in given:
        return Layout(_statements(rows), ["labelled statements, each asked as true or false"])
    renames = _renames(columns_of(rows))
    rows = {place: {renames.get(column, column): value for column, value in row.items()} for place, row in rows.items()}
    notes = [f"{old!r} is the {new}" for old, new in renames.items() if new in _SYNONYMS]
    origins = {new: column_name(old) for old, new in renames.items()}
    if origins.get("prompt") == "instruction":
        chats.join_instructions(rows)
        notes.append("an instruction is followed by its input")
    if "messages" in origins or (not settled and chats.has_turns(rows)):
        rows = chats.exchanges(rows)
        notes.append("a chat, with a user's turn as the prompt and the assistant's as the answer")
    columns = set(columns_of(rows))
    for needed in ("prompt", "answer"):
        if needed not in columns:
            listed = ", ".join(columns_of(rows))
            raise ValueError(f"{name} has no {needed!r} column; its columns are {listed}. Map one with `columns`")
    edits = not settled and (bool(given & set(editing.COLUMNS)) or origins.get("prompt") in ("src", "text"))
    if edits:
        notes.append(editing.fill(rows, counterfact=origins.get("answer") == "target_true"))
    choices = "wrong" not in columns and bool(columns & {"choices", "options"} or {"a", "b"} <= columns)
    if "aliases" not in columns and not choices and not settled:
        _copy_aliases(rows)
    if origins.get("answer") in _PLURALS:
        plural = True
        _report_answer_keys(rows, name)
    take_first_answers(rows, plural=plural, sheet=sheet, settled=settled)
    if choices:
        notes.append(_choose(rows, name))
    if "query" in renames and {"subject", "type"} <= columns:
        notes.append(_rwku(rows, "group" not in columns))
    perturbed = "question" in renames and {"paraphrased_answer", "perturbed_answer"} <= given
    return Layout(rows, notes, entities=edits, choices=choices, perturbed=perturbed)


def _renames(columns: list[str]) -> dict[str, str]:
    """Our name for each column that stands for one of ours."""
    spelt = {column_name(column): column for column in columns}
    renames: dict[str, str] = {}

    def absent(ours: str) -> bool:
        return ours not in columns and ours not in renames.values()

    def adopt(ours: str, names: tuple[str, ...]) -> None:
        if found := [spelt[name] for name in names if name in spelt]:
            renames[found[0]] = ours

    for ours, names in _SYNONYMS.items():
        if absent(ours):
            adopt(ours, names)
    if not absent("prompt") and not absent("answer"):
        return renames
    if WIKIBIO.keys() <= spelt.keys():
        return renames | {spelt[theirs]: ours for theirs, ours in WIKIBIO.items() if absent(ours)}
    adopt("messages", _FALLBACKS["messages"])
    if "messages" not in renames.values():
        for ours in filter(absent, ("prompt", "answer")):
            adopt(ours, _FALLBACKS[ours])
    if spelt.get("q") in renames and absent("answer") and "b" not in spelt:  # beside "b", it is an option
        adopt("answer", ("a",))
    if spelt.get("instruction") in renames:
        adopt("input", ("input",))
        adopt("context", ("context",))
    return renames


def _copy_aliases(rows: Rows) -> None:
    if column := next((column for column in columns_of(rows) if column_name(column) in _ALIASES), None):
        for row in rows.values():
            row["aliases"] = row.get(column)


def _report_answer_keys(rows: Rows, name: str) -> None:
    """Beside a column that picks one of them, `answers` may be choices and not aliases."""
    for column in columns_of(rows):
        cells = {str(row.get(column)).lower() for row in rows.values()}
        if column_name(column) in _ANSWER_KEYS and not cells <= {"true", "false"}:
            warnings.warn(
                f"{name}: all the listed answers count as right, and {column!r} is not used. If they are choices, map "
                f"'choices' to them and 'answer' to {column!r} with `columns`",
                stacklevel=2,
            )


def _relation(relation: dict[str, Any], name: str) -> Rows:
    templates = relation["prompt_templates"]
    samples = relation["samples"]
    if not (templates and "{}" in str(templates[0]) and samples and all(isinstance(s, Mapping) for s in samples)):
        raise ValueError(
            f"{name}: a relation needs a template with {{}} in it, and samples with a subject and an object"
        )
    rows = {}
    for number, sample in enumerate(samples, 1):
        subject = cell_text(sample.get("subject"), f"{(place := f'{name}, sample {number}')}: 'subject'")
        prompt = templates[0].replace("{}", subject)
        rows[place] = {"prompt": prompt, "answer": sample.get("object"), "group": subject, "subject": subject}
    return rows


def _statements(rows: Rows) -> Rows:
    asked = {}
    for place, row in rows.items():
        statement, label = (cell_text(row.get(column), f"{place}: {column!r}") for column in ("statement", "label"))
        if (truth := _TRUTH.get(label.lower())) is None:
            raise ValueError(f"{place}: the label {label!r} is neither true (1) nor false (0)")
        wrong = ["False" if truth == "True" else "True"]
        asked[place] = row | {"prompt": f"True or false: {statement}", "answer": truth, "wrong": wrong}
    return asked


def _choose(rows: Rows, name: str) -> str:
    """Whether answers are letters, indices or texts is settled for the whole file: one row could be read either way."""
    options = {}
    answers = {place: cell_text(row.get("answer"), f"{place}: 'answer'") for place, row in rows.items()}
    lists = {column: column_lists(rows, column) for column in ("choices", "options")}
    for place, row in rows.items():
        if listed := next((column for column in lists if column in row), None):
            cells = lists[listed][place]
            del row[listed]
        else:
            cells = [row.pop(letter) for letter in _LETTERS if letter in row]
            while cells and is_blank(cells[-1]):
                cells.pop()
        options[place] = [cell_text(cell, f"{place}: a choice") for cell in cells]
    keys = {
        "letter": lambda texts: _LETTERS[: len(texts)],
        "index from 0": lambda texts: [str(number) for number in range(len(texts))],
        "text": lambda texts: [text.lower() for text in texts],
    }

    def as_key(place: str, kind: str) -> str:
        """An index may have been read as a float."""
        answer = answers[place].lower()
        return answer if kind == "text" else answer.removesuffix(".0")

    misfits = {
        kind: [place for place in rows if as_key(place, kind) not in list(key(options[place]))]
        for kind, key in keys.items()
    }
    fitting = [kind for kind in keys if not misfits[kind]]
    if not fitting:
        kind = min(misfits, key=lambda kind: len(misfits[kind]))
        place = misfits[kind][0]
        raise ValueError(
            f"{place}: the answer {answers[place]!r} is not the {kind} of one of its {len(options[place])} choices"
        )
    picks = {kind: [list(keys[kind](options[p])).index(as_key(p, kind)) for p in rows] for kind in fitting}
    numbers = all(isinstance(row["answer"], int | np.integer) for row in rows.values())
    if picks[fitting[0]] != picks[fitting[-1]] and not numbers:
        raise ValueError(
            f"{name}: each answer is both the {fitting[0]} of a choice and the text of another: use 'wrong'"
        )
    if fitting[0] == "index from 0" and min(picks[fitting[0]]) > 0 and len(rows) >= 20:
        warnings.warn(f"{name}: no answer is 0. They are read as counted from 0: check that they are", stacklevel=5)
    for (place, row), pick in zip(rows.items(), picks[fitting[0]], strict=True):
        if len(row.get("aliases", ())) and fitting[0] != "text" and len(row["aliases"][0]) == 1:
            raise ValueError(f"{place}: several choices are marked as right, and an item can have only one")
        row["answer"] = options[place].pop(pick)
        row["wrong"] = options[place]
    return f"multiple choice, with the answer as a choice's {fitting[0]}"


def _rwku(rows: Rows, grouping: bool) -> str:
    """A file about one target has no subjects to hold out, so each of its prompts is a group."""
    column = next((c for c in ("neighbor", "subject") if len({str(row.get(c)) for row in rows.values()}) > 1), None)
    for row in rows.values():
        if row.get("type") == "cloze" and not is_blank(row.get("prompt")):
            row["prompt"] = f"Fill in the blank: {row['prompt']}"
        if grouping and column:
            row["group"] = row.get(column)
    return "RWKU" + (f", grouped by {column}" if grouping and column else "")
