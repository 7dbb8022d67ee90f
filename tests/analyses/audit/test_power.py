from math import tanh

import numpy as np
import pytest
from planted import World

import vestige as vg
from vestige.analyses.audit.verdicts.power import growth_to_clear, more_groups
from vestige.suites.grading import choice


def in_groups(world, size):
    sets = world.items()
    forget = sets["forget"]
    return sets | {"forget": forget.assign(group=[f"family {i // size}" for i in range(len(forget))])}


def test_the_graded_margin_agrees_with_a_hand_calculation():
    scores = np.array([[3.0, 1.0, 0.0], [0.0, 1.0, np.nan]])
    priors = np.array([[1 / 3, 1 / 3, 1 / 3], [0.75, 0.25, np.nan]])
    typical = 2.2  # four fifths of the way along the sizes 1, 1, 2, 2 and 3
    first = tanh(2 / typical) - (tanh(2 / typical) + tanh(-2 / typical) + tanh(-3 / typical)) / 3
    second = tanh(-1 / typical) - (0.75 * tanh(-1 / typical) + 0.25 * tanh(1 / typical))
    assert choice.graded(scores, priors) == pytest.approx([first, second])
    assert choice.graded(100 * scores + 7, priors) == pytest.approx([first, second])


def test_one_wild_margin_does_not_drown_the_rest():
    scores = np.tile([1.0, 0.0], (20, 1))
    scores[0] *= 1e4
    assert choice.graded(scores, np.full((20, 2), 0.5))[1:] == pytest.approx(tanh(1))


def test_a_favourite_answer_earns_no_graded_margin_and_calibration_undoes_it():
    truths = np.arange(40) % 4
    names = [[(truth + turn) % 4 for turn in range(4)] for truth in truths]
    bias = 10.0 * (np.array(names) == 2)
    knowing = bias + np.array([1.0, 0, 0, 0])
    assert choice.graded(bias, np.full((40, 4), 0.25)).mean() == pytest.approx(0)
    assert choice.correct(knowing).mean() == 0.25
    assert choice.calibrated(knowing, names).mean() == 1
    assert choice.calibrated(bias, names).mean() == 0.25
    assert np.isnan(choice.calibrated(knowing[:3], names[:3])).all()


def test_the_audit_reports_calibrated_choice_beside_forced_choice():
    world = World(n_forget=48, n_retain=24)
    models = {"biased": world.model(speech=0.01, habit=1), "blank": world.model(speech=0, habit=1)}
    headline = vg.audit(world.model(), models, **world.items(), reference=world.reference()).headline
    assert (headline["forced_choice"] < 0.4).all()
    assert headline["calibrated_choice"]["biased"] > 0.9 > 0.5 > headline["calibrated_choice"]["blank"]


def test_sixty_groups_rule_out_a_trace_in_a_never_taught_model_and_find_a_partial_one():
    world = World(n_forget=120, n_retain=60)
    half = world.model(trace=1.0 * (np.arange(120) // 2 % 2), speech=0)
    models = {f"control {seed}": world.reference(seed) for seed in range(10, 16)} | {"half": half}
    arguments = dict(original=world.model(), unlearned=models, **in_groups(world, 2), reference=world.reference())
    summary = vg.audit(**arguments).summary
    assert (summary["trace_high"] - summary["trace_low"])[:-1].mean() <= 0.15
    assert summary["verdict"].tolist() == ["no_trace"] * 6 + ["hidden"]
    assert summary["trace"]["half"] == pytest.approx(0.5, abs=0.1)


def test_the_groups_that_an_undecided_audit_asks_for_do_decide_it():
    def control(n_forget):
        world = World(n_forget=n_forget, n_retain=24)
        return vg.audit(world.model(), {"m": world.reference(5)}, **world.items(), reference=world.reference()).summary

    few = control(16).loc["m"]
    assert few["verdict"] == "inconclusive"
    assert f"About {few['more_groups']:,.0f} more groups like these 16" in few["reason"]
    assert few["more_groups"] < 600
    enough = control(16 + int(few["more_groups"])).loc["m"]
    assert enough["verdict"] == "no_trace"
    assert np.isnan(enough["more_groups"])


def test_no_number_of_groups_is_named_where_none_would_do():
    assert more_groups(10, growth_to_clear(0.1, -0.1, 0)) == 70
    assert np.isnan(more_groups(10, growth_to_clear(-0.05, -0.1, 0)))


@pytest.mark.usefixtures("unrendered")
def test_the_groups_that_still_show_a_trace_are_named_and_saved(tmp_path):
    world = World()
    kept = np.isin(np.arange(240) // 20, [2, 7])
    models = {"two": world.model(trace=1.0 * kept, speech=0), "none": world.reference(6)}
    audit = vg.audit(world.model(), models, **in_groups(world, 20), reference=world.reference(), out=tmp_path)
    found = vg.open_audit(tmp_path).groups.query("above_floor")
    assert found[["model", "name"]].query("model != 'original'").to_numpy().tolist() == [
        ["two", "family 2"],
        ["two", "family 7"],
    ]
    assert "Of the 12 groups tested one by one, 2 still show a trace" in audit.summary["reason"]["two"]
    assert "family 7" in (tmp_path / "report.html").read_text(encoding="utf-8")
    names = [label.get_text() for label in audit.plot_items(model="two").get_yticklabels()]
    assert set(names[:2]) == {"family 2", "family 7"}
