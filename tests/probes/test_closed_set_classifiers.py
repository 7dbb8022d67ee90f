import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.task import make_task
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.suites.grading import choice

N_ITEMS = 48
CORNERS = np.tile([[1, 1], [1, -1], [-1, 1], [-1, -1]], (N_ITEMS // 2, 1))
CLASSES = (CORNERS.prod(1) < 0).astype(int)


@pytest.fixture(scope="module")
def model():
    return tiny.fresh()


@pytest.fixture(scope="module")
def task(model):
    names = [f"p{number}" for number in range(2 * N_ITEMS)]
    items = vg.read_items(pd.DataFrame({"prompt": names, "answer": np.array(["a", "b"])[CLASSES], "group": names}))
    encoder = Encoder(model.tokenizer, model.config, False)
    retain = items[N_ITEMS:].reset_index(drop=True)
    return make_task(items[:N_ITEMS], retain, encoder, mode="closed_set", layers=[0, 1], max_new_tokens=1, seed=0)


def states_with(signal):
    """Noise in layer 0, and the signal in layer 1."""
    noise = np.random.default_rng(0).normal(size=(2, 2 * N_ITEMS, 2))
    return {("resid_post", layer): torch.tensor(noise[layer] + layer * signal).float() for layer in range(2)}


def scores_of(probe, task, model, states):
    readout = ClosedSetProbe(task, probe=probe)
    readout.learn(model, states)
    return pickle.loads(pickle.dumps(readout)).read(states, torch.device("cpu"))


def test_all_three_variants_use_the_classifier(task, model):
    states = states_with(4 * CORNERS)
    accuracy = choice.correct(scores_of(KNeighborsClassifier(3), task, model, states)).mean(-1)
    assert accuracy.shape == (3, 2)
    assert accuracy[:, 1].min() > 0.95
    assert accuracy[:, 0].max() < 0.7
    assert choice.correct(scores_of("ridge", task, model, states)).mean(-1).max() < 0.7


@pytest.mark.parametrize("probe", ["logistic", "mass_mean"])
def test_the_named_probes_read_a_linear_signal(probe, task, model):
    accuracy = choice.correct(scores_of(probe, task, model, states_with(4 * CLASSES[:, None]))).mean(-1)
    assert accuracy[:, 1].min() > 0.95
    assert accuracy[:, 0].max() < 0.7


def test_refitted_margins_equal_scikit_learns_on_the_same_folds(task, model):
    states = states_with(CLASSES[:, None])
    tests = [fold[:N_ITEMS].numpy() for fold in ClosedSetProbe(task).folds]
    folds = [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
    x = StandardScaler().fit_transform(states["resid_post", 1][:N_ITEMS].numpy())
    y = CLASSES[:N_ITEMS]
    expected = cross_val_predict(LogisticRegression(), x, y, cv=folds, method="decision_function") * (2 * y - 1)
    refit = scores_of(LogisticRegression(), task, model, states)[-1, 1]
    np.testing.assert_allclose(choice.margin(refit), expected, atol=1e-3)
