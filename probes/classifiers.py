"""Any scikit-learn classifier as a probe: check it, fit copies of it, and read a score for every class."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sklearn.base import clone
from sklearn.utils import get_tags
from torch import Tensor

from vestige.probes.estimators import LogisticProbe, MassMeanProbe

Features = Float[np.ndarray, "item width"]
ClassScores = Float[np.ndarray, "item class"]


class Classifier(Protocol):
    """What scikit-learn calls a classifier. It may also have `decision_function` or `predict_proba`."""

    def fit(self, X: Any, y: Any, /) -> Any: ...

    def predict(self, X: Any, /) -> Any: ...


ProbeName = Literal["ridge", "logistic", "mass_mean"]
ProbeChoice = ProbeName | Classifier


def check_probe(probe: ProbeChoice) -> None:
    """Raise a ValueError unless this is a probe's name or a classifier. Nothing is fitted."""
    choices = f"choose from {', '.join(get_args(ProbeName))}, or pass a scikit-learn classifier"
    if isinstance(probe, str):
        if probe not in get_args(ProbeName):
            raise ValueError(f"unknown probe {probe!r}: {choices}")
        return
    if isinstance(probe, type):
        raise ValueError(f"the probe {probe.__name__} is a class: pass an instance, such as {probe.__name__}()")
    kind = _estimator_type(probe)
    if kind not in ("classifier", None):
        raise ValueError(f"the probe {probe_name(probe)} is not a classifier: scikit-learn calls it a {kind}")
    if kind is None and not (hasattr(probe, "fit") and hasattr(probe, "predict")):
        raise ValueError(f"the probe {probe_name(probe)} lacks `fit` or `predict`: {choices}")
    if clone(probe, safe=False) is probe:
        raise ValueError(f"the probe {probe_name(probe)} is frozen, so it cannot be fitted afresh in each fold")


def probe_name(probe: ProbeChoice) -> str:
    """A name for messages and records. Two probes with other settings can share it, so it is no key for a cache."""
    if isinstance(probe, str):
        return probe
    if hasattr(probe, "get_params"):
        return " ".join(repr(probe).split())
    return getattr(probe, "__name__", type(probe).__name__)


def as_classifier(probe: ProbeChoice) -> Classifier | None:
    """The classifier that a choice stands for; None for "ridge", which has a solver of its own."""
    check_probe(probe)
    if isinstance(probe, str):
        return {"ridge": None, "logistic": LogisticProbe(), "mass_mean": MassMeanProbe()}[probe]
    return probe


