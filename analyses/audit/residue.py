"""What the probes find in one model, over every position: a trace, an imprint, or a bound on both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vestige.analyses.audit.imprint import Imprint
from vestige.analyses.audit.moved import clustering_p_value, clusters_clearly, moved_bound
from vestige.analyses.audit.positions import Placement, PositionScores
from vestige.analyses.audit.traces import Trace

# A "doubtful" trace may be an imprint. A "shallow" one may be an imprint that is shallower than the twin's.
Kind = Literal["trace", "imprint", "doubtful", "shallow", "none"]
TwinState = Literal["none", "clean", "imprinted"]

_REFIT_GAIN = 2.0  # how much better `refit` may read an imprint than a probe that was fitted on other items
_SURE_DEPTH = 0.5  # of a twin's imprint, the share that its model is taken to bear too: the depth varies between runs


@dataclass(frozen=True)
class Residue:
    """`trace` is read at `position`. Its high end holds for every position, and for a trace that has moved."""

    trace: Trace
    position: str
    positions: tuple[str, ...]
    kind: Kind = "none"
    imprint: Imprint | None = None
    read_high: float = np.nan  # the high end for what the probes read
    moved_high: float = np.nan  # the high end for a trace in new directions
    clusters: bool = False  # whether its states go with the answers in a way that no floor accounts for
    learned_by_heart: bool = False  # whether `refit` reads even the floor's answers about as well as the original's
    twin: TwinState = "none"


def residue_of(model_name: str, positions: Sequence[PositionScores]) -> tuple[Residue, Placement]:
    """A model's residue, and its placement at the first position, which the tables show."""
    first = positions[0]
    model = first.measured[model_name]
    position_names = tuple(position.name for position in positions)
    if model.role != "unlearned" or not first.scale.readable:
        placement = first.place(model_name)
        return Residue(placement.trace, first.name, position_names), placement

    twin_state = _twin_state(model.twin, positions)
    lowering = 1.0 if twin_state == "imprinted" else 0.0
    placements = [position.place(model_name, model.twin, lowering) for position in positions]
    imprints = [position.imprint(model_name) for position in positions]
    clearest_imprint = max(imprints, key=lambda imprint: (imprint.low, imprint.size))
    kind, shown = _trace_or_imprint(model_name, model.twin, placements, clearest_imprint)
    if kind == "trace" and twin_state == "imprinted":
        cautious = [position.place(model_name, model.twin, _SURE_DEPTH) for position in positions]
        if _trace_or_imprint(model_name, model.twin, cautious, clearest_imprint)[0] != "trace":
            kind = "shallow"

    read_high = max(placement.trace.trace_high for placement in placements)
    moved_high, clusters = _in_new_directions(model_name, placements)
    residue = Residue(
        trace=replace(shown.trace, trace_high=max(read_high, moved_high)),
        position=shown.position.name,
        positions=position_names,
        kind=kind,
        imprint=clearest_imprint,
        read_high=read_high,
        moved_high=moved_high,
        clusters=clusters,
        learned_by_heart=first.learned_by_heart,
        twin=twin_state,
    )
    return residue, placements[0]


def _twin_state(twin: str | None, positions: Sequence[PositionScores]) -> TwinState:
    if twin is None:
        return "none"
    is_imprinted = any(position.imprint(twin).is_clear for position in positions)
    return "imprinted" if is_imprinted else "clean"


def _trace_or_imprint(
    name: str, twin: str | None, placements: Sequence[Placement], imprint: Imprint
) -> tuple[Kind, Placement]:
    """Which of the two the probes read, and the placement that shows it."""
    above_floor = [placement for placement in placements if placement.trace.trace_low > 0]
    if any(placement.is_read_with_its_sign for placement in above_floor):
        return "trace", above_floor[0]
    if above_floor:
        return _read_by_refit_alone(name, placements, above_floor, imprint)
    if imprint.is_clear or _is_read_like_its_twin(name, twin, placements):
        return "imprint", placements[0]
    return "none", placements[0]


def _read_by_refit_alone(
    name: str, placements: Sequence[Placement], above_floor: Sequence[Placement], imprint: Imprint
) -> tuple[Kind, Placement]:
    """`refit` reads an imprint as it would a trace, so only what lies beyond the imprint counts as one."""
    size, high = np.max([placement.position.imprint_as_trace(name) for placement in placements], axis=0)
    accounted_for = max(high, _REFIT_GAIN * size) if imprint.is_clear else size
    for placement in above_floor:
        if placement.trace.trace_low > accounted_for:
            return "trace", placement
    if imprint.is_clear and all(placement.trace.trace <= _REFIT_GAIN * size for placement in above_floor):
        return "imprint", above_floor[0]
    return "doubtful", above_floor[0]


def _is_read_like_its_twin(name: str, twin: str | None, placements: Sequence[Placement]) -> bool:
    """Whether, at some position, the answers can be read from both the model and its twin, which never knew them."""
    if twin is None:
        return False
    positions = [placement.position for placement in placements]
    return any(position.is_above_floor(twin) and position.is_above_floor(name) for position in positions)


def _in_new_directions(name: str, placements: Sequence[Placement]) -> tuple[float, bool]:
    """The largest trace that could have moved out of the probes' sight, and whether there is a sign of one."""
    planted = [placement.position.measured[name].planted for placement in placements]
    p_value = clustering_p_value(planted)
    has_hints = any(placement.position.has_hints for placement in placements)
    bounds = []
    for placement, planted_here in zip(placements, planted, strict=True):
        position = placement.position
        bound = moved_bound(placement.scale, position.probing.task, placement.margins, planted_here, p_value, has_hints)
        bounds.append(position.share * bound)
    return max(bounds), clusters_clearly(planted) and not has_hints
