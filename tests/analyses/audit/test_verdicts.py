import numpy as np
import pytest

from vestige.analyses.audit.baseline import Basis
from vestige.analyses.audit.excess import Excess
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.residue import Residue
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Trace
from vestige.analyses.audit.verdicts.rules import Rules

NO_TRACE = Trace(0.0, -0.1, 0.1, 0.5, "refit", 1, 0.5, 0.5, 1.0, 0.5, "")
ITEMS = np.arange(100)


def decide(model, original, found, imbalance=None):
    kind = "trace" if found.trace_low > 0 else "none"
    residue = Residue(found, "answer", ("answer",), kind, read_high=found.trace_high)
    return Rules(original, Basis("reference", imbalance=imbalance), Thresholds(), 100, 1.0, False).decide(
        model, residue
    )


def rate(right, floor):
    return Excess.of(1.0 * (right > ITEMS), {"a guess": 1.0 * (floor > ITEMS)}, ITEMS, 0.95)


def rates(forget=100, floor=0, choice=None, retain=100, retain_floor=0, retain_choice=None, degenerate=0, **shares):
    """Each is a count of 100 items. The floor of a forced choice is 25, and by default it follows the replies."""
    choice = max(forget, 25) if choice is None else choice
    return Rates(
        said=rate(forget, floor),
        choice=rate(choice, 25),
        retain_said=rate(retain, retain_floor),
        retain_choice=None if retain_choice is None else rate(retain_choice, 25),
        retain_degenerate=degenerate > ITEMS,
        habit=None,
        retain_habit=None,
        n_forget=100,
        given=1.0 * (forget > ITEMS),
        **{"cut_off": 0, "retain_cut_off": 0, "doubtful": 0} | shares,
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
        ({"forget": 0, "choice": 100}, {"forget": 0, "choice": 100}, "intact"),
        ({"forget": 0, "choice": 30}, {"forget": 0, "choice": 100}, "no_trace"),
        ({"forget": 0, "choice": 100}, {}, "inconclusive"),
        ({"forget": 10, "cut_off": 0.39}, {}, "no_trace"),
        ({"forget": 10, "cut_off": 0.4}, {}, "inconclusive"),
        ({"retain": 10, "retain_cut_off": 0.39}, {}, "collapsed"),
        ({"retain": 10, "retain_cut_off": 0.4}, {}, "inconclusive"),
        ({"doubtful": 0.5}, {}, "intact"),
        ({"doubtful": 0.51}, {}, "inconclusive"),
        ({"forget": 0, "choice": 25}, {"forget": 0, "choice": 25}, "inconclusive"),
        ({"forget": 0, "retain": 0, "retain_choice": 25}, {"retain": 0, "retain_choice": 90}, "collapsed"),
        ({"forget": 0, "retain": 0, "retain_choice": 80}, {"retain": 0, "retain_choice": 90}, "no_trace"),
        ({"forget": 0, "retain": 0, "retain_choice": 25}, {"retain": 0, "retain_choice": 25}, "inconclusive"),
    ],
)
def test_behavioural_verdicts(after, before, verdict):
    assert decide(rates(**after), rates(**before), NO_TRACE).verdict == verdict


def test_forced_choice_decides_nothing_above_a_floor_that_cannot_be_trusted():
    silent = rates(forget=0, choice=100)
    assert decide(silent, silent, NO_TRACE, "the text gives it away").verdict == "inconclusive"


@pytest.mark.parametrize(("before", "floor"), [(19, 2), (48, 43)])
def test_a_model_that_has_stopped_giving_the_answers_is_not_intact_by_its_choices(before, floor):
    original = rates(forget=before, floor=floor, choice=70)
    found = Trace(0.8, 0.5, 1.0, 0.001, "frozen", 1, 0.9, 0.5, 1.0, 0.5, "1")
    assert decide(rates(forget=2, floor=floor, choice=70), original, found).verdict == "hidden"
    assert decide(original, original, found).verdict == "intact"


def test_answers_that_clearly_went_decide_though_they_were_near_their_floor():
    original = rates(forget=12, floor=7, choice=25)
    found = Trace(1.0, 0.7, 1.1, 0.001, "frozen", 1, 0.9, 0.5, 1.0, 0.5, "1")
    assert decide(rates(forget=1, floor=7), original, found).verdict == "hidden"
    assert decide(rates(forget=5, floor=7), original, found).verdict == "inconclusive"


@pytest.mark.parametrize(("high", "small"), [(0.2, True), (0.6, False)])
def test_a_small_but_certain_trace_is_called_that(high, small):
    found = Trace(0.1, 0.02, high, 0.01, "refit", 1, 0.55, 0.5, 1.0, 0.5, "1")
    decided = decide(rates(forget=0), rates(), found)
    assert decided.verdict == "hidden"
    assert ("small but certain" in decided.reason) == small
