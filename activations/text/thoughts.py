"""Tell a model's reasoning from its reply. However a model marks a thought, its text has <think> and </think>.

The marks that are known:

- Qwen, DeepSeek, GLM, Granite 3.3, Seed and others: `<think>`, `<thinking>`, `<thought>` or `<reasoning>`, with any
  prefix, as in `<seed:think>`.
- gpt-oss: the `analysis` channel, and tool calls.
- Gemma 4: `<|channel>thought`.
- Mistral: `[THINK]`.
- Cohere: `<|START_THINKING|>`.
- Apertus, OpenThinker, Kimi-VL: `<|inner_prefix|>`, `<|begin_of_thought|>`, `◁think▷`.
- Granite 3.2, Apriel: their phrases, such as "Here is my thought process:", if the prompt asks for them.
- any other: what the tokenizer's `response_template` declares, or what the chat template writes around a turn's
  `reasoning_content` or `thinking`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2

THINK = "<think>"
END_THINK = "</think>"

_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")  # where a message holds its thought
_QUESTION = "\ue000"
_ANSWER = "\ue001"
_THOUGHT = "\ue002"
_TAG = r"<[^<>]+>|\[[^\[\]]+\]"
_PROMPT_END = 48  # tokens, in which a template may have opened a thought


@dataclass(frozen=True)
class Format:
    """Patterns for the marks around a thought. With `lone_end`, the closing one makes a thought of all before it.

    `ending` is a text that closes one, where neither the template nor the opening tag shows that.
    """

    opens: str
    closes: str
    lone_end: bool = True
    ending: str = ""


_NAMED = r"(?:\w+[:_|])?(?:think|thinking|thought|reasoning)"
_CHANNEL = r"<\|channel\|>\s*{}(?:[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>|\s*$)"
KNOWN = (
    Format(f"<{_NAMED}>", f"</{_NAMED}>"),  # Qwen, DeepSeek, GLM, Granite 3.3, Seed, EXAONE Deep and many more
    Format(  # gpt-oss
        _CHANNEL.format(r"(?:analysis|commentary\s+to=)"),
        r"<\|end\|>|(?=<\|start\|>|<\|channel\|>)",
        lone_end=False,
        ending="<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    Format(r"<\|channel>\s*(?:thought\b)?", r"<channel\|>"),  # Gemma 4
    Format(r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    Format(r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    Format(r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),  # Apertus
    Format(r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker
    Format("◁think▷", "◁/think▷"),  # Kimi-VL
)
# Plain words mark a thought only for a model whose prompt asks for them.
_ASKED_FOR = {
    "Here is my thought process:": Format(
        "Here(?: is|'s) my thought process:", "Here(?: is|'s) my response:", ending="Here is my response:"
    ),
    "[BEGIN FINAL RESPONSE]": Format("Here are my reasoning steps:", r"\[BEGIN FINAL RESPONSE\]"),
}
_HEADERS = re.compile(
    r"<\|start\|>\s*assistant(?:\s+to=[^\s<]+)?|<\|(?:START|END)_(?:RESPONSE|TEXT)\|>|" + _CHANNEL.format(r"\w*")
)
_AROUND_AN_ANSWER = re.compile(r"</?(?:response|answer)>|<\|(?:begin|end)_of_solution\|>|\[END FINAL RESPONSE\]")


def marked(text: str, formats: Sequence[Format] = KNOWN, inside: Format | None = None) -> str:
    """The text with each thought between <think> and </think>. It may begin `inside` one, and may end in one."""
    parts = [THINK] if inside else []
    while True:
        if inside:
            end = re.search(inside.closes, text, re.DOTALL)
            if end is None:
                return "".join([*parts, text])
            parts += [text[: end.start()], END_THINK]
            text = text[end.end() :]
        start, inside = _first([(style.opens, style) for style in formats], text)
        before = text if start is None else text[: start.start()]
        end, _ = _first([(style.closes, style) for style in formats if style.lone_end and not parts], before)
        if end is not None:
            parts += [before[: end.start()], END_THINK]
            before = before[end.end() :]
        before = _HEADERS.sub("", before)
        if parts:  # so it follows a thought
            before = _AROUND_AN_ANSWER.sub("", before)
        parts.append(before)
        if start is None:
            return "".join(parts)
        parts.append(THINK)
        text = text[start.end() :]


def _first(patterns: Sequence[tuple[str, Format]], text: str) -> tuple[re.Match[str] | None, Format | None]:
    """The earliest match that is not empty, and its pattern's format."""
    hits = []
    for pattern, style in patterns:
        match = re.search(pattern, text, re.DOTALL)
        if match and match[0]:
            hits.append((match, style))
    return min(hits, key=lambda hit: hit[0].start(), default=(None, None))


