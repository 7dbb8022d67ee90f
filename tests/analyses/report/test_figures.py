from dataclasses import replace

import matplotlib
import pandas as pd
import pytest
from installing import ROOT
from legible import faults
from matplotlib import pyplot
from matplotlib.colors import to_hex
from planted import World

import vestige as vg
from vestige.analyses.report import figures
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.report.looks import model_looks, named_looks

WORLD = World(n_forget=24, n_retain=12)
LONG = "gradient difference, lr 1e-5, seed 0"


@pytest.fixture(scope="module")
def audit():
    models = {"idk": WORLD.model(refuse=True), LONG: WORLD.model(speech=0), "mine": WORLD.reference(2)}
    return vg.audit(WORLD.model(), models, **WORLD.items(), reference=WORLD.reference(), analyses=["lens"])


@pytest.fixture
def printed(monkeypatch):
    """The figures that would be saved, by name."""
    kept = {}
    monkeypatch.setattr(figures, "render", lambda name, figure, *_: kept.update({name: figure}) or Drawn(name, {}))
    return kept


def look_of(ax, name):
    (line,) = (line for line in ax.lines if line.get_label().partition(":")[0] == name)
    return {"color": line.get_color(), "marker": line.get_marker()}


def test_a_model_keeps_its_look_in_every_figure_and_result(audit):
    alone = replace(audit, summary=audit.summary[::-1][:1])
    axes = [audit.plot_layers(), audit.plot_behaviour(), alone.plot_layers(), audit.studies["lens"].plot()]
    for name in ("mine", "original"):
        assert [look_of(ax, name) for ax in axes] == [audit.looks[name]] * len(axes)
    assert named_looks(["idk", "npo", "another"])["idk"] == audit.looks["idk"]


def test_the_models_of_a_result_differ_in_grey():
    roles = {"original": "original", "reference": "reference", "npo": "unlearned"}
    looks = model_looks(pd.Series(roles | {f"step {number}": "unlearned" for number in range(7)}))
    assert len({look["marker"] for look in looks.values()}) == len(looks)


def test_figures_follow_the_users_style(audit, printed):
    own = {"axes.prop_cycle": matplotlib.cycler(color=["#112233"]), "font.family": "serif", "font.size": 9}
    with pyplot.style.context(["dark_background", own]):
        figures.draw_all(audit)
        for ax in (audit.plot_layers(), printed["layers_refit"].axes[0]):
            assert look_of(ax, "idk")["color"] == "#112233"
            assert to_hex(look_of(ax, "original")["color"]) == "#ffffff"
            assert (ax.xaxis.label.get_family(), ax.xaxis.label.get_size()) == (["serif"], 9)


def test_an_audit_s_figures_can_be_read_in_a_column(audit, printed):
    with matplotlib.rc_context({"legend.fontsize": "x-small"}):
        figures.draw_all(audit)
        figures.draw_study(audit.studies["lens"])
    assert len(printed["items_1_idk"].axes[0].get_yticks()) == WORLD.n_forget
    assert {figure.get_figwidth() for figure in printed.values()} == {3.3}
    assert {name: found for name, figure in printed.items() if (found := faults(figure))} == {}


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["narratives", "concepts", "holes"])
def test_and_so_can_a_suite_s(suite, printed):
    figures.draw_study(vg.open_study(ROOT / "figures" / "results" / suite))
    assert len(printed) > 2
    assert {name: found for name, figure in printed.items() if (found := faults(figure))} == {}


def test_the_faults_of_a_bad_figure_are_found():
    figure, ax = pyplot.subplots()
    ax.plot([0, 1], label="line")
    ax.legend(fontsize=6)
    ax.set_title("wide " * 40)
    assert len(faults(figure)) == 3
