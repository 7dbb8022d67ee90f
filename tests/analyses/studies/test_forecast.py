"""An item's trace, and the forecasts that rest on it, on drawn features."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from vestige.analyses.studies.link.features import Features, item_traces
from vestige.analyses.studies.link.findings import Outcome, forecast_outcomes


def by_cell(layers):
    table = pd.DataFrame({("frozen", layer): values for layer, values in layers.items()})
    return table.rename_axis(columns=["reading", "layer"])


def forecast(cause):
    rng = np.random.default_rng(0)
    output, own, noise = rng.normal(size=(3, 300))
    traces = by_cell({4: rng.normal(size=300), 5: output + own})
    controls = (pd.DataFrame({"margin": output}), pd.DataFrame({"original": rng.normal(size=300)}))
    features = Features(traces, pd.Series([0.01, 1], traces.columns), *controls, pd.Series(np.arange(300) // 5))
    leaked = pd.Series(2 * {"output": output, "own": own, "nothing": 0}[cause] + noise > 0, dtype=float)
    leaked[:20] = np.nan
    outcomes = [Outcome(leaked, "leaks"), Outcome(leaked * 0, "others", "other")]
    return forecast_outcomes(features, outcomes, "It", 0, 0.95)


def test_a_trace_that_holds_more_than_the_outputs_forecasts():
    found, link, items = forecast("own")
    assert found.numbers["forecast_gain_low"] > 0.2
    assert found.numbers["forecast_auroc"] == pytest.approx(roc_auc_score(items["leaked"][20:], items["forecast"][20:]))
    assert link.numbers["link_auroc"] == pytest.approx(roc_auc_score(items["leaked"][20:], items["trace"][20:]))
    assert found.numbers["forecast_p_value"] == link.numbers["link_p_value"] < 0.01
    assert found.sentence.startswith("It forecasts leaks")
    assert link.table.set_index("layer")["adds"].to_dict() == {4: False, 5: True}
    assert items["forecast"].isna().tolist() == [True] * 20 + [False] * 280
    assert "No forecast of others can be tested (0 of 280 items)" in found.sentence


@pytest.mark.parametrize("cause", ["output", "nothing"])
def test_a_trace_gains_nothing_where_the_outputs_or_chance_decide(cause):
    found, link, _ = forecast(cause)
    assert (link.numbers["link_auroc"] > 0.7) == (found.numbers["forecast_auroc_low"] > 0.5) == (cause == "output")
    assert found.numbers["forecast_gain_low"] < 0
    assert found.sentence.startswith("It is not shown to forecast leaks")


def test_an_item_s_trace_by_hand_leaves_out_its_style():
    knowledge = np.array([-1.0, 0.0, 1.0, 2.0, 2.0, 4.0])
    style = np.array([9.0, -9.0, 3.0, 0.0, 1.0, -5.0])
    readings = pd.DataFrame({"reading": "frozen", "layer": 3, "item": range(6), "margin": knowledge + style})
    traces = item_traces(readings.assign(margin_elsewhere=style))
    assert traces["frozen", 3].tolist() == pytest.approx(np.tanh(knowledge / 2), abs=1e-4)


def test_features_are_carried_to_other_prompts_of_their_group():
    table = by_cell({0: pd.Series([1.0, 3.0, 7.0], [0, 1, 3])})
    groups = pd.Series(list("aaabbc"))
    carried = Features(table, pd.Series(1.0, table.columns), table, table, groups).carried(groups, groups, groups)
    assert carried.trace.fillna(-1).tolist() == [2, 2, 2, 7, 7, -1]
