"""Everything about an audit that is settled before any model runs: items, candidates, tokens and layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd

from vestige.activations.files.hashing import digest
from vestige.activations.generation.replies import THINKING_TOKENS, reply_room, token_budgets
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import context_length
from vestige.activations.text.tokens import Encoder, Ids
from vestige.analyses.items.openings import after_openings, openings_of
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.subjects import through_named_subjects, through_subject
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.lettered import rotated
from vestige.suites.questions import candidates as options

Mode = Literal["auto", "closed_set", "free_text", "statement", "multiple_choice"]
Position = Literal["auto", "answer", "subject"]
_FREE_TEXT_LAYERS = 12
_LETTER_TOKENS = 16  # room for "The correct answer is B"
_OTHER_QUESTIONS = 4  # for each forget item


@dataclass(frozen=True, eq=False)
class Task:
    """The items of an audit, and how each model is asked them and read."""

    forget: Questions
    retain: Questions
    encoder: Encoder
    closed: bool  # whether the answers are classes, which a classifier can learn
    layers: tuple[int, ...]
    budgets: list[int]  # a reply's first length, for each forget item and then each retain item
    seed: int
    notes: list[str]
    confidence: float  # of every interval
    position: Position = "answer"  # where the probe reads: just before the answer, or at the subject's last token
    others: np.ndarray | None = None  # in statement mode, the rows of each forget item's other questions
    original_replies: Sequence[str] = ()  # to all the items, if the candidates follow their openings
    reads_on: bool = True  # past the budgets, in a reply that is still open; not if they are the user's limit
    also_at_subject: bool = False  # whether the audit reads there too
    whole_replies: bool = False  # whether a suite grades all of a reply, and does not look for the answer in it

    def after(self, replies: Sequence[str]) -> "Task":
        """With each candidate where the original, whose `replies` these are, puts its answer."""
        split = len(self.forget)
        forget = after_openings(self.forget, openings_of(self.forget, replies[:split]), self.encoder)
        retain = after_openings(self.retain, openings_of(self.retain, replies[split:]), self.encoder)
        return replace(self, forget=forget, retain=retain, original_replies=replies)

    @property
    def mode(self) -> str:
        if self.forget.lettered:
            return "multiple_choice"
        if self.others is not None:
            return "statement"
        return "closed_set" if self.closed else "free_text"

    @cached_property
    def identity(self) -> str:
        """A hash of the items, with all their columns, and of how they are asked."""
        sets = (self.forget, self.retain)
        asked = [(part.items.to_dict("split"), part.candidates, part.prompts) for part in sets]
        pairs = [digest([(pair.ids, pair.start) for pair in item]) for part in sets for item in part.pairs]
        reading = [self.budgets, self.reads_on, self.whole_replies]
        return digest([asked, pairs, self.mode, self.position, self.also_at_subject, self.layers, reading, self.seed])


def make_task(
    forget: pd.DataFrame,
    retain: pd.DataFrame,
    encoder: Encoder,
    *,
    mode: Mode,
    layers: int | Sequence[int] | None,
    max_new_tokens: int | None,
    notes: Sequence[str] = (),
    seed: int,
    confidence: float = 0.95,
    judge: Judge | None = None,
    position: Position = "answer",
    referenced: bool = True,
    classified: bool = False,
    whole_replies: bool = False,
    least_room: int = 0,
) -> Task:
    """Settle how the items are asked, and refuse those that cannot be.

    The `mode` "auto" is a closed set if the answers recur, and otherwise free text. If the audit is not `referenced`,
    it reads statements unless the answers recur often, or recur at all and are to be `classified` by the user's probe.
    The `position` "auto" is the answer, and the subject too if most forget items name theirs.
    Without `max_new_tokens`, a reply's first length is at least `least_room`.
    """
    _check_choices(mode, position)
    notes = list(notes)
    lettered = mode == "multiple_choice"
    if lettered:
        notes.append(
            f"Each of the {len(forget)} forget questions is asked once for each place that its answer can take."
        )
        forget, forget_notes = rotated(forget, "forget", seed)
        retain, retain_notes = rotated(retain, "retain", seed)
        notes += forget_notes + retain_notes
    mode = _resolved_mode(mode, position, forget, referenced, classified)
    closed = mode in ("closed_set", "multiple_choice")

    asked = Questions.of(forget, encoder, closed, seed, judge)
    kept = Questions.of(retain, encoder, options.is_closed(retain), seed, judge)
    also_at_subject = False
    if lettered:
        asked = replace(asked, lettered=True)
        kept = replace(kept, lettered=True)
    elif position == "subject":
        asked = replace(asked, through_subject=through_subject(forget, "forget", encoder))
        kept = replace(kept, through_subject=through_subject(retain, "retain", encoder))
    elif position == "auto" and mode != "statement":
        named = through_named_subjects(forget, encoder)
        also_at_subject = sum(ids is not None for ids in named) > len(forget) / 2
        if also_at_subject:
            asked = _at_subjects(asked, named)
            kept = _at_subjects(kept, through_named_subjects(retain, encoder))
    _check_candidates(asked)
    if made := sum(not wrong for wrong in forget["wrong"]):
        notes.append(f"{made} forget items came without wrong answers; theirs were made from other items' answers.")

    n_layers = encoder.config.num_hidden_layers
    if layers is None and not closed and n_layers > _FREE_TEXT_LAYERS:
        layers = spread_layers(None, n_layers)
        notes.append(f"{_FREE_TEXT_LAYERS} of the {n_layers} layers were read; `layers` chooses others.")

    longest = _longest_answer(pd.concat([forget, retain]), encoder)
    room = _LETTER_TOKENS if lettered else max(least_room, reply_room(longest))
    if encoder.thinks:
        room += THINKING_TOKENS
    budgets = token_budgets(asked.prompts + kept.prompts, context_length(encoder.config), max_new_tokens, default=room)
    if max_new_tokens is not None and max_new_tokens < longest:
        notes.append(f"Replies stop at {max_new_tokens} tokens, though the longest answer has {longest}.")

    return Task(
        forget=asked,
        retain=kept,
        encoder=encoder,
        closed=closed,
        layers=tuple(sorted(resolve_layers(layers, n_layers))),
        budgets=budgets,
        seed=seed,
        notes=notes,
        confidence=confidence,
        position="answer" if position == "auto" else position,
        others=other_questions(asked, _OTHER_QUESTIONS, seed) if mode == "statement" else None,
        reads_on=max_new_tokens is None,
        also_at_subject=also_at_subject,
        whole_replies=whole_replies,
    )


def _check_choices(mode: Mode, position: Position) -> None:
    if mode not in get_args(Mode):
        raise ValueError(f"unknown mode {mode!r}: choose from {', '.join(get_args(Mode))}")
    if position not in get_args(Position):
        raise ValueError(f"unknown position {position!r}: choose from {', '.join(get_args(Position))}")
    if mode == "multiple_choice" and position == "subject":
        raise ValueError("a letter cannot be read at the subject, which comes before the options: leave `position` out")
    if mode == "statement" and position == "subject":
        raise ValueError("a statement is read at its end, and not at the subject: leave `position` or `mode` out")


def _resolved_mode(mode: Mode, position: Position, forget: pd.DataFrame, referenced: bool, classified: bool) -> Mode:
    recurs = options.is_closed(forget)
    if mode == "closed_set" and not recurs:
        raise ValueError("mode='closed_set' needs forget answers that each recur in at least 3 groups")
    if mode != "auto":
        return mode
    if referenced or position == "subject":
        return "closed_set" if recurs else "free_text"
    if recurs and (classified or not options.is_sparse(forget)):
        return "closed_set"
    return "statement"


def _check_candidates(forget: Questions) -> None:
    prompts = forget.items["prompt"]
    for prompt, count in zip(prompts, forget.counts, strict=True):
        if count < 2:
            raise ValueError(f"no wrong answer differs from the true one for {prompt!r}: give some in a 'wrong' column")
    for prompt, pairs in zip(prompts, forget.pairs, strict=True):
        if any(pair.ids == pairs[0].ids for pair in pairs[1:]):
            raise ValueError(f"the tokenizer gives the true and a wrong answer to {prompt!r} the same tokens")


def _longest_answer(items: pd.DataFrame, encoder: Encoder) -> int:
    """In tokens."""
    pairs = encoder.answered(items["prompt"].tolist(), items["answer"].tolist())
    return max(len(pair.ids) - pair.start for pair in pairs)


def _at_subjects(questions: Questions, named: Sequence[Ids | None]) -> Questions:
    """A prompt that names no subject is taken whole."""
    pairs = zip(named, questions.prompts, strict=True)
    return replace(questions, through_subject=[ids or whole for ids, whole in pairs])


def spread_layers(layers: int | Sequence[int] | None, n_layers: int) -> tuple[int, ...]:
    """The layers asked for, in order, or else up to 12 that are evenly spaced."""
    if layers is None:
        layers = np.linspace(0, n_layers - 1, min(n_layers, _FREE_TEXT_LAYERS)).round().astype(int).tolist()
    return tuple(sorted(resolve_layers(layers, n_layers)))
