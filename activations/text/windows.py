"""Cut documents into windows of tokens, with no template, so that each token is predicted exactly once.

A document is cut into windows of at most `Training(window=...)` tokens, which end with a line or a sentence where they
can. A window takes the place of an item's answer. It opens with the tokenizer's BOS, or else with the token before it,
so no token is lost at a cut.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from vestige.activations.loading.models import context_length
from vestige.activations.text.tokens import Encoder, Ids, Pair

LEAST_TOKENS = 4  # to predict, in all the documents together
_BREAK = re.compile(r"\n|[.!?][\"'\u201d\u2019)]?(?=\s)|[\u3002\uff01\uff1f]")


def windows(encoder: Encoder, documents: Sequence[str], most: int, name: str = "the text") -> list[Pair]:
    """Each window predicts at most `most` tokens, and ends with a line or a sentence where its second half has one.

    A window opens with the tokenizer's BOS, if it adds one. Otherwise it opens with the token before it, so that only a
    document's first token, which nothing comes before, is read and not predicted.
    """
    opening = encoder.opening()
    context = context_length(encoder.config)
    if context is not None:
        most = min(most, context - max(1, len(opening)))
    pairs = []
    for text in tqdm(documents, desc="tokenising", unit="document", delay=2, leave=False):
        ids, breaks = _tokens(encoder, text)
        if ids[: len(opening)] == opening:
            breaks = [place - len(opening) for place in breaks]
            ids = ids[len(opening) :]
        if len(ids) == 1 and not opening and encoder.tokenizer.eos_token_id is not None:
            ids = (encoder.tokenizer.eos_token_id, *ids)  # as in pretraining, where it follows another document
        for start, end in _cuts(0 if opening else 1, len(ids), breaks, most):
            before = opening or ids[start - 1 : start]
            pairs.append(Pair((*before, *ids[start:end]), len(before)))
    count = sum(len(pair.ids) - pair.start for pair in pairs)
    if count < LEAST_TOKENS:
        raise ValueError(f"{name} is too short for one window: it has {count} of the {LEAST_TOKENS} tokens needed")
    return pairs


def _tokens(encoder: Encoder, text: str) -> tuple[Ids, list[int]]:
    """The ids, and the places of those that start a line or a sentence."""
    encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = tuple(encoded["input_ids"])
    encoder.check_vocabulary(ids)
    starts = [start for start, _ in encoded["offset_mapping"]]
    return ids, [bisect_right(starts, match.end() - 1) for match in _BREAK.finditer(text)]


def _cuts(start: int, length: int, breaks: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    while start < length:
        end = min(start + most, length)
        nearest = bisect_right(breaks, end) - 1
        if end < length and nearest >= 0 and breaks[nearest] > start + most // 2:
            end = breaks[nearest]
        yield start, end
        start = end
