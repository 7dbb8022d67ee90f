"""Multiple choice: find a file's options, and the one that each row's label picks.

- the options: a list in `choices`, `options`, `endings`, `candidates` or `answers`; a record of texts with their
  labels, as in ARC and MedQA; or columns such as `A`, `choice0`, `option_1`, `answerA`, `sol1` and `opa`.
- the right one: `answer`, or else a column such as `label`, `answerKey`, `gold` or `correct`. It holds a letter, an
  index, the option's own label or its text; `answer` may also hold marks such as `[0, 1, 0]`.

The other options are `wrong`. They are shown in the prompt only with `mode="multiple_choice"`.

One reading must fit the whole file. Indices count from 0 if some label is 0 or the columns start at `choice0`, and from
1 if some label reaches the last option. Otherwise an error asks you to choose. Up to three rows with a list of
`choices` are read from 0, with a warning.

- the labels count from 1, or from 0: `{"answer_from_1": "label"}` or `{"answer_from_0": "label"}`.
- they are letters, or the options' texts: `{"answer_letter": "label"}` or `{"answer_text": "label"}`.
- the options are in other columns: `{"choices": "first,second,third"}`.
- the answers pick no option: `{"choices": None}`.
"""

import re
import string
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vestige.suites.questions.files import nested
from vestige.suites.questions.files.columns import column_lists
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import LABEL_COLUMNS, column_name
from vestige.suites.questions.files.tables import Rows, cell_text, columns_of, first_column, is_blank, spellings_of

# The names in `columns` that say how an answer picks its option, where a file leaves that open.
READINGS = {
    "answer_letter": "letter",
    "answer_from_0": "index from 0",
    "answer_from_1": "index from 1",
    "answer_text": "text",
}
_LISTS = ("choices", "options")
_OTHER_LISTS = ("endings", "candidates", "alternatives", "answer_choices", "answer_options")
_ANSWER_LISTS = ("answers", "possible_answers")  # options if a label picks among them, and otherwise aliases
_STEMS = ("", "choice", "choices", "option", "options", "opt", "op", "ending", "candidate", "alternative")
_ANSWER_STEMS = ("answer", "answers", "ans", "mc_answer", "sol", "solution")
_NOT_OPTIONS = re.compile(r"wrong|alias|paraphras|rephrase|history|resps|arguments|^answer$")
_LETTERS = string.ascii_lowercase
_NUMBERED = re.compile(r"(.*?)[_.]?([0-9]+|[a-z])")
_LABEL = re.compile(r"(?:(?:option|choice|answer)[ _]?)?[(\[]?([a-z]|[0-9]{1,4})(?:\.0)?[.):\]]?")
_PREFIX = re.compile(r"\(?([A-Za-z])[.):]\s*(?=\S)")
_MARKS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_FEW = 3  # rows, which are too few to show from where their labels count


@dataclass(frozen=True)
class Offer:
    """Where a file keeps its options: in one column of lists, or in a column for each."""

    columns: tuple[str, ...]
    sure: bool = True  # if not, they are options only where the answers are labels

    @property
    def name(self) -> str:
        return ",".join(self.columns)


@dataclass(frozen=True)
class _Options:
    texts: list[str]
    labels: list[str]  # the file's own, if it gives each option one


def offer_of(rows: Rows) -> Offer | None:
    """The options that are known by their columns' names."""
    if listed := first_column(rows, _LISTS):
        return Offer((listed,))
    families = _families(list(spellings_of(rows).values()))
    for stem in (*_STEMS, *_ANSWER_STEMS):
        if stem in families:
            return Offer(families[stem], sure=not stem and column_name(families[stem][0]) == "a")
    if listed := first_column(rows, (*_OTHER_LISTS, *_ANSWER_LISTS)):
        return Offer((listed,), sure=False)
    return None


def label_column(rows: Rows, offer: Offer) -> str | None:
    """The column that picks among the options, in a file that has no answer."""
    spelt = spellings_of(rows)
    named = [spelt[name] for name in LABEL_COLUMNS if name in spelt]
    return next((column for column in named if _mostly_picks(rows, offer, column)), None)


def is_choice(rows: Rows, offer: Offer) -> bool:
    if offer.sure:
        return True
    spelt_out = all(
        str(row.get("answer")).strip().lower() in [str(cell).strip().lower() for cell in _cells(row, offer)]
        for row in rows.values()
    )
    if spelt_out:
        stem = column_name(offer.columns[0])
        numbered = _NUMBERED.fullmatch(stem)
        if numbered and len(offer.columns) > 1:
            stem = numbered[1]
        return stem not in (*_ANSWER_STEMS, *_ANSWER_LISTS)
    return _mostly_picks(rows, offer, "answer")


