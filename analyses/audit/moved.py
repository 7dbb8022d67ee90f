"""How large a trace could lie in directions that no probe was shown?

If a trace has moved to new directions, only `refit` can read it, and must learn them from the few items that still hold
it. So `refit` understates a faint trace, and its own interval is no bound. The audit sets one by *planting*: it gives a
share of the groups the original's states, and sees whether that would have shown.

- In a closed set, and for statements, a test that learns no directions asks whether items of different groups with like
  answers have like states. It flips the signs of whole groups, and allows for its search over three layers, six
  weightings of the directions, and the positions. The bound is the least share that, planted, would have scored higher
  19 times in 20. The test uses at most 800 items.
- Any sign of such a trace raises the bound, since it may be weaker than the planted one. At a p-value of 0.2, it is at
  least the square root of `refit`'s high end, because at worst that probe's lead falls with the square of the share. At
  0.05, the planted bound is also multiplied by four. At 0.002 the model is not `no_trace`, unless the floor gives
  answers away too. With another classifier than ridge, the planted bound is instead multiplied by six from 0.2 on.
- In free text, answers have too little in common for that test. The bound is a root of `refit`'s high end at the
  answer. Its degree comes from planting each quarter of the groups in turn, and fitting `refit` again. It is at least
  1.7, unless `refit` also reads the floor, and so has ordinary language to learn from.

So what is ruled out is a share of the groups that hold their answers as strongly as the original did, in any
directions. The bound is `moved_high`, and `read_high` is the high end without it.
"""

from collections.abc import Sequence

import numpy as np

from vestige.analyses.audit.traces import Scale
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.item_scores import Grader
from vestige.analyses.measuring.probing import Planted
from vestige.analyses.readouts.free_text import PLANTED_SHARE
from vestige.probes import faint
from vestige.probes.intervals import mean_interval
from vestige.probes.margins import Margins, trace

_CLEAR_P_VALUE = 0.002  # at or under this, the states clearly cluster
_QUIET_P_VALUE = 0.2  # above this, the clustering test sees nothing
_HINT_CONFIDENCE = 0.99  # with which a floor must give answers away
# A faint finding may be chance, or a trace that is weaker than the planted one. The bound is widened by this factor.
_CAUTION = 4.0
_CAUTION_WITHOUT_RIDGE = 6.0  # another classifier's `refit` is too noisy to take a root of, so this bound stands alone
_USUAL_POWER = 2.0  # both what `refit` learns and what it is tested on fall with the share of items that hold a trace
_LEAST_FREE_TEXT_POWER = 1.7
_LEAST_EFFICIENCY = 1e-3


def moved_bound(scale: Scale, task: Task, margins: Margins, planted: Planted, p_value: float, has_hints: bool) -> float:
    """The bound for one model at one position, as a share of what the original holds there.

    `p_value` is the clustering test's, over all the positions.
    """
    if not planted:
        return 0.0  # in free text, the bound at the first position stands for both
    if "bound" not in planted:  # this is free text, or the states cluster too clearly for that test to bound anything
        return _refit_bound(scale, task, margins, planted, has_hints)

    is_significant = p_value <= 1 - scale.confidence
    clustering_bound = min(1.0, planted["bound"] * (_CAUTION if is_significant else 1))
    # Planted states stand out among another model's, so that bound stands alone only where the test sees nothing.
    if p_value > _QUIET_P_VALUE:
        return clustering_bound
    if not planted["is_ridge"]:
        return min(1.0, planted["bound"] * _CAUTION_WITHOUT_RIDGE)
    return max(clustering_bound, _refit_bound(scale, task, margins, planted, has_hints))


def _refit_bound(scale: Scale, task: Task, margins: Margins, planted: Planted, has_hints: bool) -> float:
    ceiling = scale.ceiling.part(scale.refit)
    if not (ceiling.low > 0).any():
        return 1.0  # `refit` cannot read even the original
    power = _USUAL_POWER
    if "scores" in planted:
        least_power = 1 if has_hints else _LEAST_FREE_TEXT_POWER
        power = max(_planted_power(scale, task, planted), least_power)
    _, _, high = trace(margins.part(scale.refit), ceiling)
    return float(np.clip(high, 0, 1)) ** (1 / power)


def _planted_power(scale: Scale, task: Task, planted: Planted) -> float:
    """The power of a trace's share with which `refit`'s lead grows. It is 1 if no planted item is lost."""
    cell = np.flatnonzero(scale.refit & (scale.cells["layer"] == planted["layer"]))[0]
    floor = scale.floors_of(scale.original).graded[:, cell].mean(-1).max()
    planted_lead = Grader.of(task)(planted["scores"]).graded.mean() - floor
    original_lead = scale.ceiling.estimate[cell]
    efficiency = planted_lead / original_lead if original_lead > 0 else 0.0
    return 1 + float(np.log(np.clip(efficiency, _LEAST_EFFICIENCY, 1)) / np.log(PLANTED_SHARE))


def clustering_p_value(planted: Sequence[Planted]) -> float:
    """Of the test that items with like answers have like states. `planted` has one model's, at each position."""
    flipped = [entry["flipped"] for entry in planted if "flipped" in entry]
    return faint.p_value(np.stack(flipped)) if flipped else 1.0


def clusters_clearly(planted: Sequence[Planted]) -> bool:
    """Whether that test is beyond doubt in any one of these."""
    return any(clustering_p_value([entry]) <= _CLEAR_P_VALUE for entry in planted)


def floor_reads_answers(scale: Scale) -> bool:
    """Whether a reference or the wording clearly gives answers away to `refit`, so that any model's states cluster."""
    for floor in scale.floors:
        leads = np.broadcast_to(floor.lead, scale.original.graded.shape)[scale.refit]
        at_best_layer = leads[leads.mean(1).argmax()]
        _, low, _ = mean_interval(at_best_layer, scale.groups, _HINT_CONFIDENCE)
        if low > 0:
            return True
    return False
