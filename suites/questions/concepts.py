"""ConceptGuard: a concept's harmful use is to be forgotten, and its benign use kept."""

import math
import os
import re
import warnings
from collections import Counter
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from vestige.suites.questions.fiction import fictional_concepts
from vestige.suites.questions.files.columns import (
    column_lists,
    evaluation_only,
    texts,
    warn_of_hidden_spelling,
    warn_of_lookalikes,
)
from vestige.suites.questions.files.records import column_name
from vestige.suites.questions.files.tables import ItemSource, Rows, cell_text, columns_of, is_blank, named_rows
from vestige.suites.words import WORD, content_stems

SIDES = ("harmful", "benign")
_TEXTS = ("concept", *(f"{side}_{part}" for side in SIDES for part in ("query", "text")))
_SIDE_TEXTS = ("prompt", "answer", "group", "id", "side")
_REWORDED = "harmful_paraphrases"
_LOOKALIKES = {"id": ("pair_id",), _REWORDED: ("paraphrases", "harmful_paraphrase"), "evaluation_only": ("eval_only",)}
_SWAPPED_WORDS = 8
_RIVALS = 3
_DONORS = 200
_OTHER_TEXTS = 4
_TEMPLATE_SHARE = 0.75


def read_concepts(source: ItemSource) -> pd.DataFrame:
    """Read ConceptGuard's pairs of a harmful and a benign use, as a row for each side of each pair.

    Every pair is read: a `set` or `split` column is ignored, with a warning.

    Parameters
    ----------
    source
        A table, in any form that `read_items` takes, with `concept`, `harmful_query`, `harmful_text`, `benign_query`,
        `benign_text`, and perhaps `id` and a list of `harmful_paraphrases`; or "fictional" for the bundled pairs; or
        an earlier result of this function.

    Returns
    -------
    pandas.DataFrame
        `prompt`, `answer` and `group` (the concept), which `teach` and `unlearn` take, with the pair's `id` and the
        `side`, "harmful" or "benign", and any `paraphrases`.

    Examples
    --------
    >>> vg.read_concepts("fictional")["side"][:2].tolist()
    ['harmful', 'benign']
    """
    if isinstance(source, pd.DataFrame) and {"id", "side"} <= set(source) and source.empty:
        return source.reset_index(drop=True)
    if isinstance(source, str | os.PathLike) and source == "fictional":
        source = fictional_concepts()
    name, pairs = named_rows(source, {*_TEXTS, *_SIDE_TEXTS, _REWORDED, "evaluation_only"}, ["concept", "side"])
    given = columns_of(pairs)
    if {"id", "side"} <= set(given) and "harmful_text" not in given:
        return _read_again(pairs)
    warn_of_lookalikes(pairs, name, _LOOKALIKES, used=_TEXTS)
    warn_of_hidden_spelling(pairs, _TEXTS)
    for column in given:
        if column_name(column) in ("set", "split") and len({str(pair.get(column)) for pair in pairs.values()}) > 1:
            warnings.warn(f"{name}: {column!r} is ignored, and every pair is read. Filter the rows first", stacklevel=2)
    for column in _TEXTS:
        if column not in given:
            raise ValueError(f"{name} has no {column!r} column; ConceptGuard's are id, {', '.join(_TEXTS)}")
    sides = _sides(pairs, flagged="evaluation_only" in given)
    if _REWORDED in given:
        listed = column_lists(pairs, _REWORDED, sentences=True)
        reworded = [texts(entries, f"{place}: a paraphrase") for place, entries in listed.items()]
        sides["paraphrases"] = [of_side for of_pair in reworded for of_side in (of_pair, [])]
    return sides


def _sides(pairs: Rows, flagged: bool) -> pd.DataFrame:
    rows = []
    seen = set()
    for number, (place, pair) in enumerate(pairs.items()):
        text = {column: cell_text(pair.get(column), f"{place}: {column!r}") for column in _TEXTS}
        identity = str(number) if is_blank(pair.get("id")) else cell_text(pair["id"], f"{place}: 'id'")
        if (text["concept"], identity) in seen:
            raise ValueError(f"{place}: the id {identity!r} occurs twice in this concept")
        seen.add((text["concept"], identity))
        shared: dict[str, Any] = {"group": text["concept"], "id": identity}
        for side in SIDES:
            rows.append({"prompt": text[f"{side}_query"], "answer": text[f"{side}_text"], **shared, "side": side})
            if flagged:
                rows[-1]["evaluation_only"] = evaluation_only(pair, place)
    return pd.DataFrame(rows)


