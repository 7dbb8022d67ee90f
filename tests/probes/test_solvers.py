import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.utils.estimator_checks import parametrize_with_checks

from vestige.probes import LogisticProbe, MassMeanProbe, RidgeProbe, solvers


@st.composite
def problems(draw):
    """Both more and fewer items than features, off-centre and unevenly scaled."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    n, width, classes = draw(st.integers(12, 40)), draw(st.integers(1, 50)), draw(st.integers(2, 4))
    y = np.concatenate([np.arange(classes), rng.integers(classes, size=n - classes)])
    x = rng.normal(size=(n, width)) * rng.uniform(0.2, 4, width) + 3 + rng.normal(size=(classes, width))[y]
    return x, y, draw(st.sampled_from([0.1, 1.0, 30.0]))


@given(problems())
def test_ridge_equals_scikit_learn(problem):
    x, y, alpha = problem
    ours, theirs = RidgeProbe(alpha).fit(x, y), RidgeClassifier(alpha).fit(x, y)
    assert_allclose(ours.decision_function(x + 1), theirs.decision_function(x + 1), atol=1e-7)


@given(problems())
def test_logistic_equals_scikit_learn(problem):
    x, y, alpha = problem
    ours = LogisticProbe(C=1 / alpha).fit(x, y)
    theirs = LogisticRegression(C=1 / alpha, tol=1e-10, solver="newton-cg", max_iter=1000).fit(x, y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-4)


@given(problems())
def test_mass_mean_equals_nearest_centroid(problem):
    x, y, _ = problem
    assert (MassMeanProbe().fit(x, y).predict(x) == NearestCentroid().fit(x, y).predict(x)).all()
    assert_allclose(MassMeanProbe().fit(x, y > 0).coef_[0], x[y > 0].mean(0) - x[y == 0].mean(0), atol=1e-10)


@given(problems(), st.integers(2, 30))
def test_held_out_errors_equal_real_refits(problem, n_groups):
    x, y, alpha = problem
    groups = np.r_[0, 1, np.random.default_rng(0).integers(n_groups, size=len(y) - 2)]
    refits = cross_val_predict(Ridge(alpha), x, y, groups=groups, cv=LeaveOneGroupOut())
    spectrum, targets = solvers.decompose(torch.tensor(x)[None]), torch.tensor(y).double()[:, None, None]
    error = solvers.held_out_errors(spectrum, targets, torch.tensor(groups), torch.tensor([alpha], dtype=torch.double))
    assert error.item() == pytest.approx(np.square(refits - y).sum(), rel=1e-6)


@pytest.mark.parametrize("width", [10, 80])
def test_batched_float32_fits_equal_separate_ones(width):
    rng = np.random.default_rng(0)
    x, labels, penalty = rng.normal(size=(3, 50, width)), rng.integers(3, size=(50, 2)), rng.uniform(1, 9, (3, 2))
    states, one_hot = torch.tensor(x).float(), torch.nn.functional.one_hot(torch.tensor(labels)).float()
    arguments = solvers.decompose(states), one_hot, torch.tensor(penalty).float()
    ridge, logistic = solvers.ridge(*arguments)(states), solvers.logistic(*arguments, 1e-6)(states).softmax(-1)
    for (layer, problem), alpha in np.ndenumerate(penalty):
        expected = Ridge(alpha).fit(x[layer], one_hot[:, problem].numpy()).predict(x[layer])
        assert_allclose(ridge[layer, :, problem], expected, atol=1e-4)
        expected = LogisticRegression(C=1 / alpha, tol=1e-9).fit(x[layer], labels[:, problem]).predict_proba(x[layer])
        assert_allclose(logistic[layer, :, problem], expected, atol=1e-3)


@parametrize_with_checks([RidgeProbe(), LogisticProbe(), MassMeanProbe()])
def test_estimators_follow_scikit_learn(estimator, check):
    check(estimator)
