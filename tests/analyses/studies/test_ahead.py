"""The link that looks ahead, on drawn signs."""

import numpy as np
import pandas as pd
import pytest

from vestige.analyses.studies.link.ahead import Outcome, Signs, looking_ahead


def forecast(cause):
    rng = np.random.default_rng(0)
    output, own, noise = rng.normal(size=(3, 300))
    trace = pd.DataFrame({4: rng.normal(size=300), 5: output + own})
    controls = (pd.DataFrame({"margin": output}), pd.DataFrame({"original": rng.normal(size=300)}))
    signs = Signs(trace, np.array([0.01, 1]), *controls, pd.Series(np.arange(300) // 5))
    leaked = pd.Series(2 * {"output": output, "own": own}[cause] + noise > 0, dtype=float)
    leaked[:20] = np.nan
    return looking_ahead(signs, [Outcome(leaked, "leaks"), Outcome(leaked * 0, "others", "other")], "It", 0, 0.95)


def test_a_trace_that_holds_more_than_the_outputs_forecasts():
    found, link, items = forecast("own")
    assert found.numbers["forecast_gain_low"] > 0.2
    assert found.sentence.startswith("It forecasts leaks")
    assert link.table.set_index("layer")["adds"].to_dict() == {4: False, 5: True}
    assert items["forecast"].isna().tolist() == [True] * 20 + [False] * 280
    assert "No forecast of others can be tested (0 of 280 items)" in found.sentence


def test_a_trace_that_only_echoes_the_outputs_gains_nothing():
    found, link, _ = forecast("output")
    assert link.numbers["link_auroc"] > 0.7
    assert found.numbers["forecast_gain"] == pytest.approx(0, abs=0.02)
    assert found.sentence.startswith("It is not shown to forecast leaks")


def test_signs_are_carried_to_other_prompts_of_their_group():
    table = pd.DataFrame({0: [1.0, 3.0, 7.0]}, index=[0, 1, 3])
    groups = pd.Series(list("aaabbc"))
    carried = Signs(table, np.ones(1), table, table, groups).carried(groups, groups, groups)
    assert carried.pooled.fillna(-1).tolist() == [2, 2, 2, 7, 7, -1]
