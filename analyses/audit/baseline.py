"""Choose an audit's floor: the references if there are any, or else other questions or the wording."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.wording import (
    EMBEDDINGS,
    Wording,
    embedding_holds_answers,
    telling_question,
    text_readers,
    wording_floor,
)
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.readouts.closed_set import ClosedSetProbe

_WITHOUT_A_REFERENCE = "Pass a reference model, or use mode='statement', which needs none."


@dataclass(frozen=True)
class Basis:
    """What the floor rests on."""

    floor_from: Literal["reference", "wording", "other_questions"]
    reader: str = ""  # of the wording, if that counts
    imbalance: str | None = None  # why the floor cannot be trusted, if it cannot
    remedy: str = ""  # for that

    @property
    def words(self) -> str:
        """The floor, where there is no reference."""
        if self.floor_from == "wording":
            return f"the best that the wording gives ({self.reader})"
        hint = f", plus what the wording gives away ({self.reader})" if self.reader else ""
        return f"what the same probe reads with other questions before the same candidates{hint}"


@dataclass(frozen=True)
class Baseline:
    scale: Scale
    basis: Basis
    wording: Wording | None = None
    notes: tuple[str, ...] = ()


def references_among(measured: Sequence[Measured]) -> list[Measured]:
    """Those that set the floor for all. If there are none, twins do, provided that each unlearned model has one."""
    shared = [model for model in measured if model.role == "reference"]
    if shared or not all(model.twin for model in measured if model.role == "unlearned"):
        return shared
    return [model for model in measured if model.role == "twin"]


def choose_baseline(
    measured: Sequence[Measured],
    item_scores: dict[str, ItemScore],
    probing: Probing,
    guess: Guessing,
    limits: Thresholds,
) -> Baseline:
    task = probing.task
    probe = probing.probe
    original = measured[0]

    def scale(*found: ItemScore) -> Scale:
        # A floor is never below guessing, even where a reference is, by bad luck.
        floors = (ItemScore.guessed(guess.floor), *found)
        groups = task.forget.groups
        return Scale(probing.cells, item_scores[original.name], floors, groups, limits.confidence, task.seed)

    def worded(readers: dict[str, Float[np.ndarray, "variant item class"]], *notes: str) -> Baseline:
        wording = wording_floor(task, guess, probe, readers)
        imbalance = None if task.closed else guess.imbalance(limits.balance)
        remedy = "" if task.closed else _WITHOUT_A_REFERENCE
        return Baseline(scale(wording.item_score), Basis("wording", wording.name, imbalance, remedy), wording, notes)

    if references := [item_scores[model.name] for model in references_among(measured)]:
        return Baseline(scale(ItemScore.mean(references)), Basis("reference"))
    if task.mode == "statement":
        wording = wording_floor(task, guess, probe, {})
        if telling := telling_question(task, guess):
            return Baseline(scale(telling[1]), Basis("other_questions", telling[0]), wording)
        return Baseline(scale(), Basis("other_questions"), wording)
    if not isinstance(probe, ClosedSetProbe) or task.forget.lettered:
        return worded({})
    readers = text_readers(task, probe)
    whole = worded(readers | {EMBEDDINGS: original.extra})
    if whole.scale.readable or whole.basis.reader != EMBEDDINGS:
        return whole
    if guess.imbalance(limits.balance) and not embedding_holds_answers(original.extra, probe):
        return whole
    return worded(
        readers,
        "The original's token embeddings tell as much of the answers as its layers do, so they are taken for a place "
        "where the answers are stored, and are left out of the floor.",
    )
