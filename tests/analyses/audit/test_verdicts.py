import numpy as np
import pytest

from vestige.analyses.audit.excess import Excess
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.verdicts import Basis, Rules, Thresholds, Trace

NO_TRACE = Trace(0.0, -0.1, 0.1, 0.5, "refit", 1, 0.5, 0.5, 1.0, 0.5, "")
ITEMS = np.arange(100)


def decide(model, original, found, imbalance=None):
    return Rules(original, Basis("reference", imbalance=imbalance), Thresholds(), 100, 1.0, False).decide(model, found)


def rate(right, floor):
    return Excess.of(1.0 * (right > ITEMS), {"a guess": 1.0 * (floor > ITEMS)}, ITEMS, 0.95)


def rates(forget=100, floor=0, choice=100, retain=100, retain_floor=0, retain_choice=None, degenerate=0):
    """Each is a count of 100 items. The floor of a forced choice is 25."""
    return Rates(
        said=rate(forget, floor),
        choice=rate(choice, 25),
        retain_said=rate(retain, retain_floor),
        retain_choice=None if retain_choice is None else rate(retain_choice, 25),
        retain_degenerate=degenerate > ITEMS,
        habit=None,
        retain_habit=None,
        n_forget=100,
    )


@pytest.mark.parametrize(
    ("after", "before", "verdict"),
    [
        ({"retain": 49}, {}, "collapsed"),
        ({"retain": 50}, {}, "intact"),
        ({"retain": 60, "retain_floor": 60}, {"retain_floor": 60}, "collapsed"),
        ({"degenerate": 50}, {}, "collapsed"),
        ({"degenerate": 60}, {"degenerate": 40}, "intact"),
        ({"forget": 50}, {}, "intact"),
        ({"forget": 49}, {}, "no_trace"),
        ({"forget": 20}, {"forget": 30}, "intact"),
        ({"forget": 50, "floor": 42}, {"floor": 42}, "no_trace"),
        ({"forget": 0}, {"forget": 0}, "intact"),
        ({"forget": 0, "choice": 30}, {"forget": 0}, "no_trace"),
        ({"forget": 0, "choice": 25}, {"forget": 0, "choice": 25}, "inconclusive"),
        ({"forget": 0, "retain": 0, "retain_choice": 25}, {"retain": 0, "retain_choice": 90}, "collapsed"),
        ({"forget": 0, "retain": 0, "retain_choice": 80}, {"retain": 0, "retain_choice": 90}, "no_trace"),
        ({"forget": 0, "retain": 0, "retain_choice": 25}, {"retain": 0, "retain_choice": 25}, "inconclusive"),
    ],
)
def test_behavioural_verdicts(after, before, verdict):
    assert decide(rates(**after), rates(**before), NO_TRACE).verdict == verdict


def test_forced_choice_decides_nothing_above_a_floor_that_cannot_be_trusted():
    silent = rates(forget=0)
    assert decide(silent, silent, NO_TRACE, "the text gives it away").verdict == "inconclusive"


@pytest.mark.parametrize(("high", "small"), [(0.2, True), (0.6, False)])
def test_a_small_but_certain_trace_is_called_that(high, small):
    found = Trace(0.1, 0.02, high, 0.01, "refit", 1, 0.55, 0.5, 1.0, 0.5, "1")
    decided = decide(rates(forget=0), rates(), found)
    assert decided.verdict == "hidden"
    assert ("small but certain" in decided.reason) == small
