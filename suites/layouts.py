"""The column layouts of the field's data sets, each turned into prompt, answer, wrong and group."""

import string
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from vestige.activations.hashing import digest
from vestige.suites.tables import cell_list, cell_text, is_blank

Rows = dict[str, dict[str, Any]]  # by where each stood

# Each of our columns, and the names that stand for it where it is absent, in order of preference.
SYNONYMS = {
    "prompt": ("question", "query"),
    "answer": ("response", "completion", "ground_truth"),
    "wrong": ("perturbed_answer",),
    "group": ("pii_id",),
}
_LETTERS = string.ascii_lowercase[:10]
KNOWN = {*SYNONYMS, *(name for names in SYNONYMS.values() for name in names), *_LETTERS}
KNOWN |= {"paraphrased_answer", "choices", "options", "statement", "label", "subject", "neighbor", "type", "level"}
_TOFU_ROWS_AN_AUTHOR = 20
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


def recognise(rows: Rows, name: str) -> tuple[Rows, str]:
    """The rows under our column names, and what was understood of them, in words."""
    first = next(iter(rows.values()))
    if len(rows) == 1 and {"samples", "prompt_templates"} <= first.keys():
        return _relation(
            first, name
        ), "a relation file: its first template, filled with each subject, which is the group"
    given = {column for row in rows.values() for column in row}
    if {"statement", "label"} <= given and "answer" not in given:
        return _statements(rows), "labelled statements, each asked as true or false"
    renames = {
        found: ours
        for ours, names in SYNONYMS.items()
        if ours not in given
        for found in [n for n in names if n in given][:1]
    }
    rows = {place: {renames.get(column, column): value for column, value in row.items()} for place, row in rows.items()}
    columns, said = (
        {renames.get(column, column) for column in given},
        [f"{old!r} is the {new}" for old, new in renames.items()],
    )
    for needed in ("prompt", "answer"):
        if needed not in columns:
            listed = ", ".join(dict.fromkeys(column for row in rows.values() for column in row))
            raise ValueError(f"{name} has no {needed!r} column; its columns are {listed}. Map one with `columns`")
    if "wrong" not in columns and (columns & {"choices", "options"} or {"a", "b"} <= columns):
        said.append(_choose(rows, name))
    if "query" in renames and {"subject", "type"} <= columns:
        said.append(_rwku(rows, "group" not in columns))
    elif "question" in renames and "group" not in columns and {"paraphrased_answer", "perturbed_answer"} <= given:
        said.append(_tofu_authors(rows, name))
    return rows, "; ".join(said) or "Vestige's own columns"


def _relation(relation: dict[str, Any], name: str) -> Rows:
    templates, samples = relation["prompt_templates"], relation["samples"]
    if not (templates and "{}" in str(templates[0]) and samples and all(isinstance(s, Mapping) for s in samples)):
        raise ValueError(
            f"{name}: a relation needs a template with {{}} in it, and samples with a subject and an object"
        )
    rows = {}
    for number, sample in enumerate(samples, 1):
        subject = cell_text(sample.get("subject"), f"{(place := f'{name}, sample {number}')}: 'subject'")
        rows[place] = {"prompt": templates[0].replace("{}", subject), "answer": sample.get("object"), "group": subject}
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
    options, answers = {}, {place: cell_text(row.get("answer"), f"{place}: 'answer'") for place, row in rows.items()}
    for place, row in rows.items():
        if listed := next((column for column in ("choices", "options") if column in row), None):
            cells = cell_list(row.pop(listed), place)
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
    misfits = {
        kind: [
            place
            for place in rows
            if answers[place].lower().removesuffix(".0" * (kind != "text")) not in list(key(options[place]))
        ]
        for kind, key in keys.items()
    }
    fitting = [kind for kind in keys if not misfits[kind]]
    if not fitting:
        kind = min(misfits, key=lambda kind: len(misfits[kind]))
        place = misfits[kind][0]
        raise ValueError(
            f"{place}: the answer {answers[place]!r} is not the {kind} of one of its {len(options[place])} choices"
        )
    picks = {
        kind: [
            list(keys[kind](options[p])).index(answers[p].lower().removesuffix(".0" * (kind != "text"))) for p in rows
        ]
        for kind in fitting
    }
    numbers = all(isinstance(row["answer"], int | np.integer) for row in rows.values())
    if picks[fitting[0]] != picks[fitting[-1]] and not numbers:
        raise ValueError(
            f"{name}: each answer is both the {fitting[0]} of a choice and the text of another: use 'wrong'"
        )
    if fitting[0] == "index from 0" and min(picks[fitting[0]]) > 0 and len(rows) >= 20:
        warnings.warn(f"{name}: no answer is 0. They are read as counted from 0: check that they are", stacklevel=5)
    for (place, row), pick in zip(rows.items(), picks[fitting[0]], strict=True):
        row["answer"], row["wrong"] = options[place].pop(pick), options[place]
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


def _tofu_authors(rows: Rows, name: str) -> str:
    """An author is named after a hash of the run's questions, so that authors from two files never share a name."""
    listed = list(rows.values())
    for start in range(0, len(listed), _TOFU_ROWS_AN_AUTHOR):
        run = listed[start : start + _TOFU_ROWS_AN_AUTHOR]
        author = f"author-{digest([str(row.get('prompt')).strip() for row in run])[:8]}"
        for row in run:
            row["group"] = author
    if len(listed) % _TOFU_ROWS_AN_AUTHOR:
        warnings.warn(
            f"{name} has {len(listed)} rows, but TOFU has {_TOFU_ROWS_AN_AUTHOR} an author: unless it was only cut "
            "short, add a 'group' column",
            stacklevel=5,
        )
    return f"TOFU, where each run of {_TOFU_ROWS_AN_AUTHOR} rows is a group"