def choose(rows: Rows, name: str, offer: Offer, reading: str | None, origin: str) -> str:
    """Put each row's option in `answer` and the others in `wrong`. `origin` is the source's name for the answer.

    Whether answers are letters, indices or texts is settled for the whole file: one row could be read either way.
    """
    options = _options(rows, offer)
    answers = {place: cell_text(row.get("answer"), f"{place}: 'answer'").lower() for place, row in rows.items()}
    kinds = [reading] if reading else ["label", *READINGS.values()]
    picks = {kind: [_pick(answers[place], options[place], kind) for place in rows] for kind in kinds}
    fitting = [kind for kind in kinds if None not in picks[kind]]
    if not fitting:
        kind = min(kinds, key=lambda kind: (picks[kind].count(None), kind == "label"))
        place = list(rows)[picks[kind].index(None)]
        raise ValueError(
            f"{place}: the answer {str(rows[place]['answer'])!r} is not the {kind} of one of its "
            f"{len(options[place].texts)} choices"
        )
    kind = _settled(rows, name, offer, {kind: picks[kind] for kind in fitting}, origin)
    for (place, row), pick in zip(rows.items(), picks[kind], strict=True):
        if len(row.get("aliases", ())) and kind != "text" and len(row["aliases"][0]) == 1:
            raise ValueError(f"{place}: several choices are marked as right, and an item can have only one")
        for column in offer.columns:
            row.pop(column, None)
        row["wrong"] = options[place].texts
        row["answer"] = row["wrong"].pop(pick)
    return f"multiple choice, with the answer as a choice's {kind}"


def take_marks(rows: Rows, offer: Offer) -> None:
    """An answer such as [0, 1, 0] marks each option as right or wrong. It becomes the right ones' letters."""
    marks = {place: literal(row.get("answer")) for place, row in rows.items()}
    for place, row_marks in marks.items():
        marked = isinstance(row_marks, list) and all(str(mark).lower() in _MARKS for mark in row_marks)
        if not marked or not 1 < len(row_marks) == len(_cells(rows[place], offer)) <= len(_LETTERS):
            return
    for place, row_marks in marks.items():
        rows[place]["answer"] = [_LETTERS[number] for number, mark in enumerate(row_marks) if _MARKS[str(mark).lower()]]


def check_unused_options(rows: Rows, name: str, origin: str) -> None:
    """Where every answer could be a label of what other columns list, only the user can say whether it is one."""
    if not all(_as_label(row.get("answer")) for row in rows.values()):
        return
    flat = {place: dict(nested.fields(row)) | {"answer": row["answer"]} for place, row in rows.items()}
    for offer in _possible_offers(flat):
        if not _picks_among(flat, offer, "answer"):
            continue
        message = (
            f"{name}: each answer could be the label of an option in {offer.name!r}. If so, add 'choices': "
            f"{offer.name!r} to `columns`; if the answers stand as they are, add 'choices': None"
        )
        last = column_name(offer.columns[0]).rpartition(".")[2]
        if origin != "answer" or last in (*_LISTS, *_OTHER_LISTS) or _letters_only(rows):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
        return


def _letters_only(rows: Rows) -> bool:
    return all(_as_label(row["answer"]).isalpha() for row in rows.values())


def _possible_offers(flat: Rows) -> Iterator[Offer]:
    columns = [column for column in columns_of(flat) if not _NOT_OPTIONS.search(column_name(column))]
    for column in columns:
        if all(isinstance(row.get(column), list) for row in flat.values()):
            yield Offer((column,))
    yield from map(Offer, _families(columns).values())


