"""Choose an audit's floor: the references if there are any, or else the wording."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from vestige.analyses.audit.credit import Credit, Statistic
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.measuring import Measured, Probing
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.verdicts import Basis, Thresholds
from vestige.analyses.audit.wording import EMBEDDINGS, Wording, embedding_holds_answers, text_readers, wording_floor
from vestige.analyses.items.design import Design
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.probes.margins import min_groups
from vestige.suites.candidates import recurring


@dataclass(frozen=True)
class Baseline:
    scale: Scale
    basis: Basis
    wording: Wording | None = None
    notes: tuple[str, ...] = ()


def choose_baseline(
    measured: Sequence[Measured],
    credits: dict[str, Credit],
    probing: Probing,
    guess: Guessing,
    limits: Thresholds,
    statistic: Statistic,
) -> Baseline:
    design = probing.design
    probe = probing.probe
    original = measured[0]

    def scale(floor: Credit) -> Scale:
        # A floor is never below guessing, even where a reference is, by bad luck.
        floors = (Credit.guessed(guess.floor), floor)
        groups = design.forget.groups
        return Scale(probing.cells, credits[original.name], floors, groups, statistic, limits.confidence, design.seed)

    def worded(readers: dict[str, Float[np.ndarray, "variant item class"]], *notes: str) -> Baseline:
        wording = wording_floor(design, guess, probe, readers)
        imbalance = None if design.closed else guess.imbalance(limits.balance)
        remedy = "" if design.closed else _without_a_reference(design, limits)
        return Baseline(scale(wording.credit), Basis("wording", wording.name, imbalance, remedy), wording, notes)

    if references := [credits[model.name] for model in measured if model.role == "reference"]:
        return Baseline(scale(Credit.mean(references)), Basis("reference"))
    if not isinstance(probe, ClosedSetProbe) or design.forget.lettered:
        return worded({})
    readers = text_readers(design, probe)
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


def _without_a_reference(design: Design, limits: Thresholds) -> str:
    """How else free-text items could get a verdict."""
    items = design.forget.items
    closed = items[recurring(items)]
    lettered = "ask with lettered options (mode='multiple_choice'), if the original can answer in that form"
    if closed["group"].nunique() < min_groups(limits.confidence) or closed["answer"].nunique() < 2:
        return f"Pass a reference model, or {lettered}. Too few answers recur to make a closed set."
    return (
        f"Pass a reference model, or keep the {len(closed)} items whose answers recur in 3 groups or more, which "
        f"make a closed set, or {lettered}."
    )
