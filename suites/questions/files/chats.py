"""Turn chat files into prompts and answers: TRL's messages, ShareGPT's conversations and Alpaca's instructions.

- `messages` or `conversations`: Each reply becomes an item, asked after all the turns before it. If the row also has a
  `prompt` and an `answer`, that is the one item.
- turns in `prompt` and `completion`: The last reply is the item.
- `system`, `system_prompt` or `system_message`: It is the system turn, and also stays in a `system` column.
- `history`, `chat_history` or `conversation_history`: Its turns, or pairs of a question and a reply, come before the
  question.

An image or a tool's call or result before an answer is an error. Separate reasoning, and what follows the last reply,
are left out with a warning.

In tables, reports and exports, such a prompt is one text with a line for each turn:

::

    [system] You are the helpdesk.
    [user] Where does Belax Norwick live?

An invisible character (U+2063) stands before each bracket, so the same words typed into a prompt stay plain text. The
text can be read again, or given to `vg.generate` and `vg.capture`. Put nothing before it, or it becomes one turn of the
user's.

- a chat template: by the template. One that refuses a turn or leaves it out gives an error. `chat={"system": ...}` goes
  before the file's system prompt, in the same turn, unless they are the same.
- a chat template with no system role: with the system prompt and a blank line at the start of the user's first turn.
- your own template, or none: likewise, with each earlier exchange as it would be taught.

Rewordings and lettered options change only the user's last turn, and a reply is matched against that turn alone.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any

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
from vestige.suites.questions.files.tables import Rows, cell_text, characters, columns_of, first_column, is_blank
from vestige.suites.questions.files.turns import NOT_TEXT, Turn, messages_in, read_turns, role_of

# The columns that hold what comes before a prompt, by our name for each, in order of preference.
EARLIER = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history", "chat_history", "conversation_history"),
}
_EARLIER_COLUMNS = {name for names in EARLIER.values() for name in names}
_LOSSES = {
    "unpaired": "what follows the assistant's last reply is left out",
    "answered": "the row has an answer, so what follows the user's last turn is left out",
    "other": "what is not the text of a reply (an image, a tool's call, or reasoning) is left out",
}


@dataclass(frozen=True)
class _Chat:
    """A row's dialogue, and its answers by how many of the turns come before each."""

    row: dict[str, Any]
    turns: list[Turn]
    answers: dict[int, Any]


def has_turns(rows: Rows) -> bool:
    return any(messages_in(row.get(column)) for row in rows.values() for column in ("prompt", "answer"))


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
    items: Rows = {}
    for place, chat in chats.items():
        items |= _items(chat, place)
    return items


def _items(chat: _Chat, place: str) -> Rows:
    asked = [{"prompt": as_prompt(chat.turns[:length]), "answer": answer} for length, answer in chat.answers.items()]
    if len(asked) == 1:
        return {place: chat.row | asked[0]}
    shared = chat.row | {DIALOGUE: _dialogue_name(chat)}
    return {f"{place}, exchange {number}": shared | exchange for number, exchange in enumerate(asked, 1)}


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
    system_column = first_column(rows, EARLIER["system"]) or ""
    history_column = first_column(rows, EARLIER["history"]) or ""
    whole_column = first_column(rows, DIALOGUE_COLUMNS) or ""
    if history_column and not all(_is_history(row.get(history_column)) for row in rows.values()):
        history_column = ""  # a patient's, say
    if not (system_column or history_column or whole_column or any(is_dialogue(r["prompt"]) for r in rows.values())):
        return []
    used = {system_column, history_column}
    filled = not all(is_blank(row.get(history_column)) for row in rows.values())
    for place, row in rows.items():
        turns = [Turn(*turn) for turn in turns_of(row["prompt"])]
        whole = _up_to(turns, row.get(whole_column), place)
        if whole:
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
    if isinstance(cell, str):
        return [Turn("system", cell.strip())]
    return read_turns(cell, "system", place, set())


def _system_turns(given: list[list[Turn]], place: str) -> list[Turn]:
    filled = [turns for turns in given if turns]
    texts = list(dict.fromkeys(map(_joined, filled)))
    if len(texts) > 1:
        raise ValueError(
            f"{place} has two system prompts, {texts[0][:40]!r} and {texts[1][:40]!r}: keep one. "
            "columns={'system': None} sets the column aside"
        )
    return filled[0] if filled else []


