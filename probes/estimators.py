"""The solvers as scikit-learn classifiers, for one layer at a time. They do not rescale their input."""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from vestige.probes import solvers


class _Probe(ClassifierMixin, BaseEstimator):
    def _solve(self, x: Tensor, one_hot: Tensor) -> solvers.Linear:
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the probe. The features are not rescaled, so standardise them first.

        Parameters
        ----------
        X
            One layer's activations, (item, width).
        y
            A label for each item.

        Returns
        -------
        self
            With `classes_`, `coef_` and `intercept_` set.
        """
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("a probe needs at least 2 classes, but the labels hold 1 class")
        one_hot = torch.nn.functional.one_hot(torch.tensor(codes)).double()
        fitted = self._solve(torch.tensor(np.ascontiguousarray(X))[None], one_hot[:, None])
        weights = fitted.weights[0, :, 0].T.numpy()
        bias = fitted.bias[0, 0].numpy()
        if len(self.classes_) == 2:
            weights = weights[1:] - weights[:1]
            bias = bias[1:] - bias[:1]
        self.coef_ = weights
        self.intercept_ = bias
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Score each class.

        Parameters
        ----------
        X
            One layer's activations, (item, width).

        Returns
        -------
        numpy.ndarray
            (item, class). With two classes it is (item,), and positive for the second.
        """
        check_is_fitted(self)
        scores = validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Pick the class with the highest score.

        Parameters
        ----------
        X
            One layer's activations, (item, width).

        Returns
        -------
        numpy.ndarray
            A label for each item.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return self.classes_[(scores > 0).astype(int)]
        return self.classes_[scores.argmax(1)]


class RidgeProbe(_Probe):
    """Least squares on labels coded as -1 and 1: the objective of scikit-learn's `RidgeClassifier`.

    It is for one layer. A probe shows what can be read from the states, and not that the model uses it.

    Parameters
    ----------
    alpha
        The penalty on the squared weights, above 0. It is not tuned here, as it is in `sweep`.

    Attributes
    ----------
    classes_
        The labels, in order.
    coef_, intercept_
        The weights (class, width) and the biases. Two classes have a single row, which is positive for the second.

    Examples
    --------
    >>> vg.probes.RidgeProbe().fit([[0], [1], [4], [5]], ["no", "no", "yes", "yes"]).predict([[6]]).tolist()
    ['yes']
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def _solve(self, x: Tensor, one_hot: Tensor) -> solvers.Linear:
        # With two classes, the difference of the two 0/1 fits is the fit to -1/1.
        targets = one_hot if one_hot.shape[-1] == 2 else 2 * one_hot - 1
        return solvers.ridge(solvers.decompose(x), targets, x.new_full((1, 1), _positive(self.alpha, "alpha")))


class LogisticProbe(_Probe):
    """Multinomial logistic regression with an L2 penalty: the objective of scikit-learn's `LogisticRegression`.

    It is for one layer. A probe shows what can be read from the states, and not that the model uses it.

    Parameters
    ----------
    C
        The inverse of the penalty, above 0. It is not tuned here, as it is in `sweep`.
    tol
        The fit stops when no entry of the mean loss's gradient is larger than this.

    Attributes
    ----------
    classes_
        The labels, in order.
    coef_, intercept_
        The weights (class, width) and the biases. Two classes have a single row, which is positive for the second.

    Examples
    --------
    >>> vg.probes.LogisticProbe().fit([[0], [1], [4], [5]], ["no", "no", "yes", "yes"]).predict([[6]]).tolist()
    ['yes']
    """

    def __init__(self, C: float = 1.0, tol: float = 1e-8) -> None:
        self.C = C
        self.tol = tol

    def _solve(self, x: Tensor, one_hot: Tensor) -> solvers.Linear:
        penalty = x.new_full((1, 1), 1 / _positive(self.C, "C"))
        return solvers.logistic(solvers.decompose(x), one_hot, penalty, self.tol)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give each class a probability.

        Parameters
        ----------
        X
            One layer's activations, (item, width).

        Returns
        -------
        numpy.ndarray
            (item, class), in the order of `classes_`.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.stack([-scores, scores], axis=1))
        return softmax(scores, axis=1)


class MassMeanProbe(_Probe):
    """The nearest class mean, as in scikit-learn's `NearestCentroid`. It has nothing to tune.

    It is for one layer. With two classes, its direction is the difference of their means. It ignores how the features
    vary together, so it can miss what `RidgeProbe` reads.

    Attributes
    ----------
    classes_
        The labels, in order.
    coef_, intercept_
        The weights (class, width) and the biases. Two classes have a single row, which is positive for the second.

    Examples
    --------
    >>> vg.probes.MassMeanProbe().fit([[0], [1], [4], [5]], ["no", "no", "yes", "yes"]).predict([[6]]).tolist()
    ['yes']
    """

    def _solve(self, x: Tensor, one_hot: Tensor) -> solvers.Linear:
        return solvers.mass_mean(x, one_hot)


def _positive(value: float, name: str) -> float:
    if not 0 < value < np.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value}")
    return value
