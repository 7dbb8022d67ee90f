"""Sweeps over 30 layers and 5 folds. Every runner gets the same folds and shuffles, and gives a score a layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

import vestige as vg
from benchmarks.speed.race import OURS, Race
from vestige.demo import BASE
from vestige.probes.fitting import held_out_folds, penalty_grid
from vestige.probes.sweep import shuffles

_STEPS = 35
# Given training items, their labels (item, problem) and test items, whether each is put in class 1.
Classify = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Job:
    x: torch.Tensor
    y: np.ndarray
    permutations: int


def races(data: Path) -> Iterator[dict[str, Any]]:
    statements = pd.read_csv(data / "statements" / "facts_true_false.csv")[:600]
    small = Job(vg.capture(BASE, statements["statement"]).values, statements["label"].to_numpy(), 200)
    ridge = {OURS: _ours, "RidgeCV": partial(_loop, _ridge_cv), "himalaya": partial(_loop, _himalaya)}
    logistic = {OURS: partial(_ours, probe="logistic"), "scikit-learn": partial(_loop, _logistic)}
    logistic["probelab"] = partial(_loop, _probelab)
    for work, runners, job, repeats in (
        ("ridge sweep, 600 x 576", ridge, small, 2),
        ("logistic sweep, 600 x 576, 9 permutations", logistic, replace(small, permutations=9), 1),
        ("logistic sweep, 600 x 576, no permutations", logistic, replace(small, permutations=0), 2),
        ("ridge sweep, 2,000 x 4,096", ridge, _wide(), 1),
    ):
        yield Race(work, runners, _agree, replace(job, x=job.x[:, 15:16]), job, 3.0, repeats).run()


def _wide(n_items: int = 2000, width: int = 4096) -> Job:
    """No model here is this wide, so these are drawn with a falling spectrum, and a signal that grows with depth."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(n_items) % 2
    mixing = torch.randn(256, width, generator=generator) / torch.arange(1, 257)[:, None]
    x = torch.randn(n_items, 30, 256, generator=generator) @ mixing
    x += 0.5 * torch.randn(x.shape, generator=generator)
    x += y[:, None, None] * torch.linspace(0, 0.03, 30)[:, None] * torch.randn(width, generator=generator)
    return Job(x, y.numpy(), 200)


def _ours(job: Job, probe: str = "ridge") -> tuple[np.ndarray, float]:
    # For two classes, a sweep's logistic penalty is a quarter of the one given: this is C = 10 / width.
    penalties = [0.4 * job.x.shape[2]] if probe == "logistic" else None
    found = vg.sweep(job.x, job.y, probe=probe, permutations=job.permutations, penalties=penalties)
    return found.frame["score"].to_numpy(), found.p_value


def _loop(classify: Classify, job: Job) -> tuple[np.ndarray, float]:
    y = torch.tensor(pd.factorize(job.y)[0])
    items = torch.arange(len(job.y))
    labels = torch.stack([y, *shuffles(y, items, job.permutations, np.random.default_rng(0))], 1).float().numpy()
    folds = [fold.numpy() for fold in held_out_folds(items, 5, 0)]
    scores = []
    for layer in job.x.unbind(1):
        x = StandardScaler().fit_transform(layer.numpy())
        said = np.empty_like(labels)
        for test in folds:
            said[test] = classify(x[~test], labels[~test], x[test])
        scores.append(np.mean([((said == k) & (labels == k)).sum(0) / (labels == k).sum(0) for k in (0, 1)], axis=0))
    best = np.max(scores, axis=0)
    return np.array(scores)[:, 0], (best >= best[0]).mean() if job.permutations else np.nan


def _grid(x: np.ndarray) -> np.ndarray:
    return penalty_grid(torch.empty(0), x.shape[1]).numpy()


def _ridge_cv(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    return RidgeCV(_grid(x), alpha_per_target=True, gcv_mode="eigen").fit(x, y).predict(test).reshape(
        len(test), -1
    ) > y.mean(0)


def _himalaya(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    """It has no leave-one-out, so it chooses the penalty on a single inner split, which is its cheapest way."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidgeCV

    set_backend("torch")
    inner = np.arange(len(x)) % 5 == 0
    mean = x.mean(0)
    model = KernelRidgeCV(_grid(x), cv=[(np.flatnonzero(~inner), np.flatnonzero(inner))], warn=False)
    return np.asarray(model.fit(x - mean, y - y.mean(0)).predict(test - mean)) > 0


def _logistic(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    fits = [LogisticRegression(C=10 / x.shape[1], tol=1e-4, max_iter=1000).fit(x, labels) for labels in y.T]
    return np.stack([fit.predict_proba(test)[:, 1] for fit in fits], axis=1) > y.mean(0)


def _probelab(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Its L-BFGS has no option for the tolerance, so it is given the steps that scikit-learn's needs for 1e-4."""
    from probelab import Activations
    from probelab.probes import Logistic

    train, held = (Activations.from_tensor(torch.from_numpy(part)) for part in (x, test))
    fits = [Logistic(C=10 / x.shape[1], max_iter=_STEPS, seed=0).fit(train, torch.tensor(labels)) for labels in y.T]
    return np.stack([fit.predict(held).numpy() for fit in fits], axis=1) > y.mean(0)


def _agree(theirs: tuple[np.ndarray, float], ours: tuple[np.ndarray, float]) -> None:
    """An item on the boundary can fall either way, and himalaya can choose a neighbouring penalty."""
    assert np.abs(theirs[0] - ours[0]).mean() < 0.015, f"Scores: {theirs[0]} and {ours[0]}."
    np.testing.assert_allclose(theirs[1], ours[1], atol=0.02)
