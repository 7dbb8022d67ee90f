"""Turn texts into token ids: the one place that knows about BOS tokens, end tokens and token boundaries."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vestige.activations.loading.models import context_length
from vestige.activations.text.dialogues import Dialogue
from vestige.activations.text.rendering import Renderer, quote
from vestige.activations.text.templates import PRESETS, Chat, fitted_preset
from vestige.activations.text.thoughts import Thoughts

_TEXTS_AT_ONCE = 1024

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
            # `chat` becomes what the name stands for, so that a record shows the prompt itself.
            object.__setattr__(self, "chat", fitted_preset(self.chat, self.tokenizer))
        template = self._renderer.user_template
        if template and template.ending.strip() and not self._end_token(template.ending):
            warnings.warn(f"only an end token is read after {{answer}}: {template.ending!r} is not one", stacklevel=2)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.chat)

    @property
    def templated(self) -> bool:
        """Whether a chat template writes the prompt, and so its own special tokens."""
        return self._renderer.templated

    @property
    def thoughts(self) -> Thoughts:
        return self._renderer.thoughts

    @property
    def thinks(self) -> bool:
        """Whether the prompt ends inside an open thought."""
        return self.thoughts.opened is not None

    def render(self, text: str) -> str:
        """The prompt as the model is given it, apart from any BOS."""
        return self._renderer.render(text)

    def prompts(self, texts: Sequence[str]) -> list[Ids]:
        return [ids for ids, _ in self._encode([self.render(text) for text in texts], texts)]

    def dialogues(self, dialogues: Sequence[Dialogue]) -> list[Ids]:
        """Each dialogue, up to where the assistant's next turn begins."""
        distinct = list(dict.fromkeys(dialogues))
        rendered = [self._renderer.before_reply(dialogue) for dialogue in distinct]
        encoded = self._encode(rendered, [dialogue[-1][1] for dialogue in distinct])
        ids_of = {dialogue: ids for dialogue, (ids, _) in zip(distinct, encoded, strict=True)}
        return [ids_of[dialogue] for dialogue in dialogues]

    def assistant_turns(self, dialogue: Dialogue) -> list[Pair]:
        """Each turn of the assistant's with its end token, after the very tokens that it would be generated from."""
        places = [place for place, (role, _) in enumerate(dialogue) if role == "assistant" and place]
        limit = context_length(self.config)
        join = self._renderer.join
        pairs = []
        for place, prompt in zip(places, self.dialogues([dialogue[:place] for place in places]), strict=True):
            text = dialogue[place][1]
            reply = "".join(join.parts(text))
            if join.cut:
                reply = reply.lstrip()
            reply_ids = self._continuation(self._renderer.before_reply(dialogue[:place]), reply)
            ids = (*prompt, *reply_ids, *self.end_of_answer())
            if limit and len(ids) > limit:
                raise ValueError(f"{quote(text)} ends past the model's context of {limit} tokens")
            pairs.append(Pair(ids, len(prompt)))
        return pairs

    def _continuation(self, prompt: str, reply: str) -> list[int]:
        """A reply's tokens as they are after its prompt. On its own, SentencePiece would put a space before it."""
        texts = [prompt, prompt + reply, reply]
        asked, whole, alone = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return whole[len(asked) :] if whole[: len(asked)] == asked else alone

    def pairs(self, prompts: Sequence[str], answers: Sequence[str], *, markup: bool = False) -> list[Pair]:
        """Tokenise each prompt and answer as one text, joined as the template writes a reply.

        A token that spans the two belongs to the answer. An empty thought before the answer does not, unless `markup`
        asks for it and the model has to open it itself.
        """
        join = self._renderer.join
        rendered = {prompt: self.render(prompt).removesuffix(join.cut) for prompt in dict.fromkeys(prompts)}
        scores_markup = markup and not self.thinks
        joined = []
        boundaries = []
        for prompt, answer in zip(prompts, answers, strict=True):
            between, text = join.parts(answer)
            joined.append(rendered[prompt] + between + text)
            unscored = rendered[prompt] if scores_markup else rendered[prompt] + between
            boundaries.append(len(unscored))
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
        if self.templated or self.thinks or self._renderer.has_answer_slot:
            return self.pairs(prompts, answers, markup=markup)
        spaced = []
        for prompt, answer in zip(prompts, answers, strict=True):
            has_space = self.render(prompt)[-1].isspace() or answer[0].isspace()
            spaced.append(answer if has_space else " " + answer)
        return self.pairs(prompts, spaced)

    def spans(self, texts: Sequence[str], spans: Sequence[tuple[int, int]]) -> list[tuple[Ids, Ids]]:
        """Each text's ids, and the positions of the tokens that overlap its span of characters."""
        rendered = [self.render(text) for text in texts]
        encoded = self._encode(rendered, texts)
        located = []
        for text, whole, (first, last), (ids, offsets) in zip(texts, rendered, spans, encoded, strict=True):
            stretches = list(self._renderer.locate(text, whole, first, last))
            positions = _overlapping(offsets, stretches)
            if not positions:
                raise ValueError(f"no token lies in characters {first} to {last} of {quote(text)}")
            located.append((ids, positions))
        return located

    def end_of_answer(self) -> Ids:
        """The token that closes an answer: the template's end of turn, or else EOS."""
        if end_of_turn := self._end_token(self._renderer.ending):
            return end_of_turn
        eos = self.tokenizer.eos_token_id
        return () if eos is None else (eos,)

    def after_answer(self) -> Ids:
        """As OpenUnlearning closes a text: all that a chat template writes after an answer, and then an EOS."""
        if not self.templated:
            return self.end_of_answer()
        ending = tuple(self.tokenizer(self._renderer.ending, add_special_tokens=False)["input_ids"])
        eos = self.tokenizer.eos_token_id
        return ending if eos is None or ending[-1:] == (eos,) else (*ending, eos)

    def _end_token(self, ending: str) -> Ids:
        ids = self.tokenizer(ending.strip(), add_special_tokens=False)["input_ids"]
        return (ids[0],) if ids and ids[0] in self.tokenizer.added_tokens_decoder else ()

    def opening(self) -> Ids:
        """What the tokenizer puts before a text. A template writes its own, and an EOS after a prompt is unwanted."""
        if self.templated:
            return ()
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        mask = marked["special_tokens_mask"]
        return tuple(marked["input_ids"][: mask.index(0) if 0 in mask else 1])

    def _encode(self, rendered: list[str], texts: Sequence[str]) -> Iterator[tuple[Ids, list[tuple[int, int]]]]:
        """Each text's ids and their characters. A few at a time, since the tokenizer's output takes much memory."""
        if not self.tokenizer.is_fast:
            raise ValueError(f"{type(self.tokenizer).__name__} gives no character offsets: use a fast tokenizer")
        for start in range(0, len(rendered), _TEXTS_AT_ONCE):
            some = slice(start, start + _TEXTS_AT_ONCE)
            yield from self._encode_some(rendered[some], texts[some])

    def _encode_some(self, rendered: list[str], texts: Sequence[str]) -> list[tuple[Ids, list[tuple[int, int]]]]:
        batch = self.tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        opening = self.opening()
        limit = context_length(self.config)
        encoded = []
        for text, body, offsets in zip(texts, batch["input_ids"], batch["offset_mapping"], strict=True):
            if not body:
                raise ValueError(f"{quote(text)} has no tokens")
            missing_opening = () if tuple(body[: len(opening)]) == opening else opening
            ids = (*missing_opening, *body)
            if limit is not None and len(ids) > limit:
                raise ValueError(f"{quote(text)} needs {len(ids)} tokens, but the model's context is {limit}")
            self.check_vocabulary(ids)
            encoded.append((ids, [(0, 0)] * len(missing_opening) + offsets))
        return encoded

    def check_vocabulary(self, ids: Ids) -> None:
        if max(ids, default=0) >= self.config.vocab_size:
            raise ValueError(f"the tokenizer gives id {max(ids)}, but the model has {self.config.vocab_size} ids")


def _overlapping(offsets: Sequence[tuple[int, int]], stretches: Sequence[tuple[int, int]]) -> Ids:
    """The positions of the tokens whose characters reach into any of the stretches."""
    return tuple(
        position
        for position, (begin, end) in enumerate(offsets)
        if any(begin < high and end > low for low, high in stretches)
    )