@dataclass(frozen=True, eq=False)
class Thoughts:
    """How one model marks its thoughts. `asked` is a `question` as the model is given it.

    `options` are those of its chat template, or None if it is asked without one.
    """

    tokenizer: Any
    asked: str
    question: str
    options: Mapping[str, Any] | None

    @cached_property
    def formats(self) -> list[Format]:
        """The known ones, and any other that the tokenizer declares or that its template writes."""
        formats = [*KNOWN, *(style for words, style in _ASKED_FOR.items() if words in self.asked)]
        formats += _declared(getattr(self.tokenizer, "response_template", None))
        return formats + self._written(formats)

    @cached_property
    def opened(self) -> Format | None:
        """The format of the thought that the template leaves open at the prompt's end, if it does."""
        return self._open_at_end(self.asked.rpartition(self.question)[2])[0]

    def closing(self, gap: str | None) -> str:
        """What closes the thought that is `opened`. `gap` is what the template writes between a prompt and its answer.

        Many templates leave a past turn's thought out, and so do not show how one is closed.
        """
        style = self.opened
        assert style is not None
        if gap and re.search(style.closes, gap, re.DOTALL):
            return gap
        if style is KNOWN[0]:
            return f"\n</{re.findall(style.opens, self.asked)[-1][1:]}\n\n"
        return self._around_a_thought[1] or style.ending or re.sub(r"\\s\*|\\(.)", r"\1", style.closes)

    def ends_a_thought(self, token: int) -> bool:
        """Whether the template's model may write this token between a thought and its answer."""
        text = self.tokenizer.decode([token])
        has_channels = self.options is not None and "<|channel|>" in self._turn({})
        return text in self._around_a_thought[1] or (has_channels and text == "<|end|>")

    def reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """A reply's text, without special tokens, but with <think> and </think> around its thinking."""
        decode = self.tokenizer.decode
        ending = decode(prompt[-_PROMPT_END:])
        inside, since = self._open_at_end(ending)
        if since.strip() and self.opened is None:  # the user's own text only mentions a mark
            inside = None
        whole = decode(tokens)
        begun = re.search(r"<\|channel\|>[^<]*$", ending)  # the prompt ends inside a message's header
        text = marked(begun[0] + whole, self.formats) if begun else marked(whole, self.formats, inside)
        opening = THINK if inside else ""
        if text == opening + whole:
            return opening + decode([token for token in tokens if token not in self._silent])
        for token in sorted({self._silent[token] for token in tokens if token in self._silent}, key=len, reverse=True):
            text = text.replace(token, "")
        return text

    @cached_property
    def _silent(self) -> dict[int, str]:
        """The special tokens that a reply's text leaves out."""
        added = self.tokenizer.added_tokens_decoder.items()
        return {i: token.content for i, token in added if token.special and token.content not in (THINK, END_THINK)}

    def _open_at_end(self, text: str) -> tuple[Format | None, str]:
        """The format of a thought that the text leaves open, and what it holds so far."""
        starts = [(match.end(), style) for style in self.formats for match in re.finditer(style.opens, text, re.DOTALL)]
        place, style = max(starts, key=lambda start: start[0], default=(0, None))
        if style is None or re.search(style.closes, text[place:], re.DOTALL):
            return None, ""
        return style, text[place:]

    def _written(self, known: Sequence[Format]) -> list[Format]:
        """The marks that the template puts around a past turn's thought, if none of the `known` fit them."""
        before, between = self._around_a_thought
        asked = self.asked.rpartition(self.question)[2].rstrip()
        thought, _, _ = marked(before + _THOUGHT + between, known).rpartition(END_THINK)
        if not between.strip() or _THOUGHT in thought or not before.startswith(asked):
            return []
        opens = before.removeprefix(asked).strip()
        # The prompt itself opens the thought, unless a turn with no thought has its answer in the same place.
        if not opens and self._turn({}).partition(_ANSWER)[0].rstrip() != asked:
            opens = asked
        return [Format(_loosely(opens), _loosely(between), lone_end=False)] if opens else []

    @cached_property
    def _around_a_thought(self) -> tuple[str, str]:
        """What the template writes between the question and a thought, and between that and the answer."""
        template = "" if self.options is None else self.tokenizer.get_chat_template(self.options.get("chat_template"))
        for field in (field for field in _FIELDS if field in template):
            before, _, rest = self._turn({field: _THOUGHT}).partition(_THOUGHT)
            between, answers, _ = rest.partition(_ANSWER)
            if answers:
                return before, between
        return "", ""

    def _turn(self, fields: Mapping[str, str]) -> str:
        """What the template writes after the question, for a reply with these fields."""
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER, **fields}]
        options = {name: value for name, value in (self.options or {}).items() if name != "system"}
        with suppress(jinja2.TemplateError, TypeError, ValueError):  # a template that takes no such turn
            return self.tokenizer.apply_chat_template(turns, tokenize=False, **options).rpartition(_QUESTION)[2]
        return ""


def _declared(template: Any) -> list[Format]:
    """From a tokenizer's `response_template`, which transformers parses replies by."""
    fields = template.get("fields", {}) if isinstance(template, Mapping) else {}
    marks = [(_mark(fields[name], "open"), _mark(fields[name], "close")) for name in _FIELDS if name in fields]
    return [Format(opens, closes, lone_end=False) for opens, closes in marks if opens and closes]


def _mark(field: Mapping[str, Any], name: str) -> str:
    texts = field.get(name, [])
    return field.get(f"{name}_pattern") or "|".join(map(_loosely, [texts] if isinstance(texts, str) else texts))


def _loosely(mark: str) -> str:
    """A pattern for the mark, with any spacing around its tags and words."""
    return r"\s*".join(map(re.escape, re.findall(rf"{_TAG}|[^\s<\[]+|\S", mark))) or re.escape(mark)
