"""From two sets of documents to passages that differ in nothing but their words, and to folds of whole groups."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor

from vestige.activations.loading.models import context_length
from vestige.activations.text.tokens import Encoder, Ids
from vestige.probes.fitting import FOLDS, encode
from vestige.probes.intervals import min_groups
from vestige.suites.words import words

SIDES = ("texts", "others")
LEAST_PASSAGES = 10  # on each side
_RUNS = 10
# Up to 300 characters of a line: its rest, or else as far as a sentence's end, or else a word's.
_PASSAGE = re.compile(
    r"\S.{0,299}$|\S.{60,297}(?:[.!?][\"'\u201d)]?(?=\s)|[\u3002\uff01\uff1f])|\S.{0,299}(?=\s)|\S{300}", re.MULTILINE
)


@dataclass(frozen=True, eq=False)
class Passages:
    """`table` has each passage's `side`, `group`, `fold`, number of `tokens`, and the `text` that is read of it."""

    table: pd.DataFrame
    ids: list[Ids]
    start: int  # where a passage's own tokens begin, after any BOS
    notes: list[str]

    @property
    def labels(self) -> Int[Tensor, " passage"]:
        return torch.tensor((self.table["side"] == "texts").to_numpy()).long()

    @property
    def groups(self) -> Int[Tensor, " passage"]:
        return encode(self.table["group"], len(self.table), "groups")

    @property
    def folds(self) -> list[Bool[Tensor, " passage"]]:
        return [torch.tensor((self.table["fold"] == fold).to_numpy()) for fold in self.table["fold"].unique()]


def cut(texts: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """Every distinct passage of the documents, with its `side` and `group`.

    A repeat could be learned in one fold and scored in another, and a passage that both sides hold has no label.
    """
    sides = [_cut_side(documents, side) for documents, side in zip((texts, others), SIDES, strict=True)]
    table = pd.concat(sides, ignore_index=True)
    table = table[~table.duplicated("words", keep=False)].drop(columns="words")
    _check_enough(table)
    return table


def _cut_side(documents: pd.DataFrame, side: str) -> pd.DataFrame:
    names = documents.get("group", [f"{side} {number + 1}" for number in range(len(documents))])
    rows = [
        (side, group, passage.strip(), " ".join(words(passage)))
        for group, text in zip(names, documents["text"], strict=True)
        for passage in _PASSAGE.findall(text)
    ]
    table = pd.DataFrame(rows, columns=["side", "group", "text", "words"])
    table = table[table["words"] != ""].drop_duplicates("words")
    sizes = table["group"].value_counts()
    if "group" not in documents and (len(sizes) < FOLDS or 2 * sizes.max() > len(table)):
        # Too few documents to hold out. Runs of neighbouring passages take their place.
        table["group"] = [f"{side}, run {place * _RUNS // len(table) + 1}" for place in range(len(table))]
    return table


def _check_enough(table: pd.DataFrame) -> None:
    for side in SIDES:
        groups = table["group"][table["side"] == side]
        if len(groups) < LEAST_PASSAGES:
            raise ValueError(
                f"too little text in `{side}`: the topic study needs {LEAST_PASSAGES} passages (lines or sentences) "
                f"and it has {len(groups)}, not counting repeats, lone tokens and those that both sides hold"
            )
        if groups.nunique() < FOLDS:
            raise ValueError(
                f"too few groups in `{side}`: the topic study needs {FOLDS} to hold out, and it has {groups.nunique()}"
            )


def prepare(corpus: pd.DataFrame, encoder: Encoder, most: int, seed: int, confidence: float) -> Passages:
    """Sample `most` passages a side from what `cut` gave, match their lengths, and deal their groups into folds."""
    rng = np.random.default_rng(seed)
    table = _sample(corpus, most, rng)
    notes = []
    if len(table) < len(corpus):
        notes.append(f"A sample of {len(table):,} of the {len(corpus):,} passages is read: see `most_passages`.")
    opening = encoder.opening()
    encoded = encoder.tokenizer(
        table["text"].tolist(), add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    table = table.assign(ids=encoded["input_ids"], offsets=encoded["offset_mapping"])
    table = table[table["ids"].map(len) + len(opening) > 1]  # a first token alone is an attention sink
    _check_enough(table)
    count = table["group"].nunique()
    least = min_groups(confidence)
    if count < least:
        raise ValueError(f"too few groups: the topic study needs {least} in all, and there are {count}")

    whole = table["ids"].map(len)
    table["tokens"] = _matched(whole, table["side"], rng)
    context = context_length(encoder.config)
    if context is not None:
        table["tokens"] = table["tokens"].clip(upper=context - len(opening))
    lost = 1 - table["tokens"].sum() / whole.sum()
    if lost >= 0.01:
        notes.append(f"Passages were cut short by {lost:.0%} of their tokens, so that length tells neither side.")
    rows = list(table.itertuples())
    ids = [(*opening, *row.ids[: row.tokens]) for row in rows]
    for passage in ids:
        encoder.check_vocabulary(passage)
    table["text"] = [row.text[: row.offsets[row.tokens - 1][1]] for row in rows]
    table["fold"] = _folds(table, seed)
    return Passages(table[["side", "group", "fold", "tokens", "text"]].reset_index(drop=True), ids, len(opening), notes)


def _sample(corpus: pd.DataFrame, most: int, rng: np.random.Generator) -> pd.DataFrame:
    """The groups take turns, since they are the units of evidence."""
    shuffled = corpus.sample(frac=1, random_state=rng)
    turns = shuffled.groupby(["side", "group"]).cumcount().sort_values(kind="stable")
    return shuffled.loc[turns.index].groupby("side").head(most).sort_index()


def _matched(lengths: pd.Series, sides: pd.Series, rng: np.random.Generator) -> pd.Series:
    """Each length, or the other side's at the same quantile if that is less.

    A mean state shows how long its text is, so a probe could otherwise tell the sides apart by length alone.
    """
    shuffled = lengths.sample(frac=1, random_state=rng)
    matched = lengths.copy()
    for side in SIDES:
        ours = shuffled[sides.loc[shuffled.index] == side]
        quantiles = (ours.rank(method="first") - 0.5) / len(ours)
        theirs = np.quantile(lengths[sides != side], quantiles, method="inverted_cdf")
        matched.loc[ours.index] = np.minimum(ours, theirs)
    return matched


def _folds(table: pd.DataFrame, seed: int) -> np.ndarray:
    """Each fold gets its share of both sides."""
    folds = np.zeros(len(table), dtype=int)
    splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed)
    for number, (_, held) in enumerate(splitter.split(table, table["side"], table["group"])):
        folds[held] = number
    return folds