def _is_history(cell: Any) -> bool:
    return is_blank(cell) or isinstance(literal(cell), list) or bool(messages_in(cell))


def _history(cell: Any, place: str) -> list[Turn]:
    """It is a list of messages, or of Alpaca's pairs."""
    if messages_in(cell):
        return read_turns(cell, "user", place, set())
    if is_blank(cell):
        return []
    turns = []
    for pair in map(literal, literal(cell)):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(
                f"{place}: a history must list turns, or pairs of a question and its reply. If the column is no "
                "dialogue, columns={'history': None} sets it aside"
            )
        turns += [Turn(role, cell_text(pair[n], f"{place}: a turn")) for n, role in enumerate(("user", "assistant"))]
    return turns


def _up_to(prompt: list[Turn], cell: Any, place: str) -> list[Turn]:
    """The dialogue as far as a prompt of one turn, where a row has both, as an evaluation's log does."""
    if len(prompt) != 1 or not messages_in(cell):
        return []
    turns = read_turns(cell, "user", place, set())
    if prompt[0] not in turns:
        return []
    return turns[: turns.index(prompt[0]) + 1]


def _count_replies(cell: Any) -> int:
    roles = [role for role in map(role_of, messages_in(cell)) if role != "system"]
    return sum(pair == ("user", "assistant") for pair in pairwise(roles))


def _chat(given: dict[str, Any], place: str, lost: set[str]) -> _Chat:
    row = dict(given)
    if "messages" in row and not messages_in(row["messages"]):
        raise ValueError(f"{place}: a dialogue must be a list of turns, each with 'role' and 'content'")
    turns = read_turns(row.pop("messages", row.pop("prompt", None)), "user", place, lost)
    if "answer" not in row:
        answers = _replies(turns, place, lost)
    elif messages_in(row["answer"]):
        turns = _with_completion(turns, read_turns(row.pop("answer"), "assistant", place, lost))
        start, last_reply = _replies(turns, place, lost).popitem()
        answers = {start: last_reply}
    else:
        start = _end_of_prompt(turns, place)
        answers = {start: row["answer"]}
        _check_text_only(turns, place)
        if start < len(turns) and _joined(turns[start:]) != str(row["answer"]).strip():
            lost.add("answered")
    _check_text_only(turns[: max(answers)], place)
    return _Chat(row, turns, answers)


def _with_completion(prompt: list[Turn], completion: list[Turn]) -> list[Turn]:
    """A preference file's `chosen` may say the prompt again."""
    opening, spoken = _split_system(prompt)
    opening_again, again = _split_system(completion)
    if again[: len(spoken)] == spoken:
        return (opening or opening_again) + again
    return prompt + completion


def _end_of_prompt(turns: list[Turn], place: str) -> int:
    """How many turns there are up to the user's last, with any system turns that follow it."""
    asked = [length for length, turn in enumerate(turns, 1) if turn.role == "user"]
    if not asked:
        raise ValueError(f"{place}: the dialogue has no user turn")
    following, _ = _split_system(turns[asked[-1] :])
    return asked[-1] + len(following)


def _replies(turns: list[Turn], place: str, lost: set[str]) -> dict[int, Any]:
    """Each run of the assistant's turns that a user's turn has asked for, by where it starts."""
    replies: dict[int, list[Turn]] = {}
    asked = False
    start = 0
    end = 0
    for number, turn in enumerate(turns):
        if turn.role != "assistant":
            asked = asked or turn.role != "system"
        elif asked or (replies and number == end):
            if asked:
                start = number
            replies.setdefault(start, []).append(turn)
            asked = False
            end = number + 1
    if not replies:
        raise ValueError(f"{place}: the dialogue has no user turn that the assistant answers")
    lost.update("other" if turn.role == NOT_TEXT else "unpaired" for turn in turns[end:])
    return {start: _joined(reply) for start, reply in replies.items()}


def _joined(turns: list[Turn]) -> str:
    return "\n\n".join(turn.text for turn in turns)


def _check_text_only(turns: list[Turn], place: str) -> None:
    if any(turn.role == NOT_TEXT for turn in turns):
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
