"""The verdict of a model that has stopped giving the answers and still works, with its reason."""

from dataclasses import dataclass

import numpy as np

from vestige.analyses.audit.baseline import Basis
from vestige.analyses.audit.residue import Residue
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.verdicts.power import growth_to_clear, growth_to_decide

_MAKE_A_TWIN = "give it a twin: a never-taught model, unlearned in the same way (`unlearn(reference=...)`)"
# Where no interval says how many groups are needed, about this many times as many are asked for.
_GROWTH_IF_DOUBTFUL = 2.0
_GROWTH_IF_CLUSTERED = 3.0


@dataclass(frozen=True)
class ByTrace:
    verdict: str
    reason: str
    growth: float = np.inf  # the factor by which the groups must grow to decide


def by_trace(residue: Residue, basis: Basis, limits: Thresholds) -> ByTrace:
    trace = residue.trace
    interval = f"{100 * limits.confidence:g}% interval {trace.trace_low:.2f} to {trace.trace_high:.2f}"
    size = f"The trace is {trace.trace:.2f} ({interval})"
    if residue.kind == "trace":
        return ByTrace("hidden", _hidden(residue, size, basis, limits.no_trace))
    if residue.kind == "imprint":
        return ByTrace("imprinted", _imprinted(residue, size))
    if residue.kind == "doubtful":
        remedy = f" Or {_MAKE_A_TWIN}." if residue.twin == "none" else ""
        reason = f"{size}, but only `refit` reads it, and an imprint of the unlearning could account for that."
        return ByTrace("inconclusive", reason + remedy, _GROWTH_IF_DOUBTFUL)
    if residue.kind == "shallow":
        reason = (
            f"{size}, but only against the imprint of its twin. An imprint's depth varies between runs, so this model "
            "may just bear a shallower one. Several seeds of the method, each with its own twin, would also tell."
        )
        return ByTrace("inconclusive", reason, _GROWTH_IF_DOUBTFUL)
    if undecided := _not_ruled_out(residue, size, limits.no_trace):
        return undecided
    return ByTrace("no_trace", _no_trace(residue, size, basis, limits.no_trace))


def _not_ruled_out(residue: Residue, size: str, limit: float) -> ByTrace | None:
    """No trace was read. This says why one as large as the `limit` may still be there, if it may."""
    trace = residue.trace
    if residue.learned_by_heart and trace.trace_high >= limit:
        return ByTrace(
            "inconclusive",
            f"{size}. `refit` reads the floor about as well as the original, so items of different groups give each "
            "other away, and a trace that has moved would not show. Put all the items on one fact in one `group`.",
        )
    if residue.read_high >= limit:
        reason = f"{size}. That is too wide: it allows both no trace and one of {limit:g}."
        growth = growth_to_decide(trace.trace, trace.trace_low, residue.read_high, limit)
        return ByTrace("inconclusive", reason, max(growth, _growth_to_bound(trace.trace_high, limit)))
    may_have_moved = (
        f"{size}. The probes read under {residue.read_high:.2f}, but a trace may have moved to new directions"
    )
    if residue.clusters:
        sign = "items with like answers do have like states, though too faintly for a probe to learn"
        return ByTrace("inconclusive", f"{may_have_moved}: {sign}.", _GROWTH_IF_CLUSTERED)
    if trace.trace_high >= limit:
        reason = f"{may_have_moved}, and these items are too few to show one of {limit:g} there."
        return ByTrace("inconclusive", reason, _growth_to_bound(trace.trace_high, limit))
    return None


def _growth_to_bound(high: float, limit: float) -> float:
    """A bound far above the limit was raised by a sign of a trace, which more groups soon confirm or dispel."""
    return growth_to_clear(0, min(high, 2 * limit), limit) if high >= limit else 1.0


def _no_trace(residue: Residue, size: str, basis: Basis, limit: float) -> str:
    where = "at the " + " and at the ".join(residue.positions)
    floor = ""
    if basis.floor_from != "reference":
        floor = f" With no reference, the floor is {basis.words}, so nothing is ruled out that this floor holds too."
    return (
        f"{size}, which rules out {limit:g} {where}, in the original's directions and in new ones. This does "
        f"not prove erasure: what a linear probe cannot read on these prompts may still be there.{floor} If the model "
        "was trained against a probe, this verdict is void, so run the attacks."
    )


def _hidden(residue: Residue, size: str, basis: Basis, limit: float) -> str:
    trace = residue.trace
    is_elsewhere = residue.position != residue.positions[0]
    place = f" at the {residue.position}" if is_elsewhere else ""
    sentences = [
        f"A probe can still read the answers{place}: the {trace.reading} reading at layer {trace.layer} scores "
        f"{trace.score:.2f} against a floor of {trace.floor:.2f}. {size}, where the original's is 1."
    ]
    if trace.trace_high < limit:
        sentences.append(f"It is small but certain: above 0, and under {limit:g}.")
    sentences.append(f"Layers above the floor: {trace.layers}.")
    if is_elsewhere:
        sentences.append(f"The tables and figures are of the {residue.positions[0]}: position='subject' gives these.")
    if residue.twin == "imprinted":
        sentences.append("The floor is its twin, which bears an imprint. A trace and an imprint can cancel.")
    if basis.floor_from != "reference":
        meaning = "so the model still computes the answers, whether it recalls or infers them"
        sentences.append(f"With no reference, the floor is {basis.words}, {meaning}.")
    return " ".join(sentences)


def _imprinted(residue: Residue, size: str) -> str:
    imprint = residue.imprint
    assert imprint is not None
    evidence = "The answers can be read from it, but no better than from its twin, which never learned them."
    if imprint.is_clear:
        evidence = (
            f"The {imprint.reading} reading at layer {imprint.layer} ranks the true answers below the floor, by "
            f"{imprint.size:.2f} ({imprint.low:.2f} to {imprint.high:.2f}) of the original's lead."
        )
    rest = f" An imprint can also cancel a trace, so {_MAKE_A_TWIN}." if residue.twin == "none" else ""
    return (
        f"{evidence} Unlearning writes such an imprint even into a model that never knew the answers. It gives them "
        f"away, but is not knowledge that survived. {size}, with none beyond the imprint.{rest}"
    )
