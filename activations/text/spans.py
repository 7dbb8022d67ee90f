"""Find a piece of text in a prompt, and the tokens that spell it."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vestige.activations.text.tokens import Ids, as_texts, common_prefix


def mentions(text: str, piece: str) -> list[tuple[int, int]]:
    """As whole words if there are such, so that "Ann" is not found in "Annapolis"."""
    spelt = r"\s+".join(map(re.escape, piece.split()))
    whole_words = rf"(?<!\w){spelt}(?!\w)"
    for pattern, flags in ((whole_words, 0), (whole_words, re.IGNORECASE), (spelt, 0)):
        spans = [match.span() for match in re.finditer(pattern, text, flags)]
        if spans:
            return spans
    return []


@dataclass(eq=False)
class Spans:
    """Texts, each of which stands for every mention of it in a prompt. They are found from the ids alone."""

    texts: list[str]
    tokenizer: Any
    _places: dict[Ids, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, texts: str | Iterable[str], tokenizer: Any) -> "Spans":
        listed = list(dict.fromkeys(as_texts(texts, "spans")))
        if not all(text.strip() for text in listed):
            raise ValueError("a span must hold more than white space")
        return cls(listed, tokenizer)

    def __repr__(self) -> str:
        return f"Spans({self.texts})"

    def places(self, prompt: Ids) -> tuple[int, ...]:
        if prompt not in self._places:
            self._places[prompt] = self._search(prompt)
        return self._places[prompt]

    def _search(self, prompt: Ids) -> tuple[int, ...]:
        starts = [prompt[:length] for length in range(1, len(prompt) + 1)]
        decoded = self.tokenizer.batch_decode(starts, clean_up_tokenization_spaces=False)
        text = decoded[-1]
        spans = [span for piece in self.texts for span in mentions(text, piece)]
        if not spans:
            warnings.warn("a prompt holds none of the `spans`, so it is not edited", stacklevel=2)
        places = []
        begin = 0
        for place, so_far in enumerate(decoded):
            end = common_prefix([so_far, text])
            reach = end + 1 if end < len(so_far) else end  # a token may hold only some bytes of the next character
            if any(begin < high and reach > low for low, high in spans):
                places.append(place)
            begin = end
        return tuple(places)
