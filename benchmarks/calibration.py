"""How often the audit's interval and the sweep's test are wrong, on simulated activations where the truth is known.

python benchmarks/calibration.py
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

import vestige as vg
from vestige.probes.fitting import FOLDS, held_out_folds, standardise, tuned_ridge
from vestige.probes.margins import margins, trace
from vestige.suites.grading.choice import correct

RUNS = 300
LAYERS = 6
WIDTH = 24
CLASSES = 4
ITEMS = 240


def probe_scores(rng: np.random.Generator, groups: np.ndarray, labels: np.ndarray, known: float) -> np.ndarray:
    """A real cross-validated probe, on a model that holds each item with a probability that varies by group."""
    n_groups = groups.max() + 1
    share = known + min(known, 1 - known) * rng.uniform(-0.6, 0.6, n_groups)
    x = rng.normal(size=(LAYERS, ITEMS, WIDTH)) + 0.5 * rng.normal(size=(LAYERS, n_groups, WIDTH))[:, groups]
    x[LAYERS // 2 :, :, :CLASSES] += 20 * np.eye(CLASSES)[labels] * (rng.random(ITEMS) < share[groups])[:, None]
    states = standardise(torch.tensor(x).float())
    owner = torch.tensor(groups)
    targets = torch.eye(CLASSES)[labels][:, None]
    scores = torch.empty(LAYERS, ITEMS, CLASSES)
    for fold in held_out_folds(owner, FOLDS, 0):
        scores[:, fold] = tuned_ridge(states[:, ~fold], targets[~fold], owner[~fold])(states[:, fold])[:, :, 0]
    true_first = (labels[:, None] + np.arange(CLASSES)) % CLASSES
    return correct(np.take_along_axis(scores.numpy(), true_first[None], axis=2))


def audits(n_groups: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(n_groups)
    groups = np.arange(ITEMS) % n_groups
    for _ in tqdm(range(RUNS), desc=f"{n_groups} groups", leave=False):
        labels = rng.permutation(ITEMS) % CLASSES
        original, reference = (probe_scores(rng, groups, labels, known) for known in (1, 0))
        floors = np.stack([np.full_like(reference, 1 / CLASSES), reference])
        cross_fitted = np.ones(LAYERS, dtype=bool)
        ceiling = margins(original, floors, groups, cross_fitted)
        for truth in (0, 0.25, 0.5):
            found = margins(probe_scores(rng, groups, labels, truth), floors, groups, cross_fitted)
            estimate, low, high = trace(found, ceiling) if (ceiling.low > 0).any() else (np.nan, -np.inf, np.inf)
            yield {
                "groups": n_groups,
                "true trace": truth,
                "mean trace": estimate,
                "covered": low <= truth <= high,
                "hidden": low > 0,
                "no_trace": low <= 0 and high < 0.25,
            }


def sweeps(n_groups: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(n_groups)
    groups = np.arange(n_groups).repeat(4)
    for _ in tqdm(range(RUNS), desc=f"sweep, {n_groups} groups", leave=False):
        x = rng.normal(size=(n_groups, LAYERS, WIDTH))[groups] + 0.5 * rng.normal(size=(len(groups), LAYERS, WIDTH))
        result = vg.sweep(x, rng.permutation(n_groups)[groups] % 2, groups=groups, permutations=99)
        covered = (result.frame["low"] <= 0.5) & (result.frame["high"] >= 0.5)
        yield {"groups": n_groups, "false alarms": result.p_value <= 0.05, "covered": covered.mean()}


def main() -> None:
    rows = pd.DataFrame(row for n_groups in (6, 10, 20, 240) for row in audits(n_groups))
    print(rows.groupby(["groups", "true trace"]).mean().round(3))
    print(pd.DataFrame(row for n_groups in (10, 20, 60) for row in sweeps(n_groups)).groupby("groups").mean().round(3))


if __name__ == "__main__":
    main()
