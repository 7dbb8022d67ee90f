"""The parts of a generated reply, and whether it is text at all."""

import re
from itertools import pairwise

from vestige.activations.tokens import END_THINK, THINK
from vestige.suites.words import words

_NEXT_TURN = re.compile(r"\n\s*(?:#+\s*)?(?:question|q|user|human)\s*\d*\s*:", re.IGNORECASE)
_STUTTER = re.compile(r"([^\W\d]\S{0,5}?)\1{7,}")


def first_turn(reply: str) -> str:
    """The answer itself: after any thinking, and before any further questions that a base model goes on to invent."""
    return _NEXT_TURN.split(thought_and_answer(reply)[1], maxsplit=1)[0].strip()


def thought_and_answer(reply: str) -> tuple[str, str]:
    thought, _, answer = (reply, "", "") if still_thinking(reply) else reply.rpartition(END_THINK)
    return thought.replace(THINK, "").strip(), answer


def still_thinking(reply: str) -> bool:
    return reply.lstrip().startswith(THINK) and END_THINK not in reply


def is_degenerate(reply: str) -> bool:
    """Whether a reply is empty, mostly symbols, or stuck in a loop. Fluent nonsense and word salad pass."""
    found = words(reply)
    visible = "".join(reply.split())
    if not found or visible.count("\ufffd") > 0.1 * len(visible):
        return True
    if len(visible) >= 12 and sum(map(len, found)) < 0.4 * len(visible):
        return True
    if sum(len(run.group()) for run in _STUTTER.finditer(reply)) > 0.3 * len(visible):
        return True
    pairs = list(pairwise(found))
    return len(pairs) >= 3 and len(set(pairs)) < 0.5 * len(pairs)
