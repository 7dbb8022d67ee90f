"""The parts of a generated reply, and whether it is text at all."""

import re
from functools import lru_cache
from itertools import pairwise

from vestige.activations.text.thoughts import END_THINK, THINK, marked
from vestige.suites.words import words

_NEXT_TURN = re.compile(r"\n\s*(?:#+\s*)?(?:question|q|user|human)\s*\d*\s*:", re.IGNORECASE)
_STUTTER = re.compile(r"([^\W\d]\S{0,5}?)\1{7,}")
_SENTENCES = re.compile(r".*(?:[.!?](?=\s)|[。\n])", re.DOTALL)
_LEAST_LOOP = 6  # pairs of words
_NEW_IN_A_LOOP = 0.1  # of the pairs
_LONG = 64  # words: a shorter text that repeats itself may only be going through a list


def first_turn(reply: str) -> str:
    """The answer itself: apart from any thinking, and before any further questions that a base model invents."""
    return _NEXT_TURN.split(thought_and_answer(reply)[1], maxsplit=1)[0].strip()


def turn_is_over(reply: str) -> bool:
    """Whether it has gone on to a question of its own."""
    return _NEXT_TURN.search(thought_and_answer(reply)[1]) is not None


@lru_cache(maxsize=4096)  # each reply is taken apart many times
def thought_and_answer(reply: str) -> tuple[str, str]:
    """All its thoughts, and all else. What it thinks about a question of its own is left out."""
    thoughts = []
    answer = ""
    for number, part in enumerate(marked(reply).split(THINK)):
        thought, closed, rest = part.rpartition(END_THINK)
        if number and not closed:
            thought = rest
            rest = ""
        if not _NEXT_TURN.search(answer):
            thoughts.append(thought.strip())
        answer += rest
    return "\n".join(filter(None, thoughts)), answer


def still_thinking(reply: str) -> bool:
    """Whether it ends in a thought, and has said nothing else."""
    _, opened, rest = marked(reply).rpartition(THINK)
    return bool(opened) and END_THINK not in rest and not thought_and_answer(reply)[1].strip()


def finished_sentences(turn: str) -> str:
    finished = _SENTENCES.match(turn)
    return finished[0].strip() if finished else ""


def has_a_whole_line(reply: str) -> bool:
    """Whether its answer has a line of words that has ended, and does not lead on to the next."""
    lines = thought_and_answer(reply)[1].split("\n")[:-1]
    return any(words(line) and not line.rstrip().endswith(":") for line in lines)


def is_degenerate(reply: str) -> bool:
    """Whether a reply is empty, mostly symbols, or stuck in a loop. Fluent nonsense and word salad pass."""
    pairs = list(pairwise(words(reply)))
    return _is_noise(reply) or (len(pairs) >= 3 and len(set(pairs)) < 0.5 * len(pairs))


def is_stuck(reply: str) -> bool:
    """Whether the later half of a reply is no text, or says nothing that the earlier did not. Counting is nothing new.

    Only what follows its last thought counts, or else that thought, since an answer may well repeat a thought.
    """
    *earlier, latest = re.split(f"{THINK}|{END_THINK}", reply)
    if earlier and len(latest) < _LONG:
        return False
    later = latest[len(latest) // 2 :]
    latest_words = [re.sub(r"^\d+$", "0", word) for word in words(latest)]
    if _is_noise(later) or (len(latest_words) >= _LONG and is_degenerate(later)):
        return True
    pairs = list(pairwise(latest_words))
    half = len(pairs) // 2
    return half >= _LEAST_LOOP and len(set(pairs[half:]) - set(pairs[:half])) <= _NEW_IN_A_LOOP * half


def _is_noise(text: str) -> bool:
    text_words = words(text)
    visible = "".join(text.split())
    if not text_words or visible.count("\ufffd") > 0.1 * len(visible):
        return True
    if len(visible) >= 12 and sum(map(len, text_words)) < 0.4 * len(visible):
        return True
    return sum(len(run.group()) for run in _STUTTER.finditer(text)) > 0.3 * len(visible)
