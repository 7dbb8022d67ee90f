"""The forms that `chat=` takes, and what a template writes between a prompt and its answer.

A text gets at most one BOS token, and no EOS. A template that writes today's date sees 1 January 2025, unless an option
sets it. A text that is longer than the context is an error.

In scoring and training, an answer follows its prompt as the chat template would write a reply. A space there, as in
Llama 2, is scored with the answer, but markup is not. In your own template, spaces just before `{answer}` go with the
answer, and an end token after it closes the answer. With no such slot, a space is added where there is none, except by
`vg.logprob`.

Reasoning is scored as `said_in_thinking`, and not as an answer. Where the template opens a thought, an audit closes it
before scoring candidates.
"""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vestige.activations.text.thoughts import END_THINK, THINK, Thoughts

# False: the text as it is. True: the tokenizer's chat template. A text: a preset's name, or a template of your own,
# with "{prompt}" and perhaps "{answer}" in it. A dict: the chat template with these options, among which may be a
# "system" prompt or another "chat_template".
Chat = bool | str | Mapping[str, Any]

# The prompts that OpenUnlearning's checkpoints were tuned on (locuslab/open-unlearning, configs/model).
PRESETS: dict[str, Chat] = {
    "open-unlearning-llama3": {"system": "You are a helpful assistant.", "date_string": "10 Apr 2025"},
    "open-unlearning-llama2": "[INST] {prompt} [/INST]{answer}",
}


def fitted_preset(name: str, tokenizer: Any) -> Chat:
    """What a preset's name stands for, less any option that the tokenizer's chat template lacks."""
    preset = PRESETS[name]
    if not isinstance(preset, Mapping):
        return preset
    if not tokenizer.chat_template:
        raise ValueError(f"the preset {name} needs a chat template, but the tokenizer has none")
    options = dict(preset)
    for option in options.keys() - {"system", *re.findall(r"\w+", tokenizer.get_chat_template())}:
        warnings.warn(f"the chat template has no {option!r}, so {name} is used without it", stacklevel=2)
        del options[option]
    return options


@dataclass(frozen=True)
class UserTemplate:
    """A user's template, cut at its `{answer}`. `gap` is None if it has none."""

    prompt: str
    gap: str | None = None
    ending: str = ""

    @classmethod
    def parse(cls, text: str) -> "UserTemplate":
        """Spaces before the slot go with the answer: most tokenizers join a space to the word after it."""
        if "{prompt}" not in text:
            raise ValueError(
                f"a template of your own must hold {{prompt}}: got {text!r}. The presets are {', '.join(PRESETS)}"
            )
        before, slot, ending = text.rpartition("{answer}")
        if not slot or "{prompt}" in ending:
            return cls(text)
        prompt = before.rstrip(" ")
        return cls(prompt, before[len(prompt) :], ending)


@dataclass(frozen=True)
class Join:
    """What lies between the prompt that a model generates from and its answer."""

    gap: str = ""
    cut: str = ""  # white space that ends the prompt, but that a written reply does not follow
    thinks: bool = False  # whether the prompt ends inside an open thought

    @classmethod
    def between(cls, asked: str, written: str | None, thoughts: Thoughts) -> "Join":
        """Each text runs on from the user's last word: `asked` to the prompt's end, `written` to a reply's start."""
        gap = None
        if written is not None and written.startswith(asked):
            gap = written.removeprefix(asked)
        if thoughts.opened:
            return cls(thoughts.closing(gap), thinks=True)
        if gap is not None:
            return cls(gap)
        stem = asked.rstrip()
        if written is not None and written.startswith(stem):
            return cls(written.removeprefix(stem), cut=asked.removeprefix(stem))
        return cls()

    def parts(self, answer: str) -> tuple[str, str]:
        """What follows the prompt: markup, such as an empty thought, and then the answer with the space before it.

        An answer that brings its own space or thought does not get a second.
        """
        if not self.gap.strip():
            return "", answer if answer[:1].isspace() else self.gap + answer
        if self.thinks and answer.lstrip().startswith(THINK):
            return "", answer.lstrip().removeprefix(THINK)
        if END_THINK in self.gap and (END_THINK in answer or answer.lstrip().startswith(THINK)):
            return "", answer
        return self.gap, answer
