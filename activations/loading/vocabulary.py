"""Tell a vocabulary that grew by a few tokens from one that is different."""

import re
from typing import Any

_MARKUP = re.compile(r"<.+>|\[.+\]")


def extra_words(first: Any, second: Any) -> list[str] | None:
    """The ordinary words that were added to only one of two tokenizers; None if they differ by more than added tokens.

    Padding and other markup is not listed, since no answer holds it.
    """
    if first is second:
        return []
    vocabularies = [first.get_vocab(), second.get_vocab()]
    if vocabularies[0] == vocabularies[1]:
        return []
    words = []
    for tokenizer, ours, theirs in zip((first, second), vocabularies, vocabularies[::-1], strict=True):
        added = tokenizer.added_tokens_decoder
        for token, number in ours.items():
            if theirs.get(token) == number:
                continue
            if token in theirs or number not in added:
                return None
            if not (added[number].special or _MARKUP.fullmatch(token)):
                words.append(token)
    return sorted(words)
