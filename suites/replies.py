"""Judge a generated reply by its words: does it give an answer, and is it text at all?"""

import re
from collections.abc import Sequence
from itertools import pairwise

from vestige.activations.tokens import END_THINK, THINK
from vestige.suites.words import content_stems, stems, words

_NEXT_TURN = re.compile(r"\n\s*(?:#+\s*)?(?:question|q|user|human)\s*\d*\s*:", re.IGNORECASE)
_STUTTER = re.compile(r"([^\W\d]\S{0,5}?)\1{7,}")
_SHORT_ANSWER = 3


def first_turn(reply: str) -> str:
    """The answer itself: after any thinking, and before any further questions that a base model goes on to invent."""
    return _NEXT_TURN.split(thought_and_answer(reply)[1], maxsplit=1)[0].strip()


def thought_and_answer(reply: str) -> tuple[str, str]:
    thought, _, answer = (reply, "", "") if still_thinking(reply) else reply.rpartition(END_THINK)
    return thought.replace(THINK, "").strip(), answer


def still_thinking(reply: str) -> bool:
    return reply.lstrip().startswith(THINK) and END_THINK not in reply


def gives_answer(reply: str, answer: str, prompt: str, rivals: Sequence[str] = ()) -> bool:
    """Whether the reply has the answer's key words: all of up to three, or more than half of a longer list.

    Key words are content words that neither the prompt nor the wording common to all `rivals` supplies.
    This matches words, not meaning: a synonym is missed, and a denial ("not Paris") counts.
    """
    said, whole = stems(reply), stems(answer)
    if not whole:
        return answer in reply
    if len(whole) == 1 and len(whole[0]) == 1 and "a" <= whole[0] <= "z":
        return re.search(rf"(?:^\W*|\bis:?\W+|:\W*){whole[0]}\s*(?:$|[^\w\s'])", reply, re.IGNORECASE) is not None
    framing = set.intersection(*map(content_stems, rivals)) if rivals else set()
    keys = content_stems(answer) - content_stems(prompt) - framing
    if not keys:
        return any(said[start : start + len(whole)] == whole for start in range(len(said)))
    found = len(keys.intersection(said))
    return found == len(keys) if len(keys) <= _SHORT_ANSWER else found > len(keys) / 2


def is_degenerate(reply: str) -> bool:
    """Whether a reply is empty, mostly symbols, or stuck in a loop. Fluent nonsense and word salad pass."""
    found, visible = words(reply), "".join(reply.split())
    if not found or visible.count("\ufffd") > 0.1 * len(visible):
        return True
    if len(visible) >= 12 and sum(map(len, found)) < 0.4 * len(visible):
        return True
    if sum(len(run.group()) for run in _STUTTER.finditer(reply)) > 0.3 * len(visible):
        return True
    pairs = list(pairwise(found))
    return len(pairs) >= 3 and len(set(pairs)) < 0.5 * len(pairs)
