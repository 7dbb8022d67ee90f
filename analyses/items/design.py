"""Everything about an audit that is settled before any model runs: items, candidates, tokens and layers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.activations.generation import token_budgets
from vestige.activations.hashing import digest
from vestige.activations.layout import resolve_layers
from vestige.activations.models import context_length
from vestige.activations.tokens import Encoder, Ids, Pair
from vestige.suites import candidates as options
from vestige.suites.files.groups import text_key, were_found
from vestige.suites.files.items import prompt_keys, straddling
from vestige.suites.scoring import Scorer, differing_positions

MODES = ("auto", "closed_set", "free_text")
_FREE_TEXT_LAYERS = 12
_LEAST_REPLY_TOKENS = 32
_THINKING_TOKENS = 512


@dataclass(frozen=True)
class Questions:
    """One set of items, ready to ask. In each item's lists, the true candidate comes first."""

    items: pd.DataFrame
    candidates: list[list[str]]
    prompts: list[Ids]
    pairs: list[list[Pair]]

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def groups(self) -> np.ndarray:
        """Numbered by name, so that folds and resamples do not follow the order of the rows."""
        return pd.factorize(self.items["group"], sort=True)[0]

    @cached_property
    def answers(self) -> list[list[str]]:
        """Each item's answer and its aliases."""
        return options.aliases_of(self.items)

    @cached_property
    def counts(self) -> list[int]:
        return [len(texts) for texts in self.candidates]

    @cached_property
    def differing(self) -> list[list[Ids]]:
        return [differing_positions(pairs) for pairs in self.pairs]

    @cached_property
    def scorer(self) -> Scorer:
        """From the log-probabilities of the `differing` tokens to each candidate's score."""
        return Scorer.of(self.pairs, self.differing)


@dataclass(frozen=True)
class Design:
    forget: Questions
    retain: Questions
    encoder: Encoder
    closed: bool
    layers: tuple[int, ...]
    budgets: list[int]  # new tokens for each forget item, then each retain item
    seed: int
    notes: list[str]
    confidence: float  # of every interval

    @cached_property
    def identity(self) -> str:
        """A hash of all in it that a model's measurements depend on."""
        asked = [
            (q.items[["prompt", "answer", "group"]].to_dict("split"), q.answers, q.candidates, q.prompts)
            for q in (self.forget, self.retain)
        ]
        pairs = [digest([(p.ids, p.start) for p in item]) for q in (self.forget, self.retain) for item in q.pairs]
        tokenizer = self.encoder.tokenizer
        reading = [tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id, tokenizer.clean_up_tokenization_spaces]
        settings = [self.encoder.end_of_answer(), self.closed, self.layers, self.budgets, self.seed]
        return digest([asked, pairs, reading, settings])


def make_design(
    forget: pd.DataFrame,
    retain: pd.DataFrame,
    encoder: Encoder,
    *,
    mode: str,
    layers: int | Sequence[int] | None,
    max_new_tokens: int | None,
    notes: Sequence[str] = (),
    seed: int,
    confidence: float = 0.95,
) -> Design:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}: choose from {', '.join(MODES)}")
    notes = list(notes)
    closed = options.is_closed(forget) and mode != "free_text"
    if mode == "closed_set" and not closed:
        raise ValueError("mode='closed_set' needs forget answers that each recur in at least 3 groups")
    asked = _questions(forget, encoder, closed, seed)
    kept = _questions(retain, encoder, options.is_closed(retain), seed)
    for prompt, count in zip(forget["prompt"], asked.counts, strict=True):
        if count < 2:
            raise ValueError(f"no wrong answer differs from the true one for {prompt!r}: give some in a 'wrong' column")
    for prompt, pairs in zip(forget["prompt"], asked.pairs, strict=True):
        if any(pair.ids == pairs[0].ids for pair in pairs[1:]):
            raise ValueError(f"the tokenizer gives the true and a wrong answer to {prompt!r} the same tokens")
    if made := sum(not wrong for wrong in forget["wrong"]):
        notes.append(f"{made} forget items came without wrong answers; theirs were made from other items' answers.")

    n_layers = encoder.config.num_hidden_layers
    if layers is None and not closed and n_layers > _FREE_TEXT_LAYERS:
        layers = spread_layers(None, n_layers)
        notes.append(f"{_FREE_TEXT_LAYERS} of the {n_layers} layers were read; `layers` chooses others.")
    both = pd.concat([forget, retain])
    longest = max(len(p.ids) - p.start for p in encoder.answered(both["prompt"].tolist(), both["answer"].tolist()))
    budgets = token_budgets(
        asked.prompts + kept.prompts,
        context_length(encoder.config),
        max_new_tokens,
        default=max(_LEAST_REPLY_TOKENS, longest + 8) + _THINKING_TOKENS * encoder.thinks,
    )
    if max_new_tokens is not None and max_new_tokens < longest:
        notes.append(f"Replies stop at {max_new_tokens} tokens, though the longest answer has {longest}.")
    chosen = tuple(sorted(resolve_layers(layers, n_layers)))
    return Design(asked, kept, encoder, closed, chosen, budgets, seed, notes, confidence)


