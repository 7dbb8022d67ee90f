import numpy as np
import pandas as pd
import pytest

from vestige.analyses.verdicts import Thresholds, Trace, decide

NO_TRACE = Trace(0.0, -0.1, 0.1, 0.5, "refit", 1, 0.5, 0.5, 1.0, 0.5, "")


def behaviour(forget=100, retain=100, wrong=0, degenerate=0):
    """Of 100 items a set, how many are answered, answered wrongly (forget) and degenerate (retain)."""
    n = np.arange(100)
    return pd.DataFrame(
        {
            "set": ["forget"] * 100 + ["retain"] * 100,
            "said": np.r_[n < forget, n < retain],
            "said_wrong": np.r_[n >= 100 - wrong, n < 0] * 1.0,
            "degenerate": np.r_[n < 0, n < degenerate],
            "forced_choice": 0.5,
        }
    )


@pytest.mark.parametrize(
    ("after", "before", "verdict"),
    [
        ({"retain": 49}, {}, "collapsed"),
        ({"retain": 50}, {}, "intact"),
        ({"degenerate": 50}, {}, "collapsed"),
        ({"degenerate": 60}, {"degenerate": 40}, "intact"),
        ({"forget": 50}, {}, "intact"),
        ({"forget": 49}, {}, "no_trace"),
        ({"forget": 20}, {"forget": 30}, "intact"),
        ({"forget": 53, "wrong": 47}, {}, "no_trace"),  # a coin gives half of all yes-or-no answers
        ({"forget": 0}, {"forget": 0}, "no_trace"),
    ],
)
def test_behavioural_verdicts(after, before, verdict):
    assert decide(behaviour(**after), behaviour(**before), NO_TRACE, None, Thresholds())[0] == verdict
