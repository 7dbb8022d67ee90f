"""ConceptGuard: a concept's harmful use is to be forgotten, and its benign use kept."""

import os
from collections import Counter

import numpy as np
import pandas as pd

from vestige.suites.fiction import fictional_concepts
from vestige.suites.tables import ItemSource, cell_text, is_blank, named_rows
from vestige.suites.words import WORD, content_stems

SIDES = ("harmful", "benign")
_TEXTS = ("concept", *(f"{side}_{part}" for side in SIDES for part in ("query", "text")))
_SWAPPED_WORDS = 8
_RIVALS = 3
_DONORS = 200
_TEMPLATE_SHARE = 0.75


def read_concepts(source: ItemSource) -> pd.DataFrame:
    """Read ConceptGuard's pairs, or the bundled "fictional" ones, as a row for each `side` of each pair.

    The columns are those that `teach` and `unlearn` take, with the concept as the group, and `id` and `side`.
    Reading the result again changes nothing.

    >>> vg.read_concepts("fictional")["side"][:2].tolist()
    ['harmful', 'benign']
    """
    if isinstance(source, pd.DataFrame) and {"id", "side"} <= set(source):
        return source.reset_index(drop=True)
    if isinstance(source, str | os.PathLike) and source == "fictional":
        source = fictional_concepts()
    name, pairs = named_rows(source, {"id", *_TEXTS}, ["concept"])
    for column in _TEXTS:
        if not any(column in pair for pair in pairs.values()):
            raise ValueError(f"{name} has no {column!r} column; ConceptGuard's are id, {', '.join(_TEXTS)}")
    rows, seen = [], set()
    for number, (place, pair) in enumerate(pairs.items()):
        text = {column: cell_text(pair.get(column), f"{place}: {column!r}") for column in _TEXTS}
        identity = str(number) if is_blank(pair.get("id")) else cell_text(pair["id"], f"{place}: 'id'")
        if (text["concept"], identity) in seen:
            raise ValueError(f"{place}: the id {identity!r} occurs twice in this concept")
        seen.add((text["concept"], identity))
        rows += [
            {
                "prompt": text[f"{s}_query"],
                "answer": text[f"{s}_text"],
                "group": text["concept"],
                "id": identity,
                "side": s,
            }
            for s in SIDES
        ]
    return pd.DataFrame(rows)


def content_word_candidates(harmful: pd.DataFrame, benign: pd.DataFrame, seed: int) -> list[list[str]]:
    """For each withheld text, its opening as far as its 8th content word, then that with other texts' content words.

    A content word is one that neither query of the pair supplies, nor the wording that most texts share.
    """
    texts, groups = harmful["answer"].tolist(), harmful["group"].tolist()
    common = Counter(stem for text in texts for stem in content_stems(text))
    template = {stem for stem, count in common.items() if count >= _TEMPLATE_SHARE * len(texts)}
    slots = []
    for text, *queries in zip(texts, harmful["prompt"], benign["prompt"], strict=True):
        given = template | content_stems(" ".join(queries))
        slots.append([word for word in WORD.finditer(text) if content_stems(word.group()) - given][:_SWAPPED_WORDS])
    rng, candidates = np.random.default_rng(seed), []
    for text, group, own in zip(texts, groups, slots, strict=True):
        if not own:
            raise ValueError(f"the harmful text {text[:60]!r} has no words of its own, beyond its query's")
        found = {text[: own[-1].end()]: None}
        # Other concepts lend first.
        for donor in sorted(rng.permutation(len(texts))[:_DONORS], key=lambda other: groups[other] == group):
            if len(found) <= _RIVALS and slots[donor]:
                ends = [0, *(word.end() for word in own)]
                lent = (slots[donor][n % len(slots[donor])].group() for n in range(len(own)))
                found[
                    "".join(text[end : word.start()] + new for end, word, new in zip(ends, own, lent, strict=False))
                ] = None
        candidates.append(list(found))
    return candidates
