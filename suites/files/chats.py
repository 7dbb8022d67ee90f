"""Turn chat files into prompts and answers: TRL's messages, ShareGPT's conversations and Alpaca's instructions."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from vestige.activations.hashing import digest
from vestige.suites.files.groups import DIALOGUE
from vestige.suites.files.literals import literal
from vestige.suites.files.tables import Rows, cell_text, columns_of, is_blank

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call", "observation", "ipython"), "tool"),
}
_CONTENT = ("content", "value", "text")
_BESIDE_THE_TEXT = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_LOSSES = {
    "several": "a dialogue of several exchanges became an item for each, asked without the turns before it",
    "context": "only the last user turn is the prompt, and the dialogue's other turns are left out",
    "unpaired": "a turn that is not part of a question and its reply is left out",
    "other": "what is not the text of a turn (an image, a tool's call or result, or reasoning) is left out",
}


class Turn(NamedTuple):
    role: str
    text: str


def has_turns(rows: Rows) -> bool:
    return any(_messages(row.get(column)) for row in rows.values() for column in ("prompt", "answer"))


def exchanges(rows: Rows) -> Rows:
    """A row for each question and reply. System turns go to `system`, and what is left out gets a warning."""
    found: Rows = {}
    places = defaultdict(list)
    for place, row in rows.items():
        lost: set[str] = set()
        items = _items(row, place, lost)
        for number, item in enumerate(items, 1):
            found[place if len(items) == 1 else f"{place}, exchange {number}"] = item
        for loss in lost:
            places[loss].append(place)
    for loss, message in _LOSSES.items():
        if places[loss]:
            warnings.warn(f"{places[loss][0]}: {message} ({len(places[loss])} such rows)", stacklevel=2)
    return found


def join_instructions(rows: Rows) -> None:
    """Alpaca's `input` and Dolly's `context` belong to the prompt, after the instruction."""
    further = [column for column in ("input", "context") if column in columns_of(rows)]
    for place, row in rows.items():
        parts = [row.pop(column, None) for column in ("prompt", *further)]
        row["prompt"] = "\n\n".join(cell_text(part, f"{place}: the prompt") for part in parts if not is_blank(part))


def _items(given: dict[str, Any], place: str, lost: set[str]) -> list[dict[str, Any]]:
    row = dict(given)
    asked = row.pop("messages") if "messages" in row else row.get("prompt")
    if "messages" in given and not _messages(asked):
        raise ValueError(f"{place}: a dialogue must be a list of turns, each with 'role' and 'content'")
    turns = _turns(asked, "user", place, lost)
    if system := [turn.text for turn in turns if turn.role == "system"]:
        row["system"] = "\n\n".join(system)
    turns = [turn for turn in turns if turn.role != "system"]
    if "answer" not in row:
        pairs = _pairs(turns, place, lost)
    elif _messages(row["answer"]):
        *earlier, last = _pairs(turns + _turns(row["answer"], "assistant", place, lost), place, lost)
        pairs = [last]
        if earlier:
            lost.add("context")
    else:
        questions = [turn.text for turn in turns if turn.role == "user"]
        pairs = [(questions[-1] if questions else "", row["answer"])]
        if len(turns) > 1:
            lost.add("context")
    if len(pairs) > 1:
        row[DIALOGUE] = f"dialogue-{digest(pairs)[:12]}"
        lost.add("several")
    return [row | {"prompt": prompt, "answer": answer} for prompt, answer in pairs]


def _pairs(turns: list[Turn], place: str, lost: set[str]) -> list[tuple[str, Any]]:
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role:
            joined[-1] = Turn(turn.role, f"{joined[-1].text}\n\n{turn.text}")
        else:
            joined.append(turn)
    pairs = [
        (question.text, reply.text)
        for question, reply in pairwise(joined)
        if (question.role, reply.role) == ("user", "assistant")
    ]
    if not pairs:
        raise ValueError(f"{place}: the dialogue has no user turn that the assistant answers")
    if 2 * len(pairs) < len(joined):
        lost.add("unpaired")
    return pairs


def _messages(cell: Any) -> list[Mapping[str, Any]]:
    """The cell's messages, or none if it holds something else."""
    value = literal(cell)
    if isinstance(value, Mapping):
        fields = [literal(field) for field in value.values()]
        # `datasets` can store a list of mappings as a mapping of lists.
        if all(isinstance(field, list) for field in fields):
            value = [dict(zip(value, entries, strict=True)) for entries in zip(*fields, strict=False)]
        else:
            value = [value]
    if not isinstance(value, list) or not all(isinstance(entry, Mapping) for entry in value):
        return []
    # An answer may itself be JSON with a "role" or a "from".
    spoken = any(_role(entry) and set(entry) & set(_CONTENT) for entry in value)
    return value if spoken else []


def _role(message: Mapping[str, Any]) -> str | None:
    return _ROLES.get(str(message.get("role") or message.get("from")).strip().lower())


def _turns(cell: Any, speaker: str, place: str, lost: set[str]) -> list[Turn]:
    turns = []
    for message in _messages(cell) or [{"role": speaker, "content": cell}]:
        if (role := _role(message)) is None:
            written = message.get("role") or message.get("from")
            raise ValueError(f"{place}: the role {written!r} is not user, assistant, system or tool")
        beside = [literal(message.get(key)) for key in _BESIDE_THE_TEXT]
        if role == "tool" or any(not is_blank(value) and value != [] for value in beside):
            lost.add("other")
            if role == "tool":
                continue
        content = next((message[key] for key in _CONTENT if message.get(key) is not None), None)
        if text := _text(content, place, lost):
            turns.append(Turn(role, text))
        elif role != "system" and not any(beside):
            raise ValueError(f"{place}: a turn of the {role} has no text")
    return turns


def _text(content: Any, place: str, lost: set[str]) -> str:
    parts = content if isinstance(content, str) else literal(content)
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        if not isinstance(part, Mapping):
            texts.append(part)
        elif part.get("type") in (None, "text", "input_text", "output_text") and "text" in part:
            texts.append(part["text"])
        else:
            lost.add("other")
    whole = ""
    for text in (str(text) for text in texts if not is_blank(text)):
        touching = whole and not whole[-1].isspace() and not text[0].isspace()
        whole += f"\n{text}" if touching else text
    return cell_text(whole, f"{place}: a turn") if whole else ""