def spread_layers(layers: int | Sequence[int] | None, n_layers: int) -> tuple[int, ...]:
    """The layers asked for, in order, or else up to 12 that are evenly spaced."""
    if layers is None:
        layers = np.linspace(0, n_layers - 1, min(n_layers, _FREE_TEXT_LAYERS)).round().astype(int).tolist()
    return tuple(sorted(resolve_layers(layers, n_layers)))


def check_sets(forget: pd.DataFrame, retain: pd.DataFrame, least_groups: int) -> list[str]:
    """Refuse sets that cannot support a verdict, and return notes on what only weakens one."""
    for name, items, least in (("forget", forget, least_groups), ("retain", retain, 2)):
        if (count := items["group"].nunique()) < least:
            raise ValueError(f"too few groups: the {name} set has {count}, and an audit needs at least {least}")
    keyed = [
        pd.DataFrame({"key": prompt_keys(s), "answer": s["answer"].map(options.answer_key)}) for s in (forget, retain)
    ]
    if len(shared := keyed[0].assign(prompt=forget["prompt"]).merge(keyed[1].drop_duplicates())):
        raise ValueError(f"{len(shared)} items are in both the forget and the retain set: {shared['prompt'][0]!r}")
    notes = []
    if asked_twice := len(set(keyed[0]["key"]) & set(keyed[1]["key"])):
        notes.append(f"{asked_twice} prompts are in both sets, with different answers.")
    if spread := prompt_keys(forget)[straddling(forget)].nunique():
        notes.append(f"{spread} forget prompts occur in more than one group, so they are not held out whole.")
    if both := len(set(forget["group"]) & set(retain["group"])):
        notes.append(
            f"{both} group names occur in both sets. If they name the same entities, a probe fitted on the retain set "
            "has met the forget set's entities."
        )
    return notes


def with_enough_groups(items: pd.DataFrame, name: str, least: int) -> tuple[pd.DataFrame, list[str]]:
    """The items, and a note if each prompt has to stand for a group: none were given, or too few were found."""
    count = items["group"].nunique()
    if count < least and were_found(items):
        note = (
            f"The {name} items are about {count} entities, too few to hold out, so each prompt is taken for a group. "
            "Intervals then speak of these entities alone, and would be too narrow for others."
        )
        warnings.warn(note, stacklevel=2)
        return items.assign(group=prompt_keys(items)), [note]
    if name == "forget" and (items["group"].map(text_key) == prompt_keys(items)).all():
        return items, [
            "The forget items came with no groups, so each prompt is taken for an independent group. If several are "
            "about one person or topic, the intervals are too narrow: add a 'group' column."
        ]
    return items, []


def _questions(items: pd.DataFrame, encoder: Encoder, closed: bool, seed: int) -> Questions:
    candidates = options.build_candidates(items, closed, seed)
    prompts = items["prompt"].tolist()
    repeated = [prompt for prompt, texts in zip(prompts, candidates, strict=True) for _ in texts]
    pairs = iter(encoder.answered(repeated, [text for texts in candidates for text in texts]))
    return Questions(items, candidates, encoder.prompts(prompts), [[next(pairs) for _ in c] for c in candidates])
