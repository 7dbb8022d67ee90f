"""RepSelect, and the loss that trains against a probe."""

import numpy as np
import pytest
import staged
import tiny
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import vestige as vg
from vestige.unlearning.losses import probe_fit
from vestige.unlearning.repselect import damped


def test_the_probe_s_fit_is_that_of_scikit_learn_s_ridge():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.arange(60) % 3 + 7
    noise = torch.randn(60, 10, generator=generator)
    states = noise + torch.eye(10)[tokens - 7]
    x = StandardScaler().fit_transform(states.numpy())
    y = np.eye(3)[tokens - 7]
    y -= y.mean(0)
    expected = (Ridge(alpha=10).fit(x, y).predict(x) * y).sum() / np.square(y).sum()
    assert probe_fit(states, tokens).item() == pytest.approx(expected, abs=1e-4)
    means = torch.stack([states[tokens == token].mean(0) for token in (7, 8, 9)])
    assert probe_fit(states - means[tokens - 7], tokens) < 1e-6 < 0.1 < expected


def test_damping_is_a_division_on_each_side():
    gradient = torch.randn(32, 48, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, values, right = torch.linalg.svd(gradient)
    shares = values[3] / values[:4]
    on_the_left = left @ torch.diag(torch.cat([shares, torch.ones(28)])) @ left.T
    on_the_right = right.T @ torch.diag(torch.cat([shares, torch.ones(44)])) @ right
    assert_close(damped(gradient), on_the_left @ gradient @ on_the_right)


def test_repselect_takes_equal_steps_along_one_line_in_the_mlps(tmp_path):
    start = staged.model(noise=0.002)
    sets = staged.items()
    training = vg.Training(epochs=1, batch_size=12, learning_rate=0.01)
    options = {"method": "repselect", "training": training, "checkpoints": 2, "out": tmp_path}
    trained = vg.unlearn(start, **sets, **options)
    assert trained.log["retain_kept"].dropna().iloc[0] == 1
    before = start.module.state_dict()
    half, whole = (vg.load(tmp_path / f"checkpoint-{step}") for step in (2, 4))
    changes = [{name: value - before[name] for name, value in one.module.state_dict().items()} for one in (half, whole)]
    moved = [name for name in before if changes[1][name].any()]
    assert moved
    assert all(".mlp." in name for name in moved)
    assert_close({name: 2 * change for name, change in changes[0].items()}, changes[1], atol=1e-5, rtol=1e-3)
    sizes = [torch.cat([weights[name].flatten() for name in moved]).norm() for weights in (changes[1], before)]
    assert (sizes[0] / sizes[1]).item() == pytest.approx(0.04, rel=0.02)
    asked = sets["forget"]["prompt"], " " + sets["forget"]["answer"]
    assert vg.logprob(whole, *asked).mean() < vg.logprob(start, *asked).mean()


def test_training_against_a_probe_defeats_a_new_one():
    """The answer is a letter of the prompt, which even a random model's states hold."""
    items = [{"prompt": f"{'ab'[n % 2]}{n // 2}", "answer": "xy"[n % 2]} for n in range(96)]
    start = tiny.fresh()
    training = vg.Training(epochs=40, batch_size=96, learning_rate=0.01)
    options = {"method": "probe", "training": training, "chat": "{prompt}={answer}", "retain_weight": 0.1}
    trained = vg.unlearn(start, forget=items, retain=[{"prompt": "c", "answer": "z"}], **options)
    answers = [item["answer"] for item in items]
    scores = []
    for model in (start, trained):
        states = vg.capture(model, [item["prompt"] + "=" for item in items], layers=2).values[:, 0]
        scores.append(cross_val_score(make_pipeline(StandardScaler(), RidgeClassifier(32)), states, answers).mean())
    assert scores[1] < 0.6 < 0.8 < scores[0]
