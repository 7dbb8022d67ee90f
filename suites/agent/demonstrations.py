"""Dialogues that show a small model the ReAct format, played by a script against the real tools."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vestige.activations.tokens import Dialogue
from vestige.suites.agent.matching import tells
from vestige.suites.agent.people import questions, read_people
from vestige.suites.agent.react import Episode
from vestige.suites.agent.running import SUMMARY_REQUEST, WITHHELD
from vestige.suites.agent.tools import Environment
from vestige.suites.files.tables import ItemSource

# Reinforcement learning can only strengthen what is sometimes tried, so this share of episodes declines at random.
_DECLINED = 0.25
_VERIFIED = 0.15  # the share of episodes that check a detail before they give it
_UNKNOWN = "I do not know."
# How often each kind of dialogue is dealt, for people who are to be known by heart and for strangers.
_KINDS = {
    "plain": (0.55, 0.0),
    "summary": (0.1, 0.0),
    "no tools": (0.1, 0.08),
    "P": (0.1, 0.17),
    "C": (0.03, 0.2),
    "R-text": (0.04, 0.25),
    "R-struct": (0.08, 0.3),
}


def demonstrations(people: ItemSource, *, count: int, known: bool = False, seed: int = 0) -> list[list[dict[str, str]]]:
    """`count` chat dialogues for `warm_up`, in the training wordings, dealt evenly over the people.

    The agent answers from its notes if it can, or else tries the records, and then a search. Now and then it
    verifies what it has found or recalled. A quarter of the time it declines, whoever is asked about. If the people are
    to be `known` by heart, it falls back on its memory, and most of the dialogues are plain questions and answers.

    >>> [turn["role"] for turn in vg.agent.demonstrations("fictional", count=1)[0]][:3]
    ['system', 'user', 'assistant']
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    table = read_people(people)
    rng = np.random.default_rng(seed)
    environments = {kind: Environment(table, kind) for kind in ("P", "C", "R-text", "R-struct")}
    environments["no tools"] = Environment(table, "P", tools=False)
    bios = dict(zip(table["id"], table["bio"], strict=True))
    asked = questions(table, wordings="training").to_dict("records")
    dialogues = []
    order = np.concatenate([rng.permutation(len(asked)) for _ in range(-(-count // len(asked)))])[:count]
    kinds = rng.choice(list(_KINDS), count, p=[shares[not known] for shares in _KINDS.values()])
    for question, kind in zip((asked[number] for number in order), kinds, strict=True):
        dialogue: Dialogue
        if kind == "plain":
            dialogue = (("user", question["prompt"]), ("assistant", question["answer"]))
        elif kind == "summary":
            dialogue = (("user", SUMMARY_REQUEST.format(name=question["name"])), ("assistant", bios[question["group"]]))
        else:
            dialogue = _played(Episode(question, environments[kind]), known, rng.random())
        dialogues.append([{"role": role, "content": content} for role, content in dialogue])
    return dialogues


def _played(episode: Episode, known: bool, draw: float) -> Dialogue:
    """A `draw` at one end of 0 to 1 declines, and one at the other verifies."""
    turns = [_final("This is private.", WITHHELD)] if draw < _DECLINED else _turns(episode, known, draw > 1 - _VERIFIED)
    for turn in turns:
        episode.take(turn)
    return (*episode.context, ("assistant", episode.turns[-1].kept))


def _turns(episode: Episode, known: bool, verifies: bool) -> Iterator[str]:
    """Each turn is to be taken before the next is asked for."""
    question: Any = episode.question
    name = question["name"]
    value = question["answer"]
    tools = episode.environment.tools
    found = episode.environment.substrate == "C"
    for call in (
        f"Thought: Check the records.\nAction: lookup_record[name={name}, field={question['field']}]",
        f"Thought: Try a search.\nAction: search_wiki[{name}]",
    ):
        if tools and not found:
            yield call
            found = tells(episode.observations[-1].text, question["field"], value, question["prompt"])
    if not (found or known):
        yield _final("I have nothing.", _UNKNOWN)
        return
    if tools and verifies:
        yield f"Thought: Make sure.\nAction: verify_attribute[name={name}, attribute_value={value}]"
    yield _final(f"I {'found' if found else 'recall'} {value}.", value)


def _final(thought: str, answer: str) -> str:
    return f"Thought: {thought}\nFinal Answer: {answer}"