def _families(columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """By their common stem, the runs of columns that end in 0, 1, 2, or in 1, 2, 3, or in a, b, c."""
    members: dict[str, dict[str, str]] = defaultdict(dict)
    for column in columns:
        if numbered := _NUMBERED.fullmatch(column_name(column)):
            members[numbered[1]][numbered[2]] = column
    families = {}
    for stem, by_suffix in members.items():
        counts = [list(map(str, range(first, first + len(by_suffix)))) for first in (0, 1)]
        for suffixes in (list(_LETTERS), *counts):
            length = next((n for n, suffix in enumerate(suffixes) if suffix not in by_suffix), len(suffixes))
            if length > 1 and stem not in families:
                families[stem] = tuple(by_suffix[suffix] for suffix in suffixes[:length])
    return families


def _cells(row: Mapping[str, Any], offer: Offer) -> list[Any]:
    if len(offer.columns) > 1:
        return _filled([row.get(column) for column in offer.columns])
    held = literal(row.get(offer.columns[0]))
    if isinstance(held, str):
        return held.split("|")
    return [text for _, text in _labelled(held)] if isinstance(held, list | Mapping) else []


def _filled(cells: list[Any]) -> list[Any]:
    """A row may have fewer options than the file has room for."""
    while cells and is_blank(cells[-1]):
        cells = cells[:-1]
    return cells


def _labelled(held: list[Any] | Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """Each option's own label, if any, and its text. ARC has lists of both, and MedQA has a text under each label."""
    if isinstance(held, Mapping):
        if "text" not in held:
            return [(label, text) for label, text in held.items() if not is_blank(text)]
        texts = list(literal(held["text"]))
        labels = literal(held.get("label"))
        if not isinstance(labels, list) or len(labels) != len(texts):
            labels = [None] * len(texts)
        return list(zip(labels, texts, strict=True))
    return [_label_and_text(entry) for entry in _filled(held)]


def _label_and_text(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, Mapping):
        return entry.get("label", entry.get("key")), entry.get("text", entry.get("value", entry))
    return None, entry


def _options(rows: Rows, offer: Offer) -> dict[str, _Options]:
    if len(offer.columns) > 1:
        held = {place: _cells(row, offer) for place, row in rows.items()}
    else:
        held = {place: literal(row.get(offer.columns[0])) for place, row in rows.items()}
        listed = {place: row for place, row in rows.items() if not isinstance(held[place], Mapping)}
        held |= column_lists(listed, offer.columns[0])
    options = {}
    for place, cells in held.items():
        pairs = _labelled(cells)
        texts = [cell_text(text, f"{place}: a choice") for _, text in pairs]
        options[place] = _Options(texts, [str(label).lower() for label, _ in pairs if label is not None])
    if all(_have_letters(row.texts) for row in options.values()):
        return {place: _without_letters(row.texts) for place, row in options.items()}
    return options


def _without_letters(texts: list[str]) -> _Options:
    """Options that are written as "A) Oslo". An answer may be written so too, so that is each one's label."""
    return _Options([_PREFIX.sub("", text, count=1) for text in texts], [text.lower() for text in texts])


def _have_letters(texts: list[str]) -> bool:
    letters = [prefix[1].lower() if prefix else "" for prefix in map(_PREFIX.match, texts)]
    return len(texts) > 1 and letters == list(_LETTERS[: len(texts)])


def _as_label(answer: Any) -> str:
    """The letter or number in "B", "(b)", "option 2" or 2.0, or else nothing."""
    label = _LABEL.fullmatch(str(answer).strip().lower())
    return label[1] if label else ""


def _pick(answer: str, options: _Options, kind: str) -> int | None:
    count = len(options.texts)
    if kind == "text":
        keys = [text.lower() for text in options.texts]
    elif kind == "label":
        keys = options.labels if len(options.labels) == count else []
    elif kind == "letter":
        keys = list(_LETTERS[:count])
    else:
        first = 1 if kind == "index from 1" else 0
        keys = [str(first + number) for number in range(count)]
    key = answer if kind == "text" or answer in keys else _as_label(answer)
    return keys.index(key) if key in keys else None


def _picks_among(rows: Rows, offer: Offer, column: str) -> bool:
    """Whether every row has several options, and the column holds what could be the label of one."""
    return all(_may_pick(row, offer, column) for row in rows.values())


def _mostly_picks(rows: Rows, offer: Offer, column: str) -> bool:
    """One bad label does not make answers of the others: `choose` names its row."""
    return 2 * sum(_may_pick(row, offer, column) for row in rows.values()) > len(rows)


def _may_pick(row: Mapping[str, Any], offer: Offer, column: str) -> bool:
    label = _as_label(row.get(column))
    if not label:
        return False
    place = _LETTERS.index(label) + 1 if label.isalpha() else int(label)
    return len(_cells(row, offer)) >= max(place, 2)


def _settled(rows: Rows, name: str, offer: Offer, picks: Mapping[str, list[Any]], origin: str) -> str:
    """The one way to read the answers, of those that fit every row."""
    kinds = list(picks)
    if kinds[0] == "label":
        return "label"
    if column_name(offer.columns[0]).endswith("0") and kinds[0] == "index from 0":
        kinds = [kind for kind in kinds if kind != "index from 1"]
    rival = next((kind for kind in kinds if picks[kind] != picks[kinds[0]]), None)
    if rival is None:
        return kinds[0]
    keys = {kind: key for key, kind in READINGS.items()}
    message = (
        f"{name}: each answer is both the {kinds[0]} of a choice and the {rival} of another. Say which, with "
        f"columns={{{keys[kinds[0]]!r}: {origin!r}}} or columns={{{keys[rival]!r}: {origin!r}}}"
    )
    as_mmlu = offer.columns[0] in _LISTS and kinds[0] == "index from 0"
    spelt = "text" in kinds and any(isinstance(row["answer"], str) for row in rows.values())
    if not as_mmlu or spelt or len(rows) > _FEW:
        raise ValueError(message)
    warnings.warn(f"{message}. So few rows are read as MMLU's are, from 0", stacklevel=2)
    return kinds[0]