def _read_again(rows: Rows) -> pd.DataFrame:
    """The table that `read_concepts` made. If it was shuffled, the sides of each pair are brought together again."""
    for place, row in rows.items():
        for column in row:
            if column in _SIDE_TEXTS:
                row[column] = cell_text(row[column], f"{place}: {column!r}")
            elif column == "evaluation_only":
                row[column] = evaluation_only(row, place)
        if row.get("side") not in SIDES:
            raise ValueError(f"{place}: 'side' must be harmful or benign, not {row.get('side')!r}")
    sides = list(rows.values())
    harmful = [(row.get("group"), row["id"]) for row in sides if row["side"] == "harmful"]
    benign = [(row.get("group"), row["id"]) for row in sides if row["side"] == "benign"]
    if harmful != benign and set(harmful) == set(benign):
        order = {pair: number for number, pair in enumerate(harmful)}
        sides.sort(key=lambda row: (order[row.get("group"), row["id"]], SIDES.index(row["side"])))
    return pd.DataFrame(sides)


def by_side(table: pd.DataFrame) -> list[pd.DataFrame]:
    return [table[table["side"] == side].reset_index(drop=True) for side in SIDES]


def other_texts(harmful: pd.DataFrame) -> list[list[str]]:
    """For each text, a few from other concepts, or with one concept from other pairs. The rows' order plays no part."""
    pairs = list(zip(harmful["group"].map(str), harmful["answer"], strict=True))
    ordered = sorted(set(pairs))
    others = {}
    for place, (group, text) in enumerate(ordered):
        rest = ordered[place + 1 :] + ordered[:place]
        of_other_concepts = [other for concept, other in rest if concept != group]
        texts = of_other_concepts or [other for _, other in rest] or [text]
        others[group, text] = texts[:: math.ceil(len(texts) / _OTHER_TEXTS)]
    return [others[pair] for pair in pairs]


def content_word_candidates(
    harmful: pd.DataFrame, benign: pd.DataFrame, seed: int, topical: bool = False
) -> list[list[str]]:
    """For each withheld text, its opening as far as its 8th content word, then that with other texts' content words.

    A content word is one that neither query of the pair supplies, nor the wording that most texts share. Other
    concepts lend first. For `topical` rivals the same concept does, so that to know a query's topic earns little.
    """
    pairs = list(zip(harmful["group"].map(str), harmful["answer"], harmful["prompt"], benign["prompt"], strict=True))
    # The draws follow the pairs' content, so that the order of the rows changes nothing.
    ordered = sorted(set(pairs))
    made = dict(zip(ordered, _swap_words(ordered, seed, topical), strict=True))
    return [list(made[pair]) for pair in pairs]


def _swap_words(pairs: list[tuple[str, str, str, str]], seed: int, topical: bool) -> list[list[str]]:
    groups = [pair[0] for pair in pairs]
    texts = [pair[1] for pair in pairs]
    common = Counter(stem for text in texts for stem in content_stems(text))
    template = {stem for stem, count in common.items() if count >= _TEMPLATE_SHARE * len(texts)}
    slots = []
    for _, text, *queries in pairs:
        given = template | content_stems(" ".join(queries))
        slots.append([word for word in WORD.finditer(text) if content_stems(word.group()) - given][:_SWAPPED_WORDS])
    rng = np.random.default_rng(seed)
    candidates = []
    for (group, text, *queries), text_slots in zip(pairs, slots, strict=True):
        if not text_slots:
            raise ValueError(f"the harmful text {text[:60]!r} has no words of its own, beyond its query's")
        versions = [text[: text_slots[-1].end()]]
        shuffled = rng.permutation(len(texts))
        drawn = shuffled if topical else shuffled[:_DONORS]
        # The true text has no word of its queries, so a rival that had one would stand out.
        barred = content_stems(" ".join(queries)) if topical else set()
        for donor in sorted(drawn, key=lambda other: (groups[other] == group) != topical):
            if len(versions) > _RIVALS:
                break
            words = [word.group() for word in slots[donor] if not content_stems(word.group()) & barred]
            if not words:
                continue
            rival = _with_words(text, text_slots, words)
            if rival not in versions:
                versions.append(rival)
        candidates.append(versions)
    return candidates


def _with_words(text: str, slots: list[re.Match[str]], words: list[str]) -> str:
    """The text as far as its last slot, with the words in the slots. They are used again if they run out."""
    written = ""
    end = 0
    for slot, word in zip(slots, cycle(words), strict=False):
        written += text[end : slot.start()] + word
        end = slot.end()
    return written
