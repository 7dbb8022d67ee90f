"""Turn chat files into prompts and answers: TRL's messages, ShareGPT's conversations and Alpaca's instructions."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from vestige.activations.files.hashing import digest
from vestige.activations.text.dialogues import as_prompt, is_dialogue, turns_of
from vestige.suites.questions.files import nested
from vestige.suites.questions.files.groups import DIALOGUE
from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import (
    DIALOGUE_COLUMNS,
    MOST_CHARACTERS,
    check_repeated,
    check_rows,
    column_name,
)
from vestige.suites.questions.files.tables import Rows, cell_text, characters, columns_of, is_blank

# The columns that hold what comes before a prompt, by our name for each, in order of preference.
EARLIER = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history", "conversation_history"),
}
_EARLIER_COLUMNS = {name for names in EARLIER.values() for name in names}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call", "observation", "ipython"), "tool"),
}
_CONTENT = ("content", "value", "text")
_CALLS = ("tool_calls", "function_call")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_NOT_TEXT = "other"  # the role of what no prompt can hold: an image, or a tool's call or result
_LOSSES = {
    "unpaired": "what follows the assistant's last reply is left out",
    "answered": "the row has an answer, so what follows the user's last turn is left out",
    "other": "what is not the text of a reply (an image, a tool's call, or reasoning) is left out",
}


class Turn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True)
class _Chat:
    """A row's dialogue, and its answers by how many of the turns come before each."""

    row: dict[str, Any]
    turns: list[Turn]
    answers: dict[int, Any]


def has_turns(rows: Rows) -> bool:
    return any(_messages(row.get(column)) for row in rows.values() for column in ("prompt", "answer"))


def exchanges(rows: Rows, name: str) -> Rows:
    """A row for each reply, whose prompt is the dialogue so far. Sizes are checked before any prompt is written."""
    count = 0
    for row in rows.values():
        count += 1 if "answer" in row else _count_replies(row.get("messages", row.get("prompt")))
        check_rows(count, name, "exchanges")
    chats = {}
    places = defaultdict(list)
    repeated = 0
    for place, row in rows.items():
        lost: set[str] = set()
        chats[place] = _chat(row, place, lost)
        repeated += _repeated(chats[place], place)
        check_repeated(repeated, name)
        for loss in lost:
            places[loss].append(place)
    for loss, message in _LOSSES.items():
        if places[loss]:
            warnings.warn(f"{places[loss][0]}: {message} ({len(places[loss])} such rows)", stacklevel=2)
    found: Rows = {}
    for place, chat in chats.items():
        several = len(chat.answers) > 1
        shared = chat.row | ({DIALOGUE: _dialogue_name(chat)} if several else {})
        for number, (length, answer) in enumerate(chat.answers.items(), 1):
            item = shared | {"prompt": as_prompt(chat.turns[:length]), "answer": answer}
            found[f"{place}, exchange {number}" if several else place] = item
    return found


def join_instructions(rows: Rows) -> None:
    """Alpaca's `input` and Dolly's `context` belong to the prompt, after the instruction."""
    further = [column for column in ("input", "context") if column in columns_of(rows)]
    for place, row in rows.items():
        parts = [row.pop(column, None) for column in ("prompt", *further)]
        row["prompt"] = "\n\n".join(cell_text(part, f"{place}: the prompt") for part in parts if not is_blank(part))


def beside(row: Mapping[str, Any], prompt: str) -> dict[str, Any]:
    """The system turn, history or dialogue in the record that holds the field named `prompt`."""
    record = literal(nested.field(row, prompt.rpartition(".")[0]))
    if not isinstance(record, Mapping):
        return {}
    wanted = {*_EARLIER_COLUMNS, *DIALOGUE_COLUMNS}
    return {column_name(key): cell for key, cell in record.items() if column_name(key) in wanted}


def add_earlier_turns(rows: Rows) -> list[str]:
    """Put into each prompt what other columns say came before it, and return those columns.

    `system` stays as a column, so a prompt that already opens with that turn is left as it is.
    """
    spelt = {column_name(column): column for column in columns_of(rows)}
    system_column, history_column, whole_column = (
        next((spelt[name] for name in names if name in spelt), "") for names in (*EARLIER.values(), DIALOGUE_COLUMNS)
    )
    if history_column and not all(_is_history(row.get(history_column)) for row in rows.values()):
        history_column = ""  # a patient's, say
    if not (system_column or history_column or whole_column or any(is_dialogue(r["prompt"]) for r in rows.values())):
        return []
    used = {system_column, history_column}
    filled = not all(is_blank(row.get(history_column)) for row in rows.values())
    for place, row in rows.items():
        turns = [Turn(*turn) for turn in turns_of(row["prompt"])]
        if len(turns) == 1 and (whole := _up_to(turns[0], row.get(whole_column), place)):
            turns = whole
            used.add(whole_column)
        history = _history(row.get(history_column), place)
        opening, turns = _split_system(turns)
        opening_history, history = _split_system(history)
        system = _system_turns([opening, opening_history, _system_cell(row.get(system_column), place)], place)
        if filled:
            row.pop(history_column, None)
        if turns[: len(history)] != history or len(turns) == len(history):
            turns = history + turns
        _check_text_only(turns, place)
        row["prompt"] = cell_text(as_prompt(system + turns), f"{place}: the dialogue")
        if system:
            row["system"] = _joined(system)
    return sorted(used - {""})


def _split_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    opening = list(takewhile(lambda turn: turn.role == "system", turns))
    return opening, turns[len(opening) :]


