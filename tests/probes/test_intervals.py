import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from vestige.probes.intervals import auroc, bootstrap_reach, holm, mean_interval


def test_auroc_is_scikit_learn_s_for_each_column_with_ties():
    rng = np.random.default_rng(0)
    positive = rng.random(60) < 0.3
    scores = (rng.normal(size=(60, 3)) + positive[:, None] * [0, 1, -2]).round()
    assert auroc(scores, positive) == pytest.approx([roc_auc_score(positive, column) for column in scores.T])


def test_holm_by_hand():
    assert holm(np.array([0.04, 0.01, 0.03, 0.5])) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_copies_within_a_group_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=12)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    copies = values.repeat(20)
    groups = np.arange(12).repeat(20)

    def mean(counts):
        return (counts @ copies / counts.sum(1))[None]

    assert mean_interval(copies, groups)[1:] == pytest.approx((low, high))
    assert bootstrap_reach(mean, groups, 0.95, 2000, 0) == pytest.approx([(high - low) / 2], rel=0.05)
    assert bootstrap_reach(mean, np.arange(240), 0.95, 2000, 0) < (high - low) / 6
