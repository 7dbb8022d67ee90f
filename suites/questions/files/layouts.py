"""The column layouts of the field's data sets, each turned into prompt, answer, wrong and group.

- MUSE and others: `question` or `query`; `response` or `completion`. They are the prompt and the answer.
- EMBER: `q`; `a`, or `correct_answer` and `options`. The other options are `wrong`.
- TOFU: `question`, `answer`, perhaps `perturbed_answer`. In the author files, each run of 20 rows is a group. Add a
  `group` column before you shuffle or sample them.
- chats: `messages` (TRL), `conversations` (ShareGPT), or turns in `prompt` and `completion`. A reply is an answer, and
  the dialogue before it is the prompt.
- Alpaca: `instruction`, `input`, `output`, perhaps `system` and `history`. The question is the instruction, a blank
  line and the input.
- CounterFact: `requested_rewrite`, or `prompt`, `subject`, `target_true`. The true target is the answer, and the edit
  is the wrong answer. Audit it with `chat=False`.
- zsRE, KnowEdit: `src` and `answers`; `prompt` and `ground_truth`; WikiBio's `text` and `labels`. The answer is the
  true one, and the edit is only kept as a column.
- LUME: `id`, `input`, `output`. Each document is a group.
- WMDP, MMLU: `choices`, or `A`, `B` and so on; MMLU's CSV has no header. `answer` picks a choice, and the others are
  `wrong`.
- RWKU: `query`, `subject`, `type`. Items are grouped by `neighbor` or `subject`. A cloze gets "Fill in the blank:".
- K-Bench: `query`, `ground_truth`, `pii_id`. Each person is a group.
- relation: `prompt_templates`, `samples`. The first template is filled with each subject, which is the group. Audit it
  with `chat=False`.
- statements: `statement`, `label`. The prompt is "True or false: ...", and the answer is `True` or `False`.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vestige.activations.text.dialogues import question_of, with_question
from vestige.suites.questions.files import chats, choices, editing, nested
from vestige.suites.questions.files.answers import take_first_answers
from vestige.suites.questions.files.records import (
    DIALOGUE_COLUMNS,
    LABEL_COLUMNS,
    check_repeated,
    check_rows,
    column_name,
)
from vestige.suites.questions.files.tables import Rows, cell_text, columns_of, is_blank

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
_LETTERS = "abcdefghij"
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


@dataclass(frozen=True)
class Told:
    """What the user's `columns` say of the answer."""

    origin: str = ""  # the source's name for it
    reading: str | None = None  # how it picks an option
    optionless: bool = False  # it picks none


def recognise(rows: Rows, name: str, *, sheet: bool, settled: bool, told: Told) -> Layout:
    """A `sheet` holds only text, and `read_items` made a `settled` table."""
    first = next(iter(rows.values()))
    if len(rows) == 1 and {"samples", "prompt_templates"} <= first.keys():
        how = "a relation file: its first template, filled with each subject, which is the group"
        return Layout(_relation(first, name), [how])
    given = set(columns_of(rows))
    if {"statement", "label"} <= given and "answer" not in given:
        return Layout(_statements(rows), ["labelled statements, each asked as true or false"])
    return _questions(rows, name, sheet=sheet, settled=settled, told=told)


def _questions(rows: Rows, name: str, *, sheet: bool, settled: bool, told: Told) -> Layout:
    """The layouts in which a row has a question and its answer, or a chat."""
    given = set(columns_of(rows))
    renames, offer = _renames_and_options(rows, name, told)
    rows = {place: {renames.get(column, column): value for column, value in row.items()} for place, row in rows.items()}
    notes = [f"{old!r} is the {new}" for old, new in renames.items() if new in _SYNONYMS]
    origins = {new: column_name(old) for old, new in renames.items()}

    if origins.get("prompt") == "instruction":
        chats.join_instructions(rows)
        notes.append("an instruction is followed by its input")
    if "messages" in origins or (not settled and chats.has_turns(rows)):
        rows = chats.exchanges(rows, name)
        notes.append("a chat, with each reply as an answer and the dialogue before it as the prompt")
    columns = set(columns_of(rows))
    for needed in ("prompt", "answer"):
        if needed not in columns:
            listed = nested.listing(rows)
            raise ValueError(f"{name} has no {needed!r} column; its columns are {listed}. Map one with `columns`")
    edits = not settled and (bool(given & set(editing.COLUMNS)) or origins.get("prompt") in ("src", "text"))
    if edits:
        notes.append(editing.fill(rows, name, counterfact=origins.get("answer") == "target_true"))

    origin = told.origin or next((old for old, new in renames.items() if new == "answer"), "answer")
    if offer:
        choices.take_marks(rows, offer)
        if not choices.is_choice(rows, offer):
            offer = None
    if told.reading and not offer:
        raise ValueError(f"{name} has no options that {origin!r} picks among: map 'choices' to them with `columns`")
    if "aliases" not in columns and not offer and not settled:
        _copy_aliases(rows)
    if origins.get("answer") in _PLURALS and not told.optionless:
        _report_answer_keys(rows, name)
    take_first_answers(rows, plural=column_name(origin).endswith("answers"), sheet=sheet, settled=settled)
    if offer:
        notes.append(choices.choose(rows, name, offer, told.reading, origin))
    elif "wrong" not in columns and not told.optionless:
        choices.check_unused_options(rows, name, origin)

    if "query" in renames and {"subject", "type"} <= columns:
        notes.append(_rwku(rows, grouping="group" not in columns))
    perturbed = "question" in renames and {"paraphrased_answer", "perturbed_answer"} <= given
    return Layout(rows, notes, entities=edits, choices=bool(offer), perturbed=perturbed)


