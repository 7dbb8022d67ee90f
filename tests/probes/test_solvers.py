import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.utils.estimator_checks import parametrize_with_checks

from vestige.probes import LogisticProbe, MassMeanProbe, RidgeProbe, crossfit, moments, solvers
from vestige.probes.fitting import held_out_folds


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


def nested_ridge(x, y, groups, grid):
    """The penalty that real refits choose, and the fit with it."""
    refits = [cross_val_predict(Ridge(alpha), x, y, groups=groups, cv=LeaveOneGroupOut()) for alpha in grid]
    best = grid[np.argmin([np.square(predicted - y).sum() for predicted in refits])]
    return best, Ridge(best).fit(x, y)


@settings(max_examples=12)
@given(problems(), st.integers(6, 12))
def test_shared_folds_equal_real_nested_refits(problem, n_groups):
    (x, y, _), grid = problem, [0.3, 10.0, 300.0]
    groups = np.r_[:6, np.random.default_rng(0).integers(n_groups, size=len(y) - 6)]
    targets, folds = np.stack([y, x[:, 0] + y[::-1]], axis=1), held_out_folds(torch.tensor(groups), 3, 0)
    arguments = torch.tensor(x)[None], torch.tensor(targets)[..., None], torch.tensor(groups), folds
    scores, chosen = crossfit.ridge(*arguments, torch.tensor(grid, dtype=torch.double))
    for (fold, test), column in itertools.product(enumerate(map(np.asarray, folds)), range(2)):
        best, fitted = nested_ridge(x[~test], targets[~test, column], groups[~test], grid)
        assert chosen[0, fold, column] == best
        assert_allclose(scores[0, test, column, 0], fitted.predict(x[test]), atol=1e-6)


@pytest.mark.parametrize(("width", "classes"), [(10, 2), (80, 2), (80, 3)])
def test_logistic_folds_equal_separate_fits(width, classes):
    x, y = np.random.default_rng(0).normal(size=(50, width)), np.arange(50) % classes
    folds, one_hot = held_out_folds(torch.arange(50), 3, 0), torch.eye(classes)[y][:, None]
    penalty = torch.tensor([[[2.0], [5.0], [9.0]]])
    scores = crossfit.logistic(torch.tensor(x).float()[None], one_hot, folds, penalty)[0, :, 0].softmax(-1)
    for test, alpha in zip(map(np.asarray, folds), penalty.flatten().tolist(), strict=True):
        fitted = LogisticRegression(C=1 / alpha, tol=1e-9).fit(x[~test], y[~test])
        assert_allclose(scores[test], fitted.predict_proba(x[test]), atol=5e-3)


@pytest.mark.parametrize("width", [6, 70])
def test_ridge_from_blocks_equals_scikit_learn(width, monkeypatch):
    monkeypatch.setattr(moments, "BLOCK_ROWS", 16)
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(60, width)) + 1, rng.integers(7, size=60)
    y = x[:, :3] + rng.normal(size=(60, 3))

    def fetch(rows):
        return torch.tensor(x).float()[rows], torch.tensor(y).float()[rows]

    found = moments.Moments.of(fetch, torch.arange(60))
    best, fitted = nested_ridge(x, y, groups, [width * p for p in (0.01, 0.1, 1, 10, 100)])
    assert found.choose_penalty(fetch, torch.arange(60), torch.tensor(groups)) == pytest.approx(best)
    assert_allclose(found.ridge(best)(torch.tensor(x).float()[None])[0, :, 0], fitted.predict(x), atol=1e-4)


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
