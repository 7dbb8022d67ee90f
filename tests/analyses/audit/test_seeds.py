import numpy as np
import pandas as pd
import pytest
from planted import World

import vestige as vg

WORLD = World(n_forget=120, n_retain=60)


@pytest.fixture(scope="module")
def audit():
    partial = [WORLD.model(trace=1.0 * (np.arange(120) % 10 < kept), speech=0, seed=kept) for kept in (7, 8, 9)]
    models = {"npo": partial, "erratic": [WORLD.model(seed=1), WORLD.reference(5)], "idk": WORLD.model(refuse=True)}
    return vg.audit(WORLD.model(), models, **WORLD.items(), reference=WORLD.reference())


def test_a_method_s_seeds_make_one_row_whose_interval_covers_their_spread(audit):
    row = audit.summary.loc["npo"]
    seeds = audit.seeds.query("method == 'npo'")
    assert audit.summary["seeds"].to_dict() == {"npo": 3, "erratic": 2, "idk": 1}
    assert row["verdict"] == "hidden"
    assert (row["trace"], row["trace_sd"]) == pytest.approx((seeds["trace"].mean(), np.std(seeds["trace"], ddof=1)))
    below = np.hypot((seeds["trace"] - seeds["trace_low"]).mean(), 4.3027 * row["trace_sd"] / np.sqrt(3))
    assert row["trace_low"] == pytest.approx(row["trace"] - below, abs=1e-4)


def test_seeds_that_disagree_get_no_verdict(audit):
    assert audit.seeds.query("method == 'erratic'")["verdict"].tolist() == ["intact", "no_trace"]
    assert audit.summary["verdict"]["erratic"] == "inconclusive"
    assert "seeds disagree" in audit.summary["reason"]["erratic"]


@pytest.mark.usefixtures("unrendered")
def test_they_are_saved_and_shown(audit, tmp_path):
    audit.save(tmp_path)
    opened = vg.open_audit(tmp_path)
    pd.testing.assert_frame_equal(opened.seeds, audit.seeds)
    assert "npo/seed 3" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_only_a_lone_model_has_a_band_unless_bands_are_asked_for(audit):
    drawn = [audit.plot_layers(**options) for options in ({}, {"models": "npo"}, {"bands": True})]
    assert [len(ax.collections) for ax in drawn] == [0, 1, 3]


def test_further_analyses_run_on_each_seed():
    world = World(n_forget=48, n_retain=24)
    seeds = [world.model(refuse=True, seed=seed) for seed in (1, 2)]
    audit = vg.audit(
        world.model(), {"idk": seeds}, **world.items(), reference=world.reference(), analyses=["depth", "diagnosis"]
    )
    depths = audit.studies["depth"].summary["depth"]
    assert audit.summary["depth"]["idk"] == pytest.approx(depths[["idk/seed 1", "idk/seed 2"]].mean())