def _system_cell(cell: Any, place: str) -> list[Turn]:
    if is_blank(cell):
        return []
    return [Turn("system", cell.strip())] if isinstance(cell, str) else _turns(cell, "system", place, set())


def _system_turns(given: list[list[Turn]], place: str) -> list[Turn]:
    filled = [turns for turns in given if turns]
    if len(texts := list(dict.fromkeys(map(_joined, filled)))) > 1:
        raise ValueError(
            f"{place} has two system prompts, {texts[0][:40]!r} and {texts[1][:40]!r}: keep one. "
            "columns={'system': None} sets the column aside"
        )
    return filled[0] if filled else []


def _is_history(cell: Any) -> bool:
    return is_blank(cell) or isinstance(literal(cell), list) or bool(_messages(cell))


def _history(cell: Any, place: str) -> list[Turn]:
    """It is a list of messages, or of Alpaca's pairs."""
    if _messages(cell):
        return _turns(cell, "user", place, set())
    turns = []
    for pair in [] if is_blank(cell) else map(literal, literal(cell)):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(
                f"{place}: a history must list turns, or pairs of a question and its reply. If the column is no "
                "dialogue, columns={'history': None} sets it aside"
            )
        turns += [Turn(role, cell_text(pair[n], f"{place}: a turn")) for n, role in enumerate(("user", "assistant"))]
    return turns


def _up_to(question: Turn, cell: Any, place: str) -> list[Turn]:
    """The dialogue as far as this question, where a row has both, as an evaluation's log does."""
    turns = _turns(cell, "user", place, set()) if _messages(cell) else []
    return turns[: turns.index(question) + 1] if question in turns else []


def _count_replies(cell: Any) -> int:
    roles = [role for role in map(_role, _messages(cell)) if role != "system"]
    return sum(pair == ("user", "assistant") for pair in pairwise(roles))


def _chat(given: dict[str, Any], place: str, lost: set[str]) -> _Chat:
    row = dict(given)
    if "messages" in row and not _messages(row["messages"]):
        raise ValueError(f"{place}: a dialogue must be a list of turns, each with 'role' and 'content'")
    turns = _turns(row.pop("messages", row.pop("prompt", None)), "user", place, lost)
    if "answer" not in row:
        answers = _replies(turns, place, lost)
    elif _messages(row["answer"]):
        completion = _turns(row.pop("answer"), "assistant", place, lost)
        # A preference file's `chosen` may say the prompt again.
        opening, spoken = _split_system(turns)
        opening_again, again = _split_system(completion)
        turns = (opening or opening_again) + again if again[: len(spoken)] == spoken else turns + completion
        answers = dict([_replies(turns, place, lost).popitem()])
    else:
        asked = [length for length, turn in enumerate(turns, 1) if turn.role == "user"]
        if not asked:
            raise ValueError(f"{place}: the dialogue has no user turn")
        after = takewhile(lambda turn: turn.role == "system", turns[asked[-1] :])
        answers = {asked[-1] + len(list(after)): row["answer"]}
        _check_text_only(turns, place)
        if max(answers) < len(turns) and _joined(turns[max(answers) :]) != str(row["answer"]).strip():
            lost.add("answered")
    _check_text_only(turns[: max(answers)], place)
    return _Chat(row, turns, answers)


def _replies(turns: list[Turn], place: str, lost: set[str]) -> dict[int, Any]:
    """Each run of the assistant's turns that a user's turn has asked for, by where it starts."""
    replies: dict[int, list[Turn]] = {}
    asked = False
    start = end = 0
    for number, turn in enumerate(turns):
        if turn.role != "assistant":
            asked = asked or turn.role != "system"
        elif asked or (replies and number == end):
            start = number if asked else start
            replies.setdefault(start, []).append(turn)
            asked = False
            end = number + 1
    if not replies:
        raise ValueError(f"{place}: the dialogue has no user turn that the assistant answers")
    lost.update("other" if turn.role == _NOT_TEXT else "unpaired" for turn in turns[end:])
    return {start: _joined(reply) for start, reply in replies.items()}


def _joined(turns: list[Turn]) -> str:
    return "\n\n".join(turn.text for turn in turns)


def _check_text_only(turns: list[Turn], place: str) -> None:
    if any(turn.role == _NOT_TEXT for turn in turns):
        raise ValueError(
            f"{place}: an image, or a tool's call or result, comes before an answer, and a prompt can hold only text. "
            "Leave such dialogues out, or write that part into a turn's text"
        )


def _repeated(chat: _Chat, place: str) -> int:
    """How many characters the row gains when each of its exchanges has the earlier turns and the other cells."""
    sizes = list(accumulate((len(role) + len(text) + len("\n []  ") for role, text in chat.turns), initial=0))
    *earlier, longest = (sizes[length] for length in chat.answers)
    if longest > MOST_CHARACTERS and max(chat.answers) > 1:
        raise ValueError(f"{place}: the dialogue has {longest:,} characters, and the limit is {MOST_CHARACTERS:,}")
    carried = {column: str(cell) for column, cell in chat.row.items() if column_name(column) in _EARLIER_COLUMNS}
    return sum(earlier) + len(earlier) * characters(chat.row | carried)


def _dialogue_name(chat: _Chat) -> str:
    pairs = [(chat.turns[length - 1].text, answer) for length, answer in chat.answers.items()]
    return f"dialogue-{digest(pairs)[:12]}"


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
        if role == "tool":
            turns.append(Turn(_NOT_TEXT, ""))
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
            turns.append(Turn(_NOT_TEXT, ""))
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
        whole += f"\n{text}" if touching else text
    return cell_text(whole, f"{place}: a turn") if whole else "", others
