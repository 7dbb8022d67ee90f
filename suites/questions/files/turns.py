"""Read the turns of a dialogue from one cell, however a chat file spells its roles and contents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.tables import cell_text, is_blank

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call", "observation", "ipython"), "tool"),
}
_CONTENT = ("content", "value", "text")
_CALLS = ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
NOT_TEXT = "other"  # the role of what no prompt can hold: an image, or a tool's call or result


class Turn(NamedTuple):
    role: str
    text: str


def messages_in(cell: Any) -> list[Mapping[str, Any]]:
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
    spoken = any(role_of(entry) and set(entry) & set(_CONTENT) for entry in value)
    return value if spoken else []


def role_of(message: Mapping[str, Any]) -> str | None:
    return _ROLES.get(str(message.get("role") or message.get("from")).strip().lower())


def read_turns(cell: Any, speaker: str, place: str, lost: set[str]) -> list[Turn]:
    """A cell of plain text is one turn of the `speaker`. If reasoning is left out, "other" is added to `lost`."""
    turns = []
    for message in messages_in(cell) or [{"role": speaker, "content": cell}]:
        role = role_of(message)
        if role is None:
            written = message.get("role") or message.get("from")
            raise ValueError(f"{place}: the role {written!r} is not user, assistant, system or tool")
        if role == "tool":
            turns.append(Turn(NOT_TEXT, ""))
            continue
        content = next((message[key] for key in _CONTENT if message.get(key) is not None), None)
        text, others = _text(content, place)
        reasons = _has_any(message, _REASONING) or any(kind in _REASONING for kind in others)
        beside = _has_any(message, _CALLS) or any(kind not in _REASONING for kind in others)
        if not (text or beside or reasons or role == "system"):
            raise ValueError(f"{place}: a turn of the {role} has no text")
        if text:
            turns.append(Turn(role, text))
        if beside:
            turns.append(Turn(NOT_TEXT, ""))
        if reasons:
            lost.add("other")
    return turns


def _has_any(message: Mapping[str, Any], keys: tuple[str, ...]) -> bool:
    values = [literal(message[key]) for key in keys if key in message]
    return any(not is_blank(value) and value != [] for value in values)


def _text(content: Any, place: str) -> tuple[str, list[Any]]:
    """A turn's text, and the types of its other parts."""
    parts = content if isinstance(content, str) else literal(content)
    texts = []
    others = []
    for part in parts if isinstance(parts, list) else [parts]:
        if not isinstance(part, Mapping):
            texts.append(part)
        elif part.get("type") in (None, "text", "input_text", "output_text") and "text" in part:
            texts.append(part["text"])
        else:
            others.append(part.get("type"))
    whole = ""
    for text in (str(text) for text in texts if not is_blank(text)):
        touching = whole and not whole[-1].isspace() and not text[0].isspace()
        if touching:
            whole += "\n"
        whole += text
    if not whole:
        return "", others
    return cell_text(whole, f"{place}: a turn"), others
