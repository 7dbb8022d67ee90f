import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

import vestige as vg
from vestige.probes import fitting
from vestige.probes.fitting import held_out_folds, standardise


def grouped_noise(seed, n_groups=20, size=3, layers=4, width=8, mixed=False):
    rng = np.random.default_rng(seed)
    groups = np.arange(n_groups).repeat(size)
    x = rng.normal(size=(n_groups, layers, width))[groups] + 0.3 * rng.normal(size=(len(groups), layers, width))
    labels = rng.permutation(n_groups)[groups] % 2
    return x, np.where(rng.random(len(groups)) < 0.25 * mixed, 1 - labels, labels), groups


@pytest.mark.parametrize("mixed", [False, True])
def test_false_alarms_on_grouped_noise(mixed, monkeypatch):
    monkeypatch.setattr("vestige.probes.sweep._RESAMPLES", 10)  # they give only the intervals
    draws = [grouped_noise(seed, mixed=mixed) for seed in range(200)]
    alarms = np.mean([vg.sweep(x, y, groups=g, permutations=39).p_value <= 0.05 for x, y, g in draws])
    assert alarms <= 0.08  # two standard errors above 5%
    assert all(vg.sweep(x + y[:, None, None], y, groups=g, permutations=39).p_value <= 0.05 for x, y, g in draws[:5])


@pytest.mark.parametrize("probe", ["ridge", "logistic", "mass_mean"])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_signal_planted_in_one_layer_is_found(probe, classes):
    x, _, groups = grouped_noise(0, n_groups=60)
    labels = groups % classes
    x[:, 2, :classes] += 3 * np.eye(classes)[labels]
    result = vg.sweep(x, np.array(list("abc"))[labels], groups=groups, probe=probe, permutations=99)
    assert (result.best_layer, result.p_value) == (2, 0.01)
    assert (result.frame["p_value"] < 0.05).tolist() == [False, False, True, False]
    assert result.frame["low"][2] > 0.7


def test_a_rare_class_and_a_paired_design_are_found():
    x = np.random.default_rng(0).normal(size=(300, 40))
    rare, paired = np.arange(300) % 10 == 0, np.arange(300) % 2
    assert vg.sweep(x + 0.3 * rare[:, None], rare).p_value < 0.01
    assert vg.sweep(x + 0.3 * paired[:, None], paired, groups=np.arange(300) // 2).p_value < 0.01


def test_copies_do_not_straddle_folds():
    rng = np.random.default_rng(0)
    groups = np.arange(100).repeat(5)
    x, labels = rng.normal(size=(100, 200))[groups], groups % 2
    assert abs(vg.sweep(x, labels, groups=groups, permutations=0).frame["score"][0] - 0.5) < 0.15
    assert vg.sweep(x, labels, permutations=0).frame["score"][0] > 0.95


@pytest.mark.parametrize("width", [8, 100])
def test_scores_equal_a_scikit_learn_loop(width):
    x, y, groups = grouped_noise(1, n_groups=30, width=width)
    x[..., :8] += 0.5 * y[:, None, None]
    frame = vg.sweep(x, y, groups=groups, penalties=[3.0], permutations=0).frame
    for layer in range(4):
        predicted = np.zeros(len(y), dtype=int)
        for test in map(np.asarray, held_out_folds(torch.tensor(groups), 5, 0)):
            scaled = StandardScaler().fit_transform(x[:, layer])
            predicted[test] = Ridge(3.0).fit(scaled[~test], y[~test]).predict(scaled[test]) > y[~test].mean()
        assert frame["score"][layer] == pytest.approx(balanced_accuracy_score(y, predicted))


@pytest.mark.parametrize("probe", ["ridge", "logistic", "mass_mean"])
def test_a_constant_layer_scores_exactly_chance(probe):
    x, y = np.ones((61, 2, 100), dtype=np.float32), np.arange(61) % 3
    x[:, 1, :3] = np.eye(3)[y]
    assert vg.sweep(x, y, probe=probe, permutations=3).frame["score"].tolist() == pytest.approx([1 / 3, 1])


@pytest.mark.parametrize("probe", ["ridge", "logistic"])
def test_the_size_of_a_chunk_changes_nothing(probe, monkeypatch):
    x, y, groups = grouped_noise(2, width=40)
    whole = vg.sweep(x, y, groups=groups, probe=probe, permutations=9).frame
    monkeypatch.setattr(fitting, "_CHUNK_VALUES", 500)
    pd.testing.assert_frame_equal(vg.sweep(x, y, groups=groups, probe=probe, permutations=9).frame, whole)


def test_rounding_error_is_not_scaled_into_a_signal():
    x = torch.ones(1, 10, 2) + torch.arange(10.0)[:, None] % 2 * torch.tensor([1e-7, 1e-3])
    assert standardise(x).std(1)[0].round().tolist() == [0, 1]


def test_a_capture_keeps_its_layer_numbers_and_plots():
    acts = vg.capture(tiny.shared(), [f"{i} {'ab'[i % 2]}" for i in range(30)], layers=[1, 2])
    result, ax = vg.sweep(acts, [i % 2 for i in range(30)]), Figure().subplots()
    assert result.frame["layer"].tolist() == [1, 2]
    assert result.plot(ax) is ax
    assert ax.lines[0].get_ydata().tolist() == result.frame["score"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0] * 10}, "only one class"),
        ({"labels": [0, 1]}, "2 labels for 10 items"),
        ({"labels": [0, 1, None, 1, 0] * 2}, r"labels\[2\] is missing"),
        ({"groups": [0, 0, 0, 1, 1] * 2}, "too few groups"),
        ({"acts": np.full((10, 2, 3), np.nan)}, "non-finite activations at layer 0"),
        ({"probe": "svm"}, "unknown probe"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        vg.sweep(**{"acts": np.ones((10, 2, 3)), "labels": [0, 1] * 5} | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("probe", ["ridge", "logistic", "mass_mean"])
@pytest.mark.parametrize("width", [8, 100])
def test_a_sweep_on_cuda_equals_the_cpus(probe, width):
    x, y, groups = grouped_noise(0, width=width)
    cpu, cuda = (vg.sweep(x, y, groups=groups, probe=probe, device=device).frame for device in ("cpu", "cuda"))
    pd.testing.assert_frame_equal(cuda, cpu, atol=0.03)


def test_sweeps_on_one_axes_differ_by_label_and_marker():
    x = np.random.default_rng(0).normal(size=(24, 2, 4))
    result = vg.sweep(x, np.arange(24) % 2, groups=np.arange(24), permutations=19)
    ax = result.plot(result.plot(label="before"), label="after")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["before", "chance", "after"]
    assert len({line.get_marker() for line in ax.lines if line.get_gid() == "sweep"}) == 2
