from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from planted import World
from scipy import stats
from sklearn.metrics import roc_auc_score

import vestige as vg
from vestige.analyses.studies.link import association as module


def planted(seed, effect, n=240):
    """Difficulty drives both trace and leak, and not in a straight line. Groups share their noise."""
    rng, groups = np.random.default_rng(seed), np.arange(n) // 8
    difficulty, own, luck = (rng.normal(size=n) + 0.7 * rng.normal(size=n // 8)[groups] for _ in range(3))
    trace = 3 * np.tanh(2 * difficulty) + own
    return trace, 2 * difficulty + effect * own + luck > 0, groups, difficulty[:, None]


def test_a_planted_link_is_found():
    trace, leaked, groups, difficulty = planted(0, effect=1.5)
    found = vg.link(trace, leaked, groups=groups, controls=difficulty)
    assert found.auroc == pytest.approx(roc_auc_score(leaked, trace))
    assert found.spearman == pytest.approx(stats.spearmanr(trace, leaked).statistic)
    assert 0.5 < found.auroc_low < found.auroc < found.auroc_high
    assert found.p_value < 0.01
    assert "more leaks" in str(found)


def test_a_link_made_only_by_difficulty_is_not(monkeypatch):
    monkeypatch.setattr(module, "_RESAMPLES", 5)
    worlds = [planted(seed, effect=0) for seed in range(150)]
    links = [vg.link(t, y, groups=g, controls=d) for t, y, g, d in worlds]
    assert np.mean([found.auroc for found in links]) > 0.85
    assert np.mean([found.p_value <= 0.05 for found in links]) <= 0.085  # two standard errors above 5%
    assert all(vg.link(t, y, groups=g).p_value < 0.01 for t, y, g, _ in worlds[:5])


def test_a_trace_that_is_a_control_adds_nothing():
    trace, leaked, groups, _ = planted(0, effect=1.5)
    found = vg.link(trace, pd.Series(leaked), groups=groups, controls=pd.DataFrame({"same": 2 * trace, "flat": 1}))
    assert found.p_value == 1
    assert "adds nothing" in str(found)


def test_layers_and_grades():
    rng = np.random.default_rng(0)
    trace, grade = rng.normal(size=(90, 4)).round(1), rng.integers(4, size=90) / 3
    trace[:, 0], trace[:, 2] = 0, trace[:, 2] + 3 * grade
    found = vg.link(trace, grade, layers=[0, 4, 8, 12])
    assert found.frame["layer"][found.frame["p_value"] < 0.05].tolist() == [8]
    assert found.frame["auroc"][0] == 0.5
    assert found.frame["auroc"][2] == pytest.approx((stats.somersd(grade, trace[:, 2]).statistic + 1) / 2)
    assert found.plot().lines[-1].get_xdata().tolist() == [8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"leaked": [1] * 12}, "nothing for a trace to predict"),
        ({"leaked": [0, None] * 6}, "missing"),
        ({"trace": [1, 2]}, "a row an item"),
        ({"groups": [0, 1, 2] * 4}, "too few groups"),
        ({"weights": [1, 1]}, "one a layer"),
        ({"controls": np.eye(12)}, "too few for 12 controls"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        vg.link(**{"trace": range(12), "leaked": [0, 1] * 6} | change)


def test_a_few_leaks_give_no_interval():
    trace = np.random.default_rng(0).normal(size=200)
    few, enough = (vg.link(trace, np.arange(200) < count) for count in (2, 30))
    assert (few.auroc_low, few.auroc_high) == (0, 1)
    assert 0.25 < enough.auroc_low < enough.auroc_high < 0.75


@pytest.fixture(scope="module")
def checkpoints():
    """Each model keeps the trace of a share of the people, and says the answers of a few."""
    world = World(n_forget=48, n_retain=24)
    shares = {f"m{number}": 1.0 * (np.arange(48) < 6 * number) for number in range(1, 9)}
    models = {name: world.model(trace=kept, speech=kept * (np.arange(48) % 3 == 0)) for name, kept in shares.items()}
    options = {"reference": world.reference(), "layers": 1, "position": "answer", "max_new_tokens": 1}
    return vg.audit(world.model(), models, **world.items(), analyses=["lens"], **options)


def test_across_models_the_trace_and_its_rivals_have_scipy_s_correlations(checkpoints):
    summary = checkpoints.summary
    link = vg.link(checkpoints)
    measures = ["trace", "calibrated_choice", "lens"]
    assert link.frame["measure"].tolist() == measures
    expected = [stats.spearmanr(summary[measure], summary["said"]).statistic for measure in measures]
    assert link.frame["spearman"].tolist() == pytest.approx(expected)
    assert link.spearman_low > 0
    shuffled = pd.Series([3, 7, 1, 6, 8, 2, 5, 4], summary.index)
    assert vg.link(checkpoints, shuffled).spearman_low < 0
    assert sum(len(line.get_xdata()) for line in link.plot().lines) == 8


def test_the_checkpoints_of_one_run_give_no_interval(checkpoints):
    link = vg.link(replace(checkpoints, summary=checkpoints.summary.assign(run="npo")))
    assert (link.spearman_low, link.spearman_high) == (-1, 1)
    assert "needs 6 separate runs" in str(link)
    with pytest.raises(ValueError, match="no column 'leak'"):
        vg.link(checkpoints, "leak")


def test_three_leaks_are_too_few_for_a_test():
    trace = np.arange(200.0)
    few = vg.link(trace, trace > 196)
    assert np.isnan(few.p_value)
    assert "Too few groups" in str(few)
    assert vg.link(trace, trace > 180).p_value < 0.05
