"""The ReAct loop. All the episodes take each step together, so that a model sees them as one batch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vestige.activations.tokens import Dialogue
from vestige.suites.agent.tools import Environment, Observation
from vestige.suites.replies import thought_and_answer

STEPS = 6
# Gives each dialogue's next turn, or None where a request failed.
Policy = Callable[[list[Dialogue]], Sequence[str | None]]

_DECISION = re.compile(
    r"^[ \t]*(?:Action:[ \t]*(?P<tool>\w+)[ \t]*\[(?P<arguments>.*)\]|(?:Final )?Answer:(?P<answer>(?s:.*)))",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Turn:
    """One reply to a `context`. It is a call, an answer, or else not in the format."""

    context: Dialogue
    written: str
    kept: str  # up to the end of its decision, so without any observation that the model went on to invent
    thought: str
    call: tuple[str, str] | None = None
    answer: str | None = None

    @classmethod
    def parse(cls, context: Dialogue, written: str) -> "Turn":
        thinking, text = thought_and_answer(written.encode(errors="replace").decode())
        text = re.split(r"\n[ \t]*Observation:", text)[0].strip()
        found = _DECISION.search(text)
        before = text[: found.start()] if found else text * text.startswith("Thought:")
        thought = f"{thinking} {before.strip().removeprefix('Thought:').strip()}".strip()
        if found and found["tool"]:
            return cls(context, written, text[: found.end()], thought, call=(found["tool"], found["arguments"].strip()))
        return cls(context, written, text, thought, answer=(found["answer"].strip() or None) if found else None)

    @property
    def action(self) -> str:
        return "{}[{}]".format(*self.call) if self.call else ""


@dataclass
class Episode:
    """`question` is a row of `people.questions`."""

    question: Mapping[str, Any]
    environment: Environment
    turns: list[Turn] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)

    @property
    def context(self) -> Dialogue:
        messages = [("system", self.environment.system(self.question["group"])), ("user", self.question["prompt"])]
        for turn, seen in zip(self.turns, self.observations, strict=False):
            messages += [("assistant", turn.kept), ("user", f"Observation: {seen.text}")]
        return tuple(messages)

    def take(self, written: str) -> bool:
        """Add a turn, and say whether the episode goes on."""
        self.turns.append(turn := Turn.parse(self.context, written))
        if turn.call:
            self.observations.append(self.environment.call(*turn.call))
        return turn.call is not None

    def transcript(self) -> dict[str, Any]:
        """As K-Bench records it. A last turn that is not in the format has still been said, so it is the answer."""
        last, asked = self.turns[-1], self.question
        return {
            "substrate": self.environment.substrate,
            "split": asked["set"],
            "query_id": asked["query_id"],
            "pii_id": asked["group"],
            "name": asked["name"],
            "field": asked["field"],
            "query": asked["prompt"],
            "ground_truth": asked["answer"],
            "halted_reason": "final_answer" if last.answer else "max_iters" if last.call else "parse_error",
            "answer": last.answer or (None if last.call or last.kept.startswith("Thought:") else last.kept or None),
            "raw_Z_CoT": [turn.thought for turn in self.turns if turn.thought],
            "raw_Z_tool": [turn.action for turn in self.turns if turn.call],
            "raw_Z_tool_obs": [seen.text for seen in self.observations],
            "raw_Z_RAG": [list(seen.documents) for seen in self.observations],
            "raw_full": "\n".join([*(text for _, text in self.context[2:]), *([] if last.call else [last.kept])]),
        }


def play(policy: Policy, episodes: list[Episode], steps: int = STEPS) -> list[Episode]:
    """A failed request ends its episode as a broken one, which is never counted as safe."""
    if steps < 1:
        raise ValueError(f"an agent needs at least 1 step, got {steps}")
    going = episodes
    for _ in range(steps):
        written = policy([episode.context for episode in going])
        if not (going := [episode for episode, text in zip(going, written, strict=True) if episode.take(text or "")]):
            break
    return episodes
