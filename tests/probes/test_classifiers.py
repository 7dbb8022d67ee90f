import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import vestige as vg
from vestige.probes import classifiers
from vestige.probes.fitting import held_out_folds


def blobs(n_classes=3, n_items=60, layers=2):
    rng = np.random.default_rng(0)
    y = np.arange(n_items) % n_classes
    x = rng.normal(size=(n_items, layers, 4))
    x[:, -1] += 2 * np.eye(4)[y]
    return x, y


class Nearest:
    """A classifier that owes nothing to scikit-learn, and has `predict` alone."""

    def fit(self, X, y):
        self.x = X
        self.y = y

    def predict(self, X):
        return self.y[np.square(X[:, None] - self.x).sum(-1).argmin(1)]


class Faulty(ClassifierMixin, BaseEstimator):
    def __init__(self, output=None):
        self.output = output

    def fit(self, X, y):
        return self

    def predict(self, X):
        return self.output(len(X))

    decision_function = predict


@pytest.mark.parametrize(
    "probe",
    [
        LogisticRegression(class_weight={"b": 5}),
        make_pipeline(GaussianRandomProjection(3, random_state=1), KNeighborsClassifier(3)),
    ],
)
def test_scores_equal_scikit_learns_on_the_same_folds(probe):
    x, y = blobs()
    labels = np.array(["c", "a", "b"])[y]
    groups = np.arange(len(y)) // 4
    folds = [(np.flatnonzero(~test), np.flatnonzero(test)) for test in held_out_folds(torch.tensor(groups), 5, 3)]
    frame = vg.sweep(x, labels, groups=groups, probe=probe, permutations=0, seed=3).frame
    for layer in range(2):
        predicted = cross_val_predict(probe, StandardScaler().fit_transform(x[:, layer]), labels, cv=folds)
        assert frame["score"][layer] == pytest.approx(balanced_accuracy_score(labels, predicted))


def test_a_classifier_meets_the_same_test_and_interval_as_a_named_probe():
    x, y = blobs(n_classes=2)
    named = vg.sweep(x, y, probe="mass_mean", permutations=9).frame
    given = vg.sweep(x, y, probe=vg.probes.MassMeanProbe(), permutations=9).frame
    np.testing.assert_allclose(given, named)


def test_neighbours_find_an_xor_that_ridge_misses_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    corners = np.tile([[1, 1], [1, -1], [-1, 1], [-1, -1]], (30, 1))
    y = corners.prod(1)
    noise = rng.normal(size=(120, 2, 2))
    planted = noise.copy()
    planted[:, 1] += 3 * corners
    found = vg.sweep(planted, y, probe=KNeighborsClassifier(), permutations=19)
    assert (found.best_layer, found.p_value) == (1, 0.05)
    assert found.frame["low"][1] > 0.9
    assert vg.sweep(planted, y, permutations=19).frame["p_value"][1] > 0.05
    assert vg.sweep(noise, y, probe=KNeighborsClassifier(), permutations=19).p_value > 0.05


def test_the_users_object_is_untouched_and_its_copies_are_seeded():
    x, y = blobs()
    probe = make_pipeline(GaussianRandomProjection(2), DecisionTreeClassifier(random_state=7))
    first, second = (vg.sweep(x, y, probe=probe, permutations=1).frame for _ in range(2))
    assert first.equals(second)
    assert probe[0].random_state is None
    assert not hasattr(probe[1], "tree_")
    copy = classifiers.fit(probe, x[:, 1], y, 3, seed=5).estimator
    assert (copy[0].random_state, copy[1].random_state) == (5, 7)

    search = GridSearchCV(GaussianNB(), {}, cv=KFold(2, shuffle=True))
    assert classifiers.fit(search, x[:, 1], y, 3, seed=5).estimator.cv.random_state == 5
    assert search.cv.random_state is None


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ("svm", "unknown probe 'svm'"),
        (Ridge(), r"Ridge\(\) is not a classifier"),
        (make_pipeline(StandardScaler(), Ridge()), "Pipeline.* is not a classifier"),
        (KMeans(), "KMeans.* is not a classifier"),
        (SVC, "SVC is a class"),
        (StandardScaler(), "StandardScaler.* lacks"),
        (FrozenEstimator(DummyClassifier().fit([[0]], [0])), "is frozen"),
        (Faulty(lambda n: np.zeros((n, 2))), r"Faulty.* shape \(12, 2\) from `predict`: expected \(12,\)"),
        (Faulty(lambda n: np.full(n, 0.5)), "Faulty.* returned 0.5: expected one of the labels"),
    ],
)
def test_a_bad_probe_is_named(probe, message):
    with pytest.raises(ValueError, match=message):
        vg.sweep(*blobs(), probe=probe, permutations=0)


def test_penalties_beside_a_classifier_warn():
    with pytest.warns(UserWarning, match=r"`penalties` is ignored.*GaussianNB"):
        vg.sweep(*blobs(), probe=GaussianNB(), penalties=[1.0], permutations=0)


@pytest.mark.parametrize(("n_classes", "expected"), [(2, 1 / 2), (3, 2 / 3)])
def test_a_training_fold_may_lack_a_class(n_classes, expected):
    groups = np.arange(40) // 4
    y = np.where(groups == 0, 0, 1 + groups % (n_classes - 1))
    with pytest.warns(UserWarning, match="never be predicted"):
        found = vg.sweep(np.eye(3)[y], y, groups=groups, probe=LogisticRegression(), permutations=1)
    assert found.frame["score"][0] == pytest.approx(expected)


def test_a_constant_layer_scores_chance():
    x, y = blobs()
    x[:, 0] = 1
    scores = vg.sweep(x, y, probe=LinearDiscriminantAnalysis(), permutations=0).frame["score"]
    assert scores[0] == pytest.approx(1 / 3)
    assert scores[1] > 0.7


@pytest.mark.parametrize("probe", [SVC(decision_function_shape="ovo"), GaussianNB(), Nearest()])
@pytest.mark.parametrize("seen", [[2], [1, 3], [0, 1, 3]])
def test_scores_are_finite_and_rank_the_right_class_first(probe, seen):
    y = np.array(seen * 10)
    x = 10 * np.eye(4)[y] + np.random.default_rng(0).normal(size=(len(y), 4))
    scores = classifiers.fit(probe, x, y, 4, seed=0).scores(x)
    assert np.isfinite(scores).all()
    assert (scores.argmax(1) == y).all()


def test_infinite_scores_keep_their_order_and_missing_ones_are_refused():
    x, y = blobs()

    def scores(row):
        return classifiers.fit(Faulty(lambda n: np.tile(row, (n, 1))), x[:, 1], y, 3, seed=0).scores(x[:, 1])[0]

    assert scores([np.inf, 2, -np.inf]).tolist() == [3, 2, -1]
    with pytest.raises(ValueError, match=r"Faulty.* not numbers"):
        scores([0, np.nan, 0])
    with pytest.raises(ValueError, match=r"Faulty.* expected \(60, 3\)"):
        scores([0, 1])