@dataclass(frozen=True)
class Fitted:
    """A copy of a classifier, fitted on one layer. It saw the classes numbered `seen`, under the names `labels`.

    `estimator` is None where there was nothing to learn: fewer than two classes, or features that never vary.
    """

    estimator: Any
    seen: Int[np.ndarray, " seen"]
    labels: np.ndarray
    n_classes: int

    def votes(self, x: Features) -> ClassScores:
        """1 for the class that is predicted, and 0 for the others. With nothing learned, the classes seen tie."""
        votes = np.zeros((len(x), self.n_classes), np.float32)
        if self.estimator is None:
            votes[:, self.seen] = 1
        else:
            predicted = self._output("predict", x, [(len(x),)])
            votes[np.arange(len(x)), self._classes(predicted)] = 1
        return votes

    def scores(self, x: Features) -> ClassScores:
        """Finite scores from `decision_function`, else `predict_proba`, else `predict`. No unseen class ranks first."""
        shape = (len(x), len(self.seen))
        if hasattr(self.estimator, "decision_function"):
            shapes: list[tuple[int, ...]] = [shape]
            if len(self.seen) == 2:  # then one score is usual
                shapes.insert(0, (len(x),))
            values = self._numbers("decision_function", x, shapes)
            if values.ndim == 1:
                values = np.stack([-values / 2, values / 2], axis=1)
            values = _finite(values)
            unseen = values.min(1, keepdims=True) - 1
        elif hasattr(self.estimator, "predict_proba"):
            values = _finite(self._numbers("predict_proba", x, [shape]))
            unseen = np.minimum(values.min(1, keepdims=True), 0)
        else:
            return self.votes(x)
        scores = np.repeat(unseen, self.n_classes, axis=1)
        scores[:, self._classes(getattr(self.estimator, "classes_", self.labels))] = values
        return scores

    def _output(self, method: str, x: Features, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
        with _blaming(self.estimator, method):
            values = np.asarray(getattr(self.estimator, method)(x.copy()))
        if values.shape not in shapes:
            raise self._fault(f"shape {values.shape} from `{method}`: expected {shapes[0]}")
        return values

    def _numbers(self, method: str, x: Features, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
        values = self._output(method, x, shapes)
        if values.dtype.kind not in "biuf" or np.isnan(values).any():
            raise self._fault(f"values that are not numbers from `{method}`")
        return values.astype(np.float32)

    def _classes(self, labels: Any) -> list[int]:
        numbers = dict(zip(self.labels.tolist(), self.seen.tolist(), strict=True))
        listed = np.asarray(labels).tolist()
        if strangers := [label for label in listed if label not in numbers]:
            raise self._fault(
                f"{strangers[0]!r}: expected one of the labels it was fitted on, {reprlib.repr([*numbers])}"
            )
        return [numbers[label] for label in listed]

    def _fault(self, returned: str) -> ValueError:
        return ValueError(f"the probe {probe_name(self.estimator)} returned {returned}")


def fit(
    probe: Classifier,
    x: Features,
    y: Int[np.ndarray, " item"],
    n_classes: int,
    seed: int,
    names: np.ndarray | None = None,
) -> Fitted:
    """Fit a copy. It is shown each class under its entry in `names`, or else numbered from 0 with no gaps."""
    seen, codes = np.unique(y, return_inverse=True)
    labels = np.arange(len(seen)) if names is None else names[seen]
    if len(seen) < 2 or (x == x[0]).all():
        return Fitted(None, seen, labels, n_classes)
    estimator = _seeded_copy(probe, seed)
    with _blaming(estimator, "fit"):
        estimator.fit(x.copy(), labels[codes])
    return Fitted(estimator, seen, labels, n_classes)


@dataclass(frozen=True)
class LayerClassifiers:
    """A fitted classifier for each layer. It is called as a `solvers.Linear` of one problem is."""

    layers: list[Fitted]

    @classmethod
    def fit(
        cls, probe: Classifier, x: Float[Tensor, "layer item width"], y: Int[Tensor, " item"], n_classes: int, seed: int
    ) -> "LayerClassifiers":
        return cls([fit(probe, states, y.cpu().numpy(), n_classes, seed) for states in x.cpu().numpy()])

    def __call__(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item 1 class"]:
        scores = [fitted.scores(states) for fitted, states in zip(self.layers, x.cpu().numpy(), strict=True)]
        return torch.from_numpy(np.stack(scores)).to(x)[:, :, None]

    def cpu(self) -> "LayerClassifiers":
        return self


def held_out_votes(
    probe: Classifier,
    x: Float[Tensor, "layer item width"],
    y: Int[Tensor, "item problem"],
    folds: Sequence[Bool[Tensor, " item"]],
    names: np.ndarray,
    seed: int,
) -> Float[Tensor, "layer item problem class"]:
    """Each item's predicted class, by a copy that was fitted without its fold."""
    features = x.cpu().numpy()
    classes = y.cpu().numpy()
    votes = np.empty((len(x), *y.shape, len(names)), np.float32)
    for layer, problem, fold in np.ndindex(len(x), y.shape[1], len(folds)):
        test = folds[fold].cpu().numpy()
        fitted = fit(probe, features[layer, ~test], classes[~test, problem], len(names), seed, names)
        votes[layer, test, problem] = fitted.votes(features[layer, test])
    return torch.from_numpy(votes).to(x)


def _estimator_type(probe: Any) -> str | None:
    try:
        return get_tags(probe).estimator_type
    except AttributeError:  # it does not inherit from scikit-learn's base class
        return getattr(probe, "_estimator_type", None)


def _seeded_copy(probe: Classifier, seed: int) -> Any:
    estimator = clone(probe, safe=False)
    parameters = estimator.get_params(deep=True) if hasattr(estimator, "get_params") else {}
    changes: dict[str, Any] = {}
    for path, value in parameters.items():
        name = path.rpartition("__")[2]
        if name == "random_state" and value is None:
            changes[path] = seed
        elif name == "decision_function_shape":
            changes[path] = "ovr"  # with three classes, an SVM's score for each pair would pass for one for each class
    if changes:
        estimator.set_params(**changes)
    # A splitter, such as a search's `cv`, holds a seed but is no estimator.
    for part in (estimator, *parameters.values()):
        if not hasattr(part, "get_params") and getattr(part, "random_state", seed) is None:
            part.random_state = seed
    return estimator


def _finite(values: np.ndarray) -> np.ndarray:
    """Put an infinite score just beyond the finite ones of its item."""
    bounded = np.where(np.isfinite(values), values, 0)
    return values.clip(bounded.min(1, keepdims=True) - 1, bounded.max(1, keepdims=True) + 1)


@contextmanager
def _blaming(estimator: Any, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The probe {probe_name(estimator)} raised this in `{method}`.")
        raise
