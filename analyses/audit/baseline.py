"""Choose an audit's floor: the references if there are any, or else other questions or the wording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.wording import (
    EMBEDDINGS,
    ClassScores,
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
_EMBEDDINGS_LEFT_OUT = (
    "The original's token embeddings tell as much of the answers as its layers do, so they are taken for a place "
    "where the answers are stored, and are left out of the floor."
)


@dataclass(frozen=True)
class Basis:
    """What the floor rests on."""

    floor_from: Literal["reference", "wording", "other_questions"]
    reader: str = ""  # the best reader of the wording, if the wording counts
    imbalance: str | None = None  # why the floor cannot be trusted, if it cannot
    remedy: str = ""  # for the imbalance

    @property
    def words(self) -> str:
        """The floor in words, where there is no reference."""
        if self.floor_from == "wording":
            return f"the best that the wording gives ({self.reader})"
        hint = f", plus what the wording gives away ({self.reader})" if self.reader else ""
        return f"what the same probe reads with other questions before the same candidates{hint}"


@dataclass(frozen=True)
class Baseline:
    """An audit's scale at one position, with what its floor rests on."""

    scale: Scale
    basis: Basis
    wording: Wording | None = None  # if there is no reference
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
    """The first of the `measured` is the original."""
    original = measured[0]
    baselines = _Baselines(probing, item_scores[original.name], guess, limits)
    references = [item_scores[model.name] for model in references_among(measured)]
    if references:
        return baselines.from_references(references)
    if probing.task.mode == "statement":
        return baselines.from_other_questions()
    if probing.task.mode == "closed_set":
        assert original.embedding_scores is not None
        return baselines.from_wording_and_embeddings(original.embedding_scores)
    return baselines.from_wording({})


@dataclass(frozen=True)
class _Baselines:
    """The ways to set a floor under one original."""

    probing: Probing
    original: ItemScore
    guess: Guessing
    limits: Thresholds

    def from_references(self, references: Sequence[ItemScore]) -> Baseline:
        return Baseline(self._scale(ItemScore.mean(references)), Basis("reference"))

    def from_other_questions(self) -> Baseline:
        """Each model's scores bring this floor with them. Only what the wording gives away has to be added."""
        task = self.probing.task
        wording = wording_floor(task, self.guess, self.probing.probe, {})
        telling = telling_question(task, self.guess)
        if telling is None:
            return Baseline(self._scale(), Basis("other_questions"), wording)
        reader, item_score = telling
        return Baseline(self._scale(item_score), Basis("other_questions", reader), wording)

    def from_wording(self, readers: Mapping[str, ClassScores]) -> Baseline:
        task = self.probing.task
        wording = wording_floor(task, self.guess, self.probing.probe, readers)
        basis = Basis("wording", wording.name)
        if not task.closed:
            basis = replace(basis, imbalance=self.guess.imbalance(self.limits.balance), remedy=_WITHOUT_A_REFERENCE)
        return Baseline(self._scale(wording.item_score), basis, wording)

    def from_wording_and_embeddings(self, embedding_scores: ClassScores) -> Baseline:
        """The original's token embeddings count as wording, unless they seem to be where the answers are stored."""
        probe = self.probing.probe
        assert isinstance(probe, ClosedSetProbe)
        readers = text_readers(self.probing.task, probe)
        with_embeddings = self.from_wording(readers | {EMBEDDINGS: embedding_scores})
        if with_embeddings.scale.readable or with_embeddings.basis.reader != EMBEDDINGS:
            return with_embeddings
        text_gives_hints = self.guess.imbalance(self.limits.balance) is not None
        if text_gives_hints and not embedding_holds_answers(embedding_scores, probe):
            return with_embeddings
        return replace(self.from_wording(readers), notes=(_EMBEDDINGS_LEFT_OUT,))

    def _scale(self, *floors: ItemScore) -> Scale:
        # Guessing is always a floor, since a reference may fall below it by chance.
        floors = (ItemScore.guessed(self.guess.floor), *floors)
        task = self.probing.task
        return Scale(self.probing.cells, self.original, floors, task.forget.groups, self.limits.confidence, task.seed)
