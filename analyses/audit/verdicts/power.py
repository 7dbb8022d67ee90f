"""About how many more groups would decide what these cannot. An interval's width falls with the root of their count.

The estimate assumes that the new groups are like the old, and aims to decide four times in five.
"""

import math

from vestige.probes.margins import Margins

_POWER = 2.0  # times the groups at which an interval would just clear its mark, to clear it four times in five


def growth_to_clear(estimate: float, end: float, mark: float) -> float:
    """By what factor the groups must grow for this `end` of an interval to pass the mark, if the estimate holds."""
    if not (mark - estimate) * (end - estimate) > 0:
        return math.inf
    return _POWER * ((end - estimate) / (mark - estimate)) ** 2


def growth_to_read(ceiling: Margins) -> float:
    """For the original to be read above the floor."""
    return growth_to_clear(ceiling.estimate[ceiling.best], ceiling.low[ceiling.best], 0)


def growth_to_decide(trace: float, low: float, high: float, no_trace: float) -> float:
    """An interval that is narrower than `no_trace` cannot hold both that and 0, whatever the truth is."""
    reach = max(high - trace, trace - low)
    narrow_enough = (2 * reach / no_trace) ** 2 if no_trace else math.inf
    return min(narrow_enough, growth_to_clear(trace, high, no_trace), growth_to_clear(trace, trace - reach, 0))


def more_groups(groups: int, growth: float) -> float:
    """Rounded up to two figures, or NaN if no number would do."""
    if not math.isfinite(growth):
        return math.nan
    more = max(1, math.ceil(groups * (growth - 1)))
    unit = 10 ** max(0, len(str(more)) - 2)
    return float(math.ceil(more / unit) * unit)
