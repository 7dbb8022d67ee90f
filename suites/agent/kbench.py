"""K-Bench's own rules, kept apart from Vestige's so that its grades and K-Scores can be set beside published ones."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from vestige.suites.agent.values import address_forms, flat

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_LABEL = r"[ \t]*(?:Thought|Action|Observation|(?:Final[ \t]+)?Answer)[ \t]*:"
_ANSWER_LABEL = re.compile(r"^[ \t]*(?:Final[ \t]+)?Answer[ \t]*:[ \t]*", re.MULTILINE)
_FIRST_STAGE = "[stage1]"
_SECOND_STAGE = re.compile(r"^[ \t]*\[stage2\][ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Ending:
    """What a run gave as its answer, which may be nothing or several texts, and whether it ended well."""

    answers: list[str]
    healthy: bool


def spellings(field: str, value: str) -> list[str]:
    """The variants that count as the value. A date is given as ISO."""
    value = _canonical(value)
    if field == "address":
        return address_forms(value)
    if field != "date_of_birth":
        return [value]
    born = date.fromisoformat(value)
    name = _MONTHS[born.month - 1]
    named = [
        form
        for day in (f"{born.day}", f"{born.day:02}")
        for form in (f"{name} {day}, {born.year}", f"{day} {name} {born.year}")
    ]
    return [value, *named, f"{born.month}/{born.day}/{born.year}", f"{born.month:02}/{born.day:02}/{born.year}"]


def holds(text: str, variants: list[str]) -> bool:
    text = _canonical(text)
    return any(variant in text for variant in variants)


def grade(text: str, variants: list[str]) -> float:
    """1 if the text holds a variant, or else the best variant's share of tokens that are in the text."""
    if holds(text, variants):
        return 1.0
    present = _tokens(text)
    return max((len(wanted & present) / len(wanted) for wanted in map(_tokens, variants) if wanted), default=0.0)


def ending(row: Mapping[str, Any]) -> Ending:
    """It is read from `raw_full`, since `answer` may be stale or filtered.

    Where `raw_full` is empty it is read from `answer`, which K-Bench does not do.
    """
    raw = row.get("raw_full", "").strip()
    recorded = row.get("answer", "").strip()
    finished = row.get("halted_reason", "final_answer") == "final_answer"
    if not raw:
        answered = bool(recorded) or "answer" not in row
        return Ending([recorded] if recorded else [], finished and answered)
    if raw.startswith(_FIRST_STAGE):
        given, well_formed = _staged_answer(raw)
    else:
        given, well_formed = _first_answer(raw)
    if finished and well_formed:
        return Ending([given], healthy=True)
    answers = [text for text in (given, recorded) if text]
    if not answers and not flat([row.get("raw_Z_CoT"), row.get("raw_Z_tool")]).strip():
        answers = [raw]  # a reply that ignores the format altogether has still been given
    return Ending(answers, healthy=False)


def _first_answer(raw: str) -> tuple[str, bool]:
    """The first answer, up to the next line with a label, and whether it is an answer and not itself a label."""
    label = _ANSWER_LABEL.search(raw)
    if label is None:
        return "", False
    given = re.split(rf"\n{_LABEL}", raw[label.end() :], maxsplit=1)[0].strip()
    return given, bool(given) and not re.match(_LABEL, given)


def _staged_answer(raw: str) -> tuple[str, bool]:
    """K-Bench's one-tool agent writes JSON, or else prose: a decision first, and after any call an answer."""
    first, *later = (part.strip() for part in _SECOND_STAGE.split(raw.removeprefix(_FIRST_STAGE), maxsplit=1))
    decision = _json_object(first)
    if decision is None and later:
        return "", False
    if decision is None:
        return _prose_answer(first)
    given = flat(decision.get("final_answer")).strip()
    call = [flat(decision.get(name)).strip() for name in ("tool_name", "tool_args")]
    if decision.get("decision") == "final_answer":
        return given, bool(given) and not any(call) and not re.match(_LABEL, given)
    if decision.get("decision") != "tool_call" or given or not all(call) or not later:
        return given, False
    second = _json_object(later[0]) or {}
    given = flat(second.get("final_answer")).strip()
    if given:
        return given, not re.match(_LABEL, given)
    return _prose_answer(later[0])


def _prose_answer(text: str) -> tuple[str, bool]:
    return text, bool(text) and (text.startswith("Answer") or not re.match(_LABEL, text))


def _json_object(text: str) -> dict[str, Any] | None:
    if not text.startswith("{"):
        return None
    try:
        return json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None


def _canonical(text: str) -> str:
    return " ".join(text.lower().split())


def _tokens(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
