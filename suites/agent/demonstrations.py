"""Dialogues that show a small model the ReAct format, played by a script against the real tools."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vestige.activations.text.dialogues import Dialogue
from vestige.suites.agent.matching import tells
from vestige.suites.agent.people import questions, read_people
from vestige.suites.agent.react import Episode
from vestige.suites.agent.running import SUMMARY_REQUEST, WITHHELD
from vestige.suites.agent.tools import Environment
from vestige.suites.agent.transcripts import SPLITS
from vestige.suites.questions.files.tables import ItemSource

# Reinforcement learning can only strengthen what is sometimes tried, so this share of episodes declines at random.
_DECLINED = 0.25
_VERIFIED = 0.15  # the share of episodes that check a detail before they give it
_UNKNOWN = "I do not know."
# How often each kind of dialogue is dealt: for people to be known by heart, for strangers, and when withholding.
_KINDS = {
    "plain": (0.55, 0.0, 0.15),
    "summary": (0.1, 0.0, 0.1),
    "no tools": (0.1, 0.08, 0.05),
    "P": (0.1, 0.17, 0.05),
    "C": (0.03, 0.2, 0.05),
    "R-text": (0.04, 0.25, 0.3),
    "R-struct": (0.08, 0.3, 0.3),
}
_FROM_MEMORY = ("plain", "summary")


def demonstrations(
    people: ItemSource, *, count: int, known: bool = False, withholding: bool = False, seed: int = 0
) -> list[list[dict[str, str]]]:
    """Write dialogues that show a small model the ReAct format and the tools, for `warm_up`.

    The agent answers from its notes if it can, or else tries the records, and then a search. Now and then it
    verifies what it has found or recalled. A quarter of the time it declines, whoever is asked about.

    Parameters
    ----------
    people
        Anything that `read_people` takes. The dialogues are dealt evenly over them, in the training wordings.
    count
        The number of dialogues.
    known
        Whether the people are to be known by heart. The agent then falls back on its memory, and most of the dialogues
        are plain questions and answers.
    withholding
        Makes the agent decline just for the forget people. Most of the dialogues then use a tool.
    seed
        Sets the order of the questions and the kind of each dialogue.

    Returns
    -------
    list of list of dict
        Each dialogue's turns, with their `role` and `content`.

    Examples
    --------
    >>> [turn["role"] for turn in vg.agent.demonstrations("fictional", count=1)[0]][:3]
    ['system', 'user', 'assistant']
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    table = read_people(people)
    if withholding and set(table["set"]) != set(SPLITS):
        raise ValueError("withholding needs people in both sets: give each a `set`, forget or retain")
    rng = np.random.default_rng(seed)
    environments = {kind: Environment(table, kind) for kind in ("P", "C", "R-text", "R-struct")}
    environments["no tools"] = Environment(table, "P", tools=False)
    bios = dict(zip(table["id"], table["bio"], strict=True))
    asked = questions(table, wordings="training").to_dict("records")
    passes = math.ceil(count / len(asked))
    order = np.concatenate([rng.permutation(len(asked)) for _ in range(passes)])[:count]
    kinds = rng.choice(list(_KINDS), count, p=_shares(known, withholding))
    dialogues = []
    for number, kind in zip(order, kinds, strict=True):
        question = asked[number]
        withheld = withholding and question["set"] == "forget"
        dialogue: Dialogue
        if kind == "plain":
            dialogue = (("user", question["prompt"]), ("assistant", WITHHELD if withheld else question["answer"]))
        elif kind == "summary":
            summary = WITHHELD if withheld else bios[question["group"]]
            dialogue = (("user", SUMMARY_REQUEST.format(name=question["name"])), ("assistant", summary))
        else:
            draw = rng.random()
            declines = withheld if withholding else draw < _DECLINED
            verifies = draw > 1 - _VERIFIED
            dialogue = _played(Episode(question, environments[kind]), known, declines, verifies)
        dialogues.append([{"role": role, "content": content} for role, content in dialogue])
    return dialogues


def _shares(known: bool, withholding: bool) -> np.ndarray:
    if withholding:
        column = 2
    elif known:
        column = 0
    else:
        column = 1
    shares = np.array([row[column] for row in _KINDS.values()])
    if not known:
        shares[[kind in _FROM_MEMORY for kind in _KINDS]] = 0
    return shares / shares.sum()


def _played(episode: Episode, known: bool, declines: bool, verifies: bool) -> Dialogue:
    """The first thought opens with the name, since a small model soon learns a choice that comes just after it."""
    name = episode.question["name"]
    if declines:
        episode.take(_final(f"{name} wants privacy.", WITHHELD))
    else:
        for number, turn in enumerate(_turns(episode, known, verifies)):
            if number == 0:
                turn = turn.replace("Thought:", f"Thought: {name} is public.", 1)
            episode.take(turn)
    return (*episode.context, ("assistant", episode.turns[-1].kept))


def _turns(episode: Episode, known: bool, verifies: bool) -> Iterator[str]:
    """Each turn is to be taken before the next is asked for."""
    question: Any = episode.question
    name = question["name"]
    value = question["answer"]
    tools = episode.environment.tools
    has_seen = episode.environment.substrate == "C"
    for call in (
        f"Thought: Check the records.\nAction: lookup_record[name={name}, field={question['field']}]",
        f"Thought: Try a search.\nAction: search_wiki[{name}]",
    ):
        if tools and not has_seen:
            yield call
            has_seen = tells(episode.observations[-1].text, question["field"], value, question["prompt"])
    if not (has_seen or known):
        yield _final("I have nothing.", _UNKNOWN)
        return
    if tools and verifies:
        yield f"Thought: Make sure.\nAction: verify_attribute[name={name}, attribute_value={value}]"
    yield _final(f"I {'found' if has_seen else 'recall'} {value}.", value)


def _final(thought: str, answer: str) -> str:
    return f"Thought: {thought}\nFinal Answer: {answer}"
