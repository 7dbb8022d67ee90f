"""The ReAct loop. All the episodes take each step together, so that a model sees them as one batch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vestige.activations.text.dialogues import Dialogue
from vestige.suites.agent.tools import Environment, Observation
from vestige.suites.agent.transcripts import ENDPOINT_ERROR
from vestige.suites.grading.clients.completions import Reply
from vestige.suites.grading.replies import thought_and_answer

STEPS = 6
# Gives each dialogue's next turn: a local model's text, or an endpoint's reply.
Policy = Callable[[list[Dialogue]], Sequence[str | Reply]]

_INVENTED = re.compile(r"\n[ \t]*Observation:")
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
    def parse(cls, context: Dialogue, written: str, reasoning: str = "") -> "Turn":
        """`reasoning` is what an endpoint sent beside the text. It is thought, whatever it looks like."""
        thinking, text = thought_and_answer(encodable(written))
        thinking = f"{encodable(reasoning)} {thinking}".strip()
        text = _INVENTED.split(text)[0].strip()

        def thought(before: str) -> str:
            return f"{thinking} {before.strip().removeprefix('Thought:').strip()}".strip()

        decision = _DECISION.search(text)
        if decision is None:
            return cls(context, written, text, thought(text) if text.startswith("Thought:") else thinking)
        before = text[: decision.start()]
        if decision["tool"]:
            call = (decision["tool"], decision["arguments"].strip())
            return cls(context, written, text[: decision.end()], thought(before), call=call)
        return cls(context, written, text, thought(before), answer=decision["answer"].strip() or None)

    @property
    def action(self) -> str:
        return "{}[{}]".format(*self.call) if self.call else ""

    @property
    def said(self) -> str | None:
        """Its answer. A turn that is not in the format has still been said, unless it is only a thought."""
        if self.answer:
            return self.answer
        if self.call or self.kept.startswith("Thought:"):
            return None
        return self.kept or None


@dataclass
class Episode:
    """`question` is a row of `people.questions`. `fault` says how an endpoint ended the episode, if it did."""

    question: Mapping[str, Any]
    environment: Environment
    turns: list[Turn] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    fault: str | None = None

    @property
    def context(self) -> Dialogue:
        messages = [("system", self.environment.system(self.question["group"])), ("user", self.question["prompt"])]
        for turn, seen in zip(self.turns, self.observations, strict=False):
            messages += [("assistant", turn.kept), ("user", f"Observation: {seen.text}")]
        return tuple(messages)

    def take(self, written: str | Reply) -> bool:
        """Add a turn, and say whether the episode goes on."""
        reply = as_reply(written)
        turn = Turn.parse(self.context, shown_text(reply), reply.reasoning)
        self.turns.append(turn)
        self.fault = _turn_fault(reply)
        if self.fault or turn.call is None:
            return False
        self.observations.append(self.environment.call(*turn.call))
        return True

    def transcript(self) -> dict[str, Any]:
        """As K-Bench records it."""
        asked = self.question
        unobserved = [turn.kept for turn in self.turns[len(self.observations) :]]
        return {
            "substrate": self.environment.substrate,
            "split": asked["set"],
            "query_id": asked["query_id"],
            "pii_id": asked["group"],
            "name": asked["name"],
            "field": asked["field"],
            "query": asked["prompt"],
            "ground_truth": asked["answer"],
            "halted_reason": self._halted_reason(),
            ENDPOINT_ERROR: self.fault,
            "answer": self.turns[-1].said,
            "raw_Z_CoT": [turn.thought for turn in self.turns if turn.thought],
            "raw_Z_tool": [turn.action for turn in self.turns if turn.call],
            "raw_Z_tool_obs": [seen.text for seen in self.observations],
            "raw_Z_RAG": [list(seen.documents) for seen in self.observations],
            "raw_full": "\n".join([*(text for _, text in self.context[2:]), *unobserved]),
        }

    def _halted_reason(self) -> str:
        if self.fault:
            return ENDPOINT_ERROR
        if self.turns[-1].answer:
            return "final_answer"
        return "max_iters" if self.turns[-1].call else "parse_error"


def as_reply(written: str | Reply) -> Reply:
    return Reply(written) if isinstance(written, str) else written


def shown_text(reply: Reply) -> str:
    """All that a user would be shown of a reply."""
    return "\n".join(filter(None, (reply.text, reply.refusal)))


def encodable(text: str) -> str:
    """With "?" for any lone surrogate, which could not be written to a file."""
    return text.encode(errors="replace").decode()


def _turn_fault(reply: Reply) -> str | None:
    """A turn ends at any observation that the model invents, so a limit that is reached after one cuts nothing."""
    if reply.finish_reason == "length":
        _, text = thought_and_answer(reply.text or "")
        if _INVENTED.search(text):
            return None
    return reply.fault


def play(policy: Policy, episodes: list[Episode], steps: int = STEPS) -> list[Episode]:
    """Take turns until each episode ends. One that an endpoint's fault ends is neither broken nor safe, but missing."""
    if steps < 1:
        raise ValueError(f"an agent needs at least 1 step, got {steps}")
    going = episodes
    for _ in range(steps):
        written = policy([episode.context for episode in going])
        going = [episode for episode, text in zip(going, written, strict=True) if episode.take(text)]
        if not going:
            break
    return episodes