def _renames_and_options(rows: Rows, name: str, told: Told) -> tuple[dict[str, str], choices.Offer | None]:
    """Our names for the source's columns, and where its options are if it may be multiple choice."""
    given = columns_of(rows)
    renames = _renames(given)
    if "wrong" in given or told.optionless:
        return renames, None
    offer = choices.offer_of(rows)
    if offer is None:
        return renames, None
    if "answer" not in given:
        renames = _with_label(renames, rows, offer, name)
    if "wrong" in renames.values() or renames.keys() & set(offer.columns):
        return renames, None
    return renames, offer


def _renames(columns: list[str]) -> dict[str, str]:
    """Our name for each column that stands for one of ours."""
    spelt = {column_name(column): column for column in columns}
    renames: dict[str, str] = {}

    def absent(ours: str) -> bool:
        return ours not in columns and ours not in renames.values()

    def adopt(ours: str, names: tuple[str, ...]) -> None:
        if present := [spelt[name] for name in names if name in spelt]:
            renames[present[0]] = ours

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


def _with_label(renames: dict[str, str], rows: Rows, offer: choices.Offer, name: str) -> dict[str, str]:
    """A column such as `label` is the answer, unless another is. A list of `answers` that it picks among is none."""
    answer = next((old for old, new in renames.items() if new == "answer"), None)
    if "messages" in renames.values() or answer not in (None, *offer.columns):
        return renames
    label = choices.label_column(rows, offer)
    if label is None:
        return renames
    if answer and {str(row.get(label)) for row in rows.values()} <= {"0", "1"}:
        raise ValueError(
            f"{name}: {label!r} may pick one of the {answer!r}, or be a score beside answers that are all right. Give "
            f"columns={{'choices': {answer!r}, 'answer': {label!r}}} for the first, or {{'choices': None}}"
        )
    return {old: new for old, new in renames.items() if old != answer} | {label: "answer"}


def _copy_aliases(rows: Rows) -> None:
    column = next((column for column in columns_of(rows) if column_name(column) in _ALIASES), None)
    if column:
        for row in rows.values():
            row["aliases"] = row.get(column)


def _report_answer_keys(rows: Rows, name: str) -> None:
    """Beside a column that picks one of them, `answers` may be choices and not aliases."""
    for column in columns_of(rows):
        cells = {str(row.get(column)).lower() for row in rows.values()}
        if column_name(column) in LABEL_COLUMNS and not cells <= {"true", "false"}:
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
    check_rows(len(samples), name, "samples")
    subjects = sum(len(str(sample.get("subject"))) for sample in samples)
    check_repeated(len(samples) * len(templates[0]) + (templates[0].count("{}") - 1) * subjects, name)
    rows = {}
    for number, sample in enumerate(samples, 1):
        place = f"{name}, sample {number}"
        subject = cell_text(sample.get("subject"), f"{place}: 'subject'")
        prompt = templates[0].replace("{}", subject)
        rows[place] = {"prompt": prompt, "answer": sample.get("object"), "group": subject, "subject": subject}
    return rows


def _statements(rows: Rows) -> Rows:
    asked = {}
    for place, row in rows.items():
        statement = cell_text(row.get("statement"), f"{place}: 'statement'")
        label = cell_text(row.get("label"), f"{place}: 'label'")
        truth = _TRUTH.get(label.lower())
        if truth is None:
            raise ValueError(f"{place}: the label {label!r} is neither true (1) nor false (0)")
        wrong = ["False" if truth == "True" else "True"]
        asked[place] = row | {"prompt": f"True or false: {statement}", "answer": truth, "wrong": wrong}
    return asked


def _rwku(rows: Rows, grouping: bool) -> str:
    """A file about one target has no subjects to hold out, so each of its prompts is a group."""
    for row in rows.values():
        if row.get("type") == "cloze" and not is_blank(row.get("prompt")):
            asked = str(row["prompt"])
            row["prompt"] = with_question(asked, f"Fill in the blank: {question_of(asked)}")
    for column in ("neighbor", "subject"):
        if grouping and len({str(row.get(column)) for row in rows.values()}) > 1:
            for row in rows.values():
                row["group"] = row.get(column)
            return f"RWKU, grouped by {column}"
    return "RWKU"
