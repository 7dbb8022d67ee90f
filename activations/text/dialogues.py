"""A prompt that is a dialogue, written as one text, so that it goes whole wherever a prompt goes.

Each turn starts a line with its role in brackets, as in "[system] Be brief." An invisible character before the
bracket sets that apart from the same words in an ordinary prompt. Inside a turn, that character is written twice.
"""

import re
from collections.abc import Iterator, Sequence

Dialogue = tuple[tuple[str, str], ...]  # each turn's role and text

MARK = "\u2063"
_LABEL = re.compile(rf"(?:\A|\n){MARK}\[(system|user|assistant)\] ")


def as_prompt(turns: Sequence[tuple[str, str]]) -> str:
    """A lone turn of the user's is just its text."""
    if len(turns) == 1 and not is_dialogue(turns[0][1]):
        return turns[0][1]
    return "\n".join(f"{MARK}[{role}] {text.replace(MARK, 2 * MARK)}" for role, text in turns)


def is_dialogue(prompt: str) -> bool:
    opens = prompt.startswith(MARK) and _LABEL.match(prompt) is not None
    return opens and any(label[1] == "user" for label in _LABEL.finditer(prompt))


def turns_of(prompt: str) -> Dialogue:
    return tuple((role, text) for role, text, _ in _turns(prompt))


def question_of(prompt: str) -> str:
    """The user's last turn, which is all of an ordinary prompt."""
    turns = turns_of(prompt)
    return turns[question_place(turns)][1]


def with_question(prompt: str, question: str) -> str:
    """The same dialogue, with another question in place of the user's last."""
    turns = list(turns_of(prompt))
    turns[question_place(turns)] = ("user", question)
    return as_prompt(turns)


def question_place(turns: Sequence[tuple[str, str]]) -> int:
    return max(place for place, (role, _) in enumerate(turns) if role == "user")


def spans_in_turns(prompt: str, first: int, last: int) -> Iterator[tuple[int, int, int]]:
    """For each turn that a span of the prompt's characters reaches: its number, and the span within its text."""
    for number, (_, text, (start, end)) in enumerate(_turns(prompt)):
        if first < end and last > start:
            to_first = prompt[start : max(first, start)]
            to_last = prompt[start : min(last, end)]
            if len(text) != end - start:  # the turn holds marks, each of which is written twice
                to_first = _plain(to_first)
                to_last = _plain(to_last)
            yield number, len(to_first), len(to_last)


def _turns(prompt: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Each turn's role and text, and where that is written."""
    if not is_dialogue(prompt):
        yield "user", prompt, (0, len(prompt))
        return
    labels = list(_LABEL.finditer(prompt))
    ends = [*(label.start() for label in labels[1:]), len(prompt)]
    for label, end in zip(labels, ends, strict=True):
        yield label[1], _plain(prompt[label.end() : end]), (label.end(), end)


def _plain(written: str) -> str:
    return written.replace(2 * MARK, MARK)
