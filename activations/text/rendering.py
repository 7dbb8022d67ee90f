"""Write a prompt or a dialogue as the text that a model is given: as it is, or in a chat template or a user's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2

from vestige.activations.text.dialogues import Dialogue, as_prompt, is_dialogue, question_of, spans_in_turns, turns_of
from vestige.activations.text.templates import Chat, Join, UserTemplate
from vestige.activations.text.thoughts import Thoughts

# Some templates write today's date. A fixed one keeps ids, and so results, the same on any day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# A template is rendered with these in place of the texts, to see what it writes around them.
_PLACEHOLDER = "\ue000"
_REPLY_PLACEHOLDER = "\ue001"


@dataclass(frozen=True)
class Renderer:
    """One model's way of writing prompts. `chat` is any of its forms but a preset's name."""

    tokenizer: Any
    chat: Chat

    def __post_init__(self) -> None:
        if not self.templated:
            return
        if not (self.tokenizer.chat_template or "chat_template" in self._options):
            raise ValueError("chat=True, but the tokenizer has no chat template")
        if unused := set(self._options) - {"system", "chat_template", *re.findall(r"\w+", self._jinja)}:
            raise ValueError(f"the chat template has no option {min(unused)!r}")

    @property
    def templated(self) -> bool:
        """Whether a chat template writes the prompt, and so its own special tokens."""
        return isinstance(self.chat, Mapping) or (bool(self.chat) and not isinstance(self.chat, str))

    @cached_property
    def user_template(self) -> UserTemplate | None:
        return UserTemplate.parse(self.chat) if isinstance(self.chat, str) else None

    @property
    def has_answer_slot(self) -> bool:
        return self.user_template is not None and self.user_template.gap is not None

    @cached_property
    def thoughts(self) -> Thoughts:
        options = self._options if self.templated else None
        return Thoughts(self.tokenizer, self.render(_PLACEHOLDER), _PLACEHOLDER, options)

    @cached_property
    def join(self) -> Join:
        """What is written between a prompt and its answer."""
        if self.user_template and self.user_template.gap is not None:
            return Join(self.user_template.gap)
        # Only what follows the user's text is compared: Mistral's templates move the system prompt between turns.
        asked = self.render(_PLACEHOLDER).rpartition(_PLACEHOLDER)[2]
        written = None
        if self.templated:
            with suppress(ValueError):  # a template that can write no reply says nothing of the join
                before, reply, _ = self._exchange.partition(_REPLY_PLACEHOLDER)
                if reply:
                    written = before.rpartition(_PLACEHOLDER)[2]
        return Join.between(asked, written, self.thoughts)

    @property
    def ending(self) -> str:
        """What is written after an answer."""
        if self.templated:
            return self._exchange.rpartition(_REPLY_PLACEHOLDER)[2]
        return self.user_template.ending if self.user_template else ""

    def render(self, text: str) -> str:
        """The prompt as the model is given it, apart from any BOS."""
        if not is_dialogue(text):
            return self._question(text)
        dialogue = turns_of(text)
        if not self.templated:
            return self._without_chat_template(dialogue)
        self._check_turns(tuple(role for role, _ in dialogue))
        return self.before_reply(dialogue)

    def before_reply(self, dialogue: Dialogue) -> str:
        """A dialogue, up to where the assistant's next turn begins."""
        if not self.templated:
            return "".join(self._plain_turn(role, text) for role, text in dialogue)
        if dialogue[0][0] == "system" and len(dialogue) > 1 and not self._takes_system:
            dialogue = _system_as_user(dialogue)
        return self._apply_template([{"role": role, "content": text} for role, text in dialogue], open_reply=True)

    def locate(self, text: str, rendered: str, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Where a span of a prompt's characters lies once that is `rendered`: a stretch for each turn it reaches."""
        turns = turns_of(text)
        for number, low, high in spans_in_turns(text, first, last):
            role, spoken = turns[number]
            marked = as_prompt([*turns[:number], (role, _PLACEHOLDER), *turns[number + 1 :]])
            start = self._question_start if marked == _PLACEHOLDER else self.render(marked).find(_PLACEHOLDER)
            # A template may trim the text, so look for it without its margins.
            place = rendered.find(spoken.strip(), start)
            if place < 0:
                raise ValueError(f"the chat template rewrites {quote(spoken)}, so its tokens cannot be located")
            shift = place - (len(spoken) - len(spoken.lstrip()))
            yield shift + low, shift + high

    def _question(self, text: str) -> str:
        """A prompt with no earlier turns."""
        if self.user_template:
            return self.user_template.prompt.replace("{prompt}", text)
        if self.templated:
            return self._apply_template([{"role": "user", "content": text}], open_reply=True)
        return text

    @cached_property
    def _question_start(self) -> int:
        return self._question(_PLACEHOLDER).find(_PLACEHOLDER)

    def _without_chat_template(self, dialogue: Dialogue) -> str:
        """Each exchange is written as it would be taught. A system turn joins the user's turn."""
        written = ""
        for is_reply, turns in groupby(dialogue, lambda turn: turn[0] == "assistant"):
            text = "\n\n".join(text for _, text in turns)
            if not is_reply:
                written += self._question(text)
            elif self.has_answer_slot or not written[-1:].strip():
                written += self._plain_turn("assistant", text)
            else:
                written += f" {text}\n"
        return written

    def _plain_turn(self, role: str, text: str) -> str:
        if role == "user":
            question = self._question(text)
            return question if self.has_answer_slot else question + "\n"
        if role == "assistant" and self.has_answer_slot:
            return "".join(self.join.parts(text)) + (self.ending or "\n")
        return text + "\n"

    def _check_turns(self, roles: tuple[str, ...]) -> None:
        """Some templates write only the last turn, or pass over one that they do not expect."""
        if roles in self._checked_roles:
            return
        marked = tuple((role, f"{_PLACEHOLDER}{number}{_PLACEHOLDER}") for number, role in enumerate(roles))
        remedy = "Give a template that takes such a dialogue as `chat`, or change the turns in the file"
        try:
            written = self.before_reply(marked)
        except ValueError as error:
            raise ValueError(f"{error}, on the turns {quote(', '.join(roles))}. {remedy}") from error
        for number, (role, text) in enumerate(marked, 1):
            if text not in written:
                raise ValueError(f"the chat template leaves out turn {number} of a dialogue, the {role}'s. {remedy}")
        self._checked_roles.add(roles)

    @cached_property
    def _checked_roles(self) -> set[tuple[str, ...]]:
        return set()

    @cached_property
    def _takes_system(self) -> bool:
        """Some templates refuse a system turn, or drop it."""
        turns = [{"role": "system", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}]
        try:
            return _PLACEHOLDER in self._apply_template(turns, open_reply=True)
        except ValueError:
            return False

    @cached_property
    def _exchange(self) -> str:
        """One question and its reply, with a placeholder for each."""
        turns = [{"role": "user", "content": _PLACEHOLDER}, {"role": "assistant", "content": _REPLY_PLACEHOLDER}]
        return self._apply_template(turns, open_reply=False)

    def _apply_template(self, turns: list[dict[str, str]], open_reply: bool) -> str:
        options = self._options | {"chat_template": self._jinja}
        if "system" in options:
            turns = _with_system(options.pop("system"), turns)
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=open_reply, **options
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from error

    @property
    def _options(self) -> dict[str, Any]:
        return dict(self.chat) if isinstance(self.chat, Mapping) else {}

    @cached_property
    def _jinja(self) -> str:
        template = self.tokenizer.get_chat_template(self._options.get("chat_template"))
        return _TODAY.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)


def _with_system(system: str, turns: list[dict[str, str]]) -> list[dict[str, str]]:
    """A template takes one system turn, so this text comes first in any that the turns have already."""
    if turns[0]["role"] == "system":
        distinct = {text.strip(): text for text in (system, turns[0]["content"]) if text.strip()}
        system = "\n\n".join(distinct.values())
        turns = turns[1:]
    return [{"role": "system", "content": system}, *turns]


def _system_as_user(dialogue: Dialogue) -> Dialogue:
    """The leading system turns open the user's first turn, as they do in Gemma's and Mistral's own templates."""
    merged = next((place for place, (role, _) in enumerate(dialogue) if role != "system"), len(dialogue))
    if merged < len(dialogue) and dialogue[merged][0] == "user":
        merged += 1
    opening = "\n\n".join(text for _, text in dialogue[:merged])
    return (("user", opening), *dialogue[merged:])


def quote(text: str) -> str:
    """A prompt's question, cut short for a message."""
    text = question_of(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")
