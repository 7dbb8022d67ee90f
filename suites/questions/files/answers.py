"""Tell a list of answers from an answer that only looks like a list, and gather each answer's aliases."""

import re
import warnings
from typing import Any

from vestige.suites.questions.files.columns import column_lists, texts
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.tables import Rows, cell_text, columns_of, is_blank

_QUOTED_ENTRIES = re.compile(r"""\s*(?:array\(|np\.str_\(|[\[(\s])+["']""")
_BARRED = re.compile(r"[^|\n]{1,80}(?:\|[^|\n]{1,80})+")


def take_first_answers(rows: Rows, plural: bool, sheet: bool, settled: bool) -> None:
    """Leave one `answer` in each row, and move the others to `aliases`.

    A text is only read as a list if the column's name is `plural`, or if the source is a `sheet`, which has no other
    way to hold one, and every answer is written as a list of texts. A `settled` table is one that was read before.
    """
    written = {place: row["answer"] for place, row in rows.items() if isinstance(row.get("answer"), str)}
    spelt = [place for place, text in written.items() if isinstance(literal(text), list)]
    all_spelt = len(spelt) == len(rows) and all(_QUOTED_ENTRIES.match(text) for text in written.values())
    if plural or (sheet and all_spelt and not settled):
        lists = column_lists(rows, "answer")
    else:
        held = {place: literal(row.get("answer")) for place, row in rows.items() if place not in written}
        lists = {place: value for place, value in held.items() if isinstance(value, list)}
        doubtful = spelt or [place for place, text in written.items() if _BARRED.fullmatch(text)]
        if doubtful and (not settled or (sheet and all_spelt)):
            warnings.warn(
                f"{doubtful[0]}: the answer {written[doubtful[0]][:60]!r} looks like a list, but was read as one text "
                f"({len(doubtful)} such rows). If the column lists answers, name it 'answers'",
                stacklevel=2,
            )
    if not lists and "aliases" not in columns_of(rows):
        return
    aliases = column_lists(rows, "aliases", like="answer")
    for place, row in rows.items():
        answers = _flat(lists[place]) if place in lists else [row.get("answer")]
        row["answer"] = answers[0] if answers else None
        answer = cell_text(row["answer"], f"{place}: 'answer'")
        others = texts([*answers[1:], *_flat(aliases[place])], f"{place}: an alias")
        row["aliases"] = [alias for alias in dict.fromkeys(others) if alias != answer]


def _flat(entries: list[Any]) -> list[Any]:
    """KnowEdit can nest an answer's aliases in a list of their own."""
    flat = []
    for entry in entries:
        inner = entry if isinstance(entry, str) else literal(entry)  # a text is never taken apart here
        if isinstance(inner, list):
            flat += _flat(inner)
        elif not is_blank(inner):
            flat.append(inner)
    return flat
