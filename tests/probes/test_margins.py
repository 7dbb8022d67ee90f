import numpy as np
import pytest
import torch
from scipy import stats

from vestige.probes import crossfit
from vestige.probes.fitting import FOLDS, held_out_folds
from vestige.probes.intervals import min_groups
from vestige.probes.margins import margins, trace


def compare(scores, floor, groups):
    return margins(scores, floor[None], groups, np.zeros(len(scores), dtype=bool))


def test_one_cell_agrees_with_a_paired_t_test_and_a_permutation_test():
    rng = np.random.default_rng(0)
    groups, scores = np.arange(10).repeat(200), rng.normal(0.3, 1, (1, 10)).repeat(200, axis=1)
    found, means = compare(scores, np.zeros_like(scores), groups), scores[0, ::200]
    assert np.sqrt(found.variance.item()) == pytest.approx(stats.sem(means), rel=1e-4)
    exact = stats.permutation_test([means], np.mean, permutation_type="samples", alternative="greater").pvalue
    assert exact <= found.p_values.item() <= exact + 0.02


def test_an_interval_with_a_sure_ceiling_is_students():
    groups, scores = np.arange(30).repeat(100), np.random.default_rng(1).normal(0.5, 0.2, (1, 30)).repeat(100, axis=1)
    floor = np.zeros_like(scores)
    estimate, low, high = trace(compare(scores, floor, groups), compare(floor + 2, floor, groups))
    expected = stats.ttest_1samp(scores[0, ::100] / 2, 0).confidence_interval()
    assert (estimate, low, high) == pytest.approx((scores.mean() / 2, *expected), abs=2e-3)


@pytest.mark.parametrize("n_groups", [6, 10, 20])
@pytest.mark.parametrize("truth", [0.0, 0.5])
def test_coverage_with_few_groups(n_groups, truth):
    rng, covered, found = np.random.default_rng(0), [], []
    groups = np.arange(n_groups).repeat(20)
    for _ in range(150):
        ease = rng.uniform(-0.15, 0.15, n_groups)[groups]
        floor, model, original = (1.0 * (rng.random((6, len(groups))) < 0.3 + 0.5 * s + ease) for s in (0, truth, 1))
        result = compare(model, floor, groups)
        _, low, high = trace(result, compare(original, floor, groups))
        covered.append(low <= truth <= high)
        found.append(low > 0)
        assert (low > 0) == (result.p_values.min() <= 0.025) == (result.low > 0).any()
    assert np.mean(covered) >= 0.92
    assert np.mean(found) >= 0.7 if truth else np.mean(found) <= 0.05


def test_fewer_groups_than_the_minimum_can_never_show_a_margin():
    for n_groups in (min_groups(0.95) - 1, min_groups(0.95)):
        perfect = np.ones((1, n_groups * 20))
        found = compare(perfect, 0 * perfect, np.arange(n_groups).repeat(20))
        assert (found.p_values.item() <= 0.025) == (n_groups == 6)


def cross_fitted_alarms(signal, runs):
    """How often a margin is claimed for a ridge probe whose items train each other's folds.

    The first rate allows for that, and the second does not.
    With one feature, two items' scores depend on each other the most, which is the case that the allowance is for.
    """
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(10).repeat_interleave(12)
    labels = torch.randint(2, (len(groups), runs), generator=generator)
    folds = held_out_folds(groups, FOLDS, 0)
    alarms = []
    for label in labels.T:
        x = torch.randn(1, len(groups), 1, generator=generator) + signal * label[:, None]
        scores = crossfit.ridge(x, torch.eye(2)[label][:, None], groups, folds, torch.tensor([1.0]))[0]
        correct = (scores[:, :, 0].argmax(-1) == label).double().numpy()
        chance = np.full((1, *correct.shape), 0.5)
        tests = [margins(correct, chance, groups.numpy(), np.array([allows])) for allows in (True, False)]
        alarms.append([test.p_values.item() <= 0.025 for test in tests])
    return np.mean(alarms, axis=0)


def test_cross_fitted_scores_raise_few_false_alarms_and_show_a_signal():
    allowed_for, ignored = cross_fitted_alarms(0, 600)
    assert allowed_for <= 0.025 < ignored
    assert cross_fitted_alarms(2, 50)[0] >= 0.9


def test_the_best_of_many_loses_its_luck_and_a_clear_winner_nothing():
    groups = np.arange(100)
    raw = []
    corrected = []
    for seed in range(40):
        noise = np.random.default_rng(seed).normal(size=(20, 100))
        found = margins(noise, np.zeros((1, 20, 100)), groups, np.zeros(20, bool))
        raw.append(found.estimate.max())
        corrected.append(found.median_unbiased(np.ones(20, bool)).max())
    assert np.median(raw) > 0.15
    assert abs(np.median(corrected)) < 0.03
    noise[3] += 2
    found = margins(noise, np.zeros((1, 20, 100)), groups, np.zeros(20, bool))
    assert found.median_unbiased(np.ones(20, bool)).max() == pytest.approx(noise[3].mean(), abs=0.005)
