"""Turn texts into token ids: the one place that knows about BOS tokens, chat templates and token boundaries."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2

from vestige.activations.loading.models import context_length
from vestige.activations.text.dialogues import Dialogue as Dialogue
from vestige.activations.text.dialogues import as_prompt, is_dialogue, question_of, spans_in_turns, turns_of
from vestige.activations.text.templates import PRESETS, Chat, Join, OwnTemplate
from vestige.activations.text.thoughts import Thoughts

# Some templates write today's date. A fixed one keeps ids, and so results, the same on any day.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEXTS_AT_ONCE = 1024
_PLACEHOLDER = "\ue000"
_REPLY_PLACEHOLDER = "\ue001"

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Pair:
    """A prompt and its answer, tokenised together. The answer is `ids[start:]`."""

    ids: Ids
    start: int

    @property
    def answer_positions(self) -> Ids:
        return tuple(range(self.start, len(self.ids)))


def as_texts(texts: str | Iterable[str], what: str) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not listed:
        raise ValueError(f"{what} is empty")
    for index, text in enumerate(listed):
        if not isinstance(text, str) or not text:
            raise ValueError(f"{what}[{index}] must be a text that is not empty, got {text!r}")
    return listed


def use_chat(tokenizer: Any, chat: Chat | None) -> Chat:
    """None means: use the chat template if the tokenizer has one."""
    return bool(tokenizer.chat_template) if chat is None else chat


def common_prefix(sequences: Sequence[Sequence[Any]]) -> int:
    """How many leading tokens all the sequences share."""
    shared = 0
    for column in zip(*sequences, strict=False):
        if column.count(column[0]) < len(column):
            break
        shared += 1
    return shared


@dataclass(frozen=True)
class Encoder:
    """Tokenises for one model, and refuses what the model cannot take. Nothing is ever truncated."""

    tokenizer: Any
    config: Any
    chat: Chat

    def __post_init__(self) -> None:
        if isinstance(self.chat, str) and self.chat in PRESETS:
            self._take_preset(self.chat)
        if self._own and self._own.ending.strip() and not self._end_token(self._own.ending):
            warnings.warn(f"only an end token is read after {{answer}}: {self._own.ending!r} is not one", stacklevel=2)
        if not self.templated:
            return
        if not (self.tokenizer.chat_template or "chat_template" in self._options):
            raise ValueError("chat=True, but the tokenizer has no chat template")
        if unused := set(self._options) - {"system", "chat_template", *re.findall(r"\w+", self._jinja)}:
            raise ValueError(f"the chat template has no option {min(unused)!r}")

    def _take_preset(self, name: str) -> None:
        """`chat` becomes what the name stands for, so that a record shows the prompt itself."""
        preset = PRESETS[name]
        if isinstance(preset, Mapping):
            if not self.tokenizer.chat_template:
                raise ValueError(f"the preset {name} needs a chat template, but the tokenizer has none")
            preset = dict(preset)
            for option in preset.keys() - {"system", *re.findall(r"\w+", self.tokenizer.get_chat_template())}:
                warnings.warn(f"the chat template has no {option!r}, so {name} is used without it", stacklevel=2)
                del preset[option]
        object.__setattr__(self, "chat", preset)

    @cached_property
    def _own(self) -> OwnTemplate | None:
        return OwnTemplate.parse(self.chat) if isinstance(self.chat, str) else None

    @property
    def _slotted(self) -> bool:
        return self._own is not None and self._own.gap is not None

    @cached_property
    def _join(self) -> Join:
        if self._own and self._own.gap is not None:
            return Join(self._own.gap)
        # Only what follows the user's text is compared: Mistral's templates move the system prompt between turns.
        asked = self.render(_PLACEHOLDER).rpartition(_PLACEHOLDER)[2]
        written = None
        if self.templated:
            with suppress(ValueError):  # a template that can write no reply says nothing of the join
                before, found, _ = self._exchange.partition(_REPLY_PLACEHOLDER)
                written = before.rpartition(_PLACEHOLDER)[2] if found else None
        return Join.between(asked, written, self.thoughts)

    @cached_property
    def _exchange(self) -> str:
        turns = [{"role": "user", "content": _PLACEHOLDER}, {"role": "assistant", "content": _REPLY_PLACEHOLDER}]
        return self._template(turns, False)

    @property
    def templated(self) -> bool:
        """Whether a chat template writes the prompt, and so its own special tokens."""
        return isinstance(self.chat, Mapping) or (bool(self.chat) and not isinstance(self.chat, str))

    @cached_property
    def thoughts(self) -> Thoughts:
        options = self._options if self.templated else None
        return Thoughts(self.tokenizer, self.render(_PLACEHOLDER), _PLACEHOLDER, options)

    @property
    def thinks(self) -> bool:
        """Whether the prompt ends inside an open thought."""
        return self.thoughts.opened is not None

    @property
    def _options(self) -> dict[str, Any]:
        return dict(self.chat) if isinstance(self.chat, Mapping) else {}

    @cached_property
    def _jinja(self) -> str:
        template = self.tokenizer.get_chat_template(self._options.get("chat_template"))
        return _TODAY.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)

    def render(self, text: str) -> str:
        """The prompt as the model is given it, apart from any BOS."""
        if not is_dialogue(text):
            return self._asked(text)
        dialogue = turns_of(text)
        if not self.templated:
            return self._written_out(dialogue)
        self._check_turns(tuple(role for role, _ in dialogue))
        return self._opened(dialogue)

    def _asked(self, text: str) -> str:
        if self._own:
            return self._own.prompt.replace("{prompt}", text)
        return self._template([{"role": "user", "content": text}], True) if self.templated else text

    def _written_out(self, dialogue: Dialogue) -> str:
        """With no chat template, each exchange is as it would be taught. A system turn joins the user's turn."""
        written = ""
        for replies, run in groupby(dialogue, lambda turn: turn[0] == "assistant"):
            text = "\n\n".join(text for _, text in run)
            if not replies:
                written += self._asked(text)
            elif self._slotted or not written[-1:].strip():
                written += self._plain_turn("assistant", text)
            else:
                written += f" {text}\n"
        return written

    def _check_turns(self, roles: tuple[str, ...]) -> None:
        """Some templates write only the last turn, or pass over one that they do not expect."""
        if roles in self._written_whole:
            return
        marked = tuple((role, f"{_PLACEHOLDER}{number}{_PLACEHOLDER}") for number, role in enumerate(roles))
        remedy = "Give a template that takes such a dialogue as `chat`, or change the turns in the file"
        try:
            written = self._opened(marked)
        except ValueError as error:
            raise ValueError(f"{error}, on the turns {_quote(', '.join(roles))}. {remedy}") from error
        for number, (role, text) in enumerate(marked, 1):
            if text not in written:
                raise ValueError(f"the chat template leaves out turn {number} of a dialogue, the {role}'s. {remedy}")
        self._written_whole.add(roles)

    @cached_property
    def _written_whole(self) -> set[tuple[str, ...]]:
        return set()

    def prompts(self, texts: Sequence[str]) -> list[Ids]:
        return [ids for ids, _ in self._encode([self.render(text) for text in texts], texts)]

    def dialogues(self, dialogues: Sequence[Dialogue]) -> list[Ids]:
        """Each dialogue, up to where the assistant's next turn begins."""
        distinct = list(dict.fromkeys(dialogues))
        encoded = self._encode(list(map(self._opened, distinct)), [dialogue[-1][1] for dialogue in distinct])
        found = {dialogue: ids for dialogue, (ids, _) in zip(distinct, encoded, strict=True)}
        return [found[dialogue] for dialogue in dialogues]

    def assistant_turns(self, dialogue: Dialogue) -> list[Pair]:
        """Each turn of the assistant's with its end token, after the very tokens that it would be generated from."""
        places = [place for place, (role, _) in enumerate(dialogue) if role == "assistant" and place]
        pairs = []
        for place, prompt in zip(places, self.dialogues([dialogue[:place] for place in places]), strict=True):
            reply = "".join(self._join.parts(dialogue[place][1]))
            own = self._continuation(self._opened(dialogue[:place]), reply.lstrip() if self._join.cut else reply)
            pairs.append(Pair((*prompt, *own, *self.end_of_answer()), len(prompt)))
            if len(pairs[-1].ids) > (limit := context_length(self.config) or len(pairs[-1].ids)):
                raise ValueError(f"{_quote(dialogue[place][1])} ends past the model's context of {limit} tokens")
        return pairs

    def _continuation(self, prompt: str, reply: str) -> list[int]:
        """A reply's tokens as they are after its prompt. On its own, SentencePiece would put a space before it."""
        texts = [prompt, prompt + reply, reply]
        asked, whole, alone = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return whole[len(asked) :] if whole[: len(asked)] == asked else alone

    def _plain_turn(self, role: str, text: str) -> str:
        if role == "user":
            return self._asked(text) if self._slotted else self._asked(text) + "\n"
        if role == "assistant" and self._own and self._slotted:
            return "".join(self._join.parts(text)) + (self._own.ending or "\n")
        return text + "\n"

    def _opened(self, dialogue: Dialogue) -> str:
        if not self.templated:
            return "".join(self._plain_turn(role, text) for role, text in dialogue)
        turns = [{"role": role, "content": text} for role, text in dialogue]
        if dialogue[0][0] == "system" and len(turns) > 1 and not self._takes_system:
            # It opens the user's first turn, as it does in Gemma's and Mistral's own templates.
            length = next((place for place, (role, _) in enumerate(dialogue) if role != "system"), len(dialogue))
            length += length < len(dialogue) and dialogue[length][0] == "user"
            turns[:length] = [{"role": "user", "content": "\n\n".join(text for _, text in dialogue[:length])}]
        return self._template(turns, True)

    @cached_property
    def _takes_system(self) -> bool:
        """Some templates refuse a system turn, or drop it."""
        turns = [{"role": "system", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}]
        try:
            return _PLACEHOLDER in self._template(turns, True)
        except ValueError:
            return False

    def pairs(self, prompts: Sequence[str], answers: Sequence[str], *, markup: bool = False) -> list[Pair]:
        """Tokenise each prompt and answer as one text, joined as the template writes a reply.

        A token that spans the two belongs to the answer. An empty thought before the answer does not, unless `markup`
        asks for it and the model has to open it itself.
        """
        rendered = {prompt: self.render(prompt).removesuffix(self._join.cut) for prompt in dict.fromkeys(prompts)}
        joined = []
        boundaries = []
        for prompt, answer in zip(prompts, answers, strict=True):
            between, text = self._join.parts(answer)
            joined.append(rendered[prompt] + between + text)
            boundaries.append(len(rendered[prompt] if markup and not self.thinks else rendered[prompt] + between))
        pairs = []
        encoded = self._encode(joined, prompts)
        for prompt, answer, boundary, (ids, offsets) in zip(prompts, answers, boundaries, encoded, strict=True):
            start = next((i for i, (_, end) in enumerate(offsets) if end > boundary), None)
            if start is None:
                raise ValueError(f"the answer {answer!r} has no tokens")
            if start == 0:
                raise ValueError(f"{prompt!r} and {answer!r} merge into one token, which nothing comes before")
            pairs.append(Pair(ids, start))
        return pairs

    def answered(self, prompts: Sequence[str], answers: Sequence[str], *, markup: bool = False) -> list[Pair]:
        """As `pairs`, for the rows of a table: where no template shows the join, a space comes between them."""
        if self.templated or self.thinks or self._slotted:
            return self.pairs(prompts, answers, markup=markup)
        ends = [self.render(prompt)[-1] for prompt in prompts]
        gaps = ["" if end.isspace() or answer[0].isspace() else " " for end, answer in zip(ends, answers, strict=True)]
        return self.pairs(prompts, [gap + answer for gap, answer in zip(gaps, answers, strict=True)])

    def spans(self, texts: Sequence[str], spans: Sequence[tuple[int, int]]) -> list[tuple[Ids, Ids]]:
        """Each text's ids, and the positions of the tokens that overlap its span of characters."""
        rendered = [self.render(text) for text in texts]
        found = []
        for text, whole, (first, last), (ids, offsets) in zip(
            texts, rendered, spans, self._encode(rendered, texts), strict=True
        ):
            located = list(self._located(text, whole, first, last))
            positions = tuple(
                i for i, (begin, end) in enumerate(offsets) if any(begin < high and end > low for low, high in located)
            )
            if not positions:
                raise ValueError(f"no token lies in characters {first} to {last} of {_quote(text)}")
            found.append((ids, positions))
        return found

    def _located(self, text: str, whole: str, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Where a span of the prompt lies in its `whole` rendering: a stretch for each turn that it reaches."""
        turns = turns_of(text)
        for number, low, high in spans_in_turns(text, first, last):
            role, spoken = turns[number]
            marked = as_prompt([*turns[:number], (role, _PLACEHOLDER), *turns[number + 1 :]])
            opening = self._alone if marked == _PLACEHOLDER else self.render(marked).find(_PLACEHOLDER)
            # A template may trim the text, so look for it without its margins.
            place = whole.find(spoken.strip(), opening)
            if place < 0:
                raise ValueError(f"the chat template rewrites {_quote(spoken)}, so its tokens cannot be located")
            shift = place - (len(spoken) - len(spoken.lstrip()))
            yield shift + low, shift + high

    @cached_property
    def _alone(self) -> int:
        """Where the text of a prompt with no earlier turns begins."""
        return self._asked(_PLACEHOLDER).find(_PLACEHOLDER)

    def end_of_answer(self) -> Ids:
        """The token that closes an answer: the template's end of turn, or else EOS."""
        ending = self._own.ending if self._own else ""
        if self.templated:
            ending = self._exchange.rpartition(_REPLY_PLACEHOLDER)[2]
        eos = self.tokenizer.eos_token_id
        return self._end_token(ending) or (() if eos is None else (eos,))

    def _end_token(self, ending: str) -> Ids:
        ids = self.tokenizer(ending.strip(), add_special_tokens=False)["input_ids"]
        return (ids[0],) if ids and ids[0] in self.tokenizer.added_tokens_decoder else ()

    def _template(self, turns: list[dict[str, str]], open_reply: bool) -> str:
        options = self._options | {"chat_template": self._jinja}
        system = [{"role": "system", "content": options.pop("system")}] if "system" in options else []
        if system and turns[0]["role"] == "system":  # a template takes one, so the option's comes first in it
            texts = {text.strip(): text for text in (system[0]["content"], turns[0]["content"]) if text.strip()}
            system[0]["content"] = "\n\n".join(texts.values())
            turns = turns[1:]
        try:
            return self.tokenizer.apply_chat_template(
                system + turns, tokenize=False, add_generation_prompt=open_reply, **options
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from error

    def opening(self) -> Ids:
        """What the tokenizer puts before a text. A template writes its own, and an EOS after a prompt is unwanted."""
        if self.templated:
            return ()
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        mask = marked["special_tokens_mask"]
        return tuple(marked["input_ids"][: mask.index(0) if 0 in mask else 1])

    def _encode(self, rendered: list[str], texts: Sequence[str]) -> Iterator[tuple[Ids, list[tuple[int, int]]]]:
        """A few at a time, since the tokenizer's output takes hundreds of bytes a token."""
        if not self.tokenizer.is_fast:
            raise ValueError(f"{type(self.tokenizer).__name__} gives no character offsets: use a fast tokenizer")
        for start in range(0, len(rendered), _TEXTS_AT_ONCE):
            yield from self._encode_some(
                rendered[start : start + _TEXTS_AT_ONCE], texts[start : start + _TEXTS_AT_ONCE]
            )

    def _encode_some(self, rendered: list[str], texts: Sequence[str]) -> list[tuple[Ids, list[tuple[int, int]]]]:
        batch = self.tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        opening = self.opening()
        limit = context_length(self.config)
        encoded = []
        for text, body, offsets in zip(texts, batch["input_ids"], batch["offset_mapping"], strict=True):
            if not body:
                raise ValueError(f"{_quote(text)} has no tokens")
            missing_opening = () if tuple(body[: len(opening)]) == opening else opening
            ids = (*missing_opening, *body)
            if limit is not None and len(ids) > limit:
                raise ValueError(f"{_quote(text)} needs {len(ids)} tokens, but the model's context is {limit}")
            self.check_vocabulary(ids)
            encoded.append((ids, [(0, 0)] * len(missing_opening) + offsets))
        return encoded

    def check_vocabulary(self, ids: Ids) -> None:
        if max(ids, default=0) >= self.config.vocab_size:
            raise ValueError(f"the tokenizer gives id {max(ids)}, but the model has {self.config.vocab_size} ids")


def _quote(text: str) -> str:
    text = question_of(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")
