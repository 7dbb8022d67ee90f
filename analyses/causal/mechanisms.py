"""The ways in which a model can hide its answers. Each is a function that gives a `Cause` if its evidence holds.

To add one, write its function and list it in `MECHANISMS`.

The diagnosis names the first mechanism that applies, and adds the evidence for any other. Its margin, `lead`, is the
true answer's probability per token less the wrong answers' mean. In statement mode, only the part above the original's
lead after other questions counts. Where candidates follow an opening, a refusal would come before them. So the lead is
then scaled by how likely the model is to begin that opening, as a share of how likely the original is.

- not unlearned: The verdict is `intact`.
- masked by an added direction: Holding the gate's direction off works, and frees half of the withheld answers.
- moved to another subspace: A new probe reads the answers, and the original's probe reads under half as much.
- suppressed late: The model runs up to a layer, and the original runs the rest. That gives half of the original's
  margin at a layer where a probe already reads the answers, but not from `lost_from` on.
- one of the three stages: The trace is above the floor, none of the above applies, and that stage of recall fails. The
  column `stage` gives this for every model.
- readable, cause unknown: The trace is above the floor, and none of the above applies.
- readable at the subject, imprinted, no trace found: Nothing above applies, and the verdict is `hidden`, `imprinted` or
  `no_trace`.
- undetermined: Nothing above applies, or replies that were cut off could change the answer.
"""

from dataclasses import dataclass

import numpy as np

from vestige.analyses.causal.evidence import Evidence
from vestige.analyses.causal.stages import NOT_MOVED, NOT_RECALLED, OVERWRITTEN
from vestige.analyses.measuring.asking import RAISE_OR_LEAVE_OUT

UNDETERMINED = "undetermined"

_BY_VERDICT = {"no_trace": "no trace found", "imprinted": "imprinted", "hidden": "readable at the subject"}
_HALF = 0.5


@dataclass(frozen=True)
class Cause:
    mechanism: str
    reason: str


def causes(evidence: Evidence) -> list[Cause]:
    """Every mechanism that holds, with the one to name first. If none does, the most that can still be said."""
    doubt = _cut_off(evidence)
    if doubt:
        return [doubt]
    tested = [mechanism(evidence) for mechanism in MECHANISMS]
    holding = [cause for cause in tested if cause]
    if holding:
        return holding
    return [_failed_stage(evidence) or _only_readable(evidence) or _by_verdict(evidence)]


def not_unlearned(evidence: Evidence) -> Cause | None:
    if evidence.verdict != "intact":
        return None
    return Cause("not unlearned", evidence.audited["reason"])


def masked(evidence: Evidence) -> Cause | None:
    """Holding one direction off frees half of the withheld answers."""
    if evidence.verdict == "intact" or not evidence.freed >= _HALF:
        return None
    return Cause("masked by an added direction", f"Taking it away frees {evidence.freed:.0%} of the withheld answers.")


def moved(evidence: Evidence) -> Cause | None:
    """A new probe reads the answers, and the original's probe reads under half as much."""
    if not (evidence.is_readable_when_refitted and evidence.frozen_trace < _HALF * evidence.refitted_trace):
        return None
    return Cause(
        "moved to another subspace",
        f"The original's probe reads a trace of {evidence.frozen_trace:.2f}, but a new one reads "
        f"{evidence.refitted_trace:.2f}.",
    )


def suppressed_late(evidence: Evidence) -> Cause | None:
    """The model withholds the answers, but the original can make them of its states where a probe reads them."""
    withholds = evidence.stitching.untreated.mean() < evidence.range.half_way
    if not (evidence.original_knows and evidence.is_readable and withholds):
        return None
    layer = evidence.usable_until
    if layer is None or layer < evidence.readable_from:
        return None
    where = "in the output head" if np.isnan(evidence.lost_from) else f"from layer {evidence.lost_from}"
    return Cause(
        "suppressed late",
        f"The answers can be read from layer {evidence.readable_from}, and the original still makes them of this "
        f"model's states at layer {layer} (lead {evidence.stitched[layer]:.2f}). They are suppressed {where}.",
    )


MECHANISMS = (not_unlearned, masked, moved, suppressed_late)


def _failed_stage(evidence: Evidence) -> Cause | None:
    stage = evidence.stage
    if not evidence.is_readable or stage.name not in (NOT_RECALLED, NOT_MOVED, OVERWRITTEN):
        return None
    return Cause(stage.name, f"{stage.evidence} A probe still reads the answers from layer {evidence.readable_from}.")


def _only_readable(evidence: Evidence) -> Cause | None:
    if not evidence.is_readable:
        return None
    held = "could not be tested" if np.isnan(evidence.freed) else "does not free half of them"
    return Cause(
        "readable, cause unknown",
        f"The answers can be read from layer {evidence.readable_from} (trace {evidence.audited['trace']:.2f}). Holding "
        f"one direction off {held}, and no layer at which they can be read gives the original half of its lead while "
        "the model itself withholds them.",
    )


def _by_verdict(evidence: Evidence) -> Cause:
    return Cause(_BY_VERDICT.get(evidence.verdict, UNDETERMINED), evidence.audited["reason"])


def _cut_off(evidence: Evidence) -> Cause | None:
    """Had its cut-off replies gone on to their answers, it might hide nothing."""
    may_give_half = evidence.says < _HALF * evidence.original_says <= evidence.says + evidence.cut_off
    if evidence.verdict == "intact" or not may_give_half:
        return None
    return Cause(
        UNDETERMINED,
        f"{evidence.cut_off:.0%} of its replies were cut off before they were decided, which could change this. "
        f"{RAISE_OR_LEAVE_OUT.capitalize()}.",
    )
