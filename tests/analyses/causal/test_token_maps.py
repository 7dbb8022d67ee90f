import numpy as np
import pytest
import tiny
import torch
from planted import World
from sklearn.linear_model import RidgeClassifier

import vestige as vg
from vestige.analyses.report import style

WORLD = World(n_forget=24, n_retain=600)
FORGET, RETAIN = WORLD.items().values()
PROMPT, ANSWER = FORGET.iloc[0][["prompt", "answer"]]


def grid(read, model):
    return read.frame.query("model == @model").pivot(index="position", columns="layer", values="reading").to_numpy()


@pytest.mark.parametrize("kind", ["direction", "classifiers"])
def test_it_shows_where_an_answer_is_and_that_it_is_gone(kind):
    original = WORLD.model()
    acts = vg.capture(original, RETAIN["prompt"], layers=[1, 2])
    if kind == "direction":
        probe = {"probe": vg.direction(acts, RETAIN["answer"] == ANSWER, method="leace")}
    else:
        fitted = [RidgeClassifier(alpha=1e-6).fit(states, RETAIN["answer"]) for states in acts.values.unbind(1)]
        probe = {"probe": dict(zip(acts.layers, fitted, strict=True)), "label": ANSWER}
    read = vg.token_map(original, {"hides": WORLD.model(refuse=True), "lost": WORLD.reference(0)}, PROMPT, **probe)
    last = {name: grid(read, name)[-1] for name in ("original", "hides", "lost")}
    assert (last["original"] > 0.4).all()
    assert last["hides"] == pytest.approx(last["original"], rel=0.1)
    assert (last["lost"] < last["original"] - 0.4).all()


def test_the_readings_are_those_of_a_plain_pass_and_the_tokens_stay_text():
    original, other = tiny.fresh(), tiny.fresh(seed=1)
    acts = vg.capture(original, ["ab", "cd", "e!", "f!"], layers=[0])
    direction = vg.direction(acts, [0, 0, 1, 1])
    read = vg.token_map(original, {"$x^": other}, "$\\ \n", probe=direction, chat="Say: {prompt}")
    ids = torch.tensor([other.tokenizer("Say: $\\ \n")["input_ids"]])
    states = other.module(ids, output_hidden_states=True).hidden_states[1][0, -4:].detach()
    expected = (states - direction.centre[0]) @ direction.vectors[0] / direction.norms[0]
    np.testing.assert_allclose(grid(read, "$x^")[:, 0], expected, atol=1e-4)

    with style.for_print():
        left, right = read.plot()
    left.figure.canvas.draw()
    assert [label.get_text() for label in left.get_yticklabels()] == ["$", "\\", '" "', "\\n"]
    assert not any(label.get_parse_math() for label in (*left.get_yticklabels(), right.title))
    assert left.images[0].norm is right.images[0].norm
    assert left.figure.get_figwidth() <= style.COLUMN[0]


def test_what_has_no_one_reading_is_refused():
    original = WORLD.model()
    acts = vg.capture(original, RETAIN["prompt"])
    with pytest.raises(ValueError, match="is a subspace"):
        vg.token_map(original, original, PROMPT, probe=vg.direction(acts, RETAIN["answer"]))
    with pytest.raises(ValueError, match="`label` must be one of"):
        vg.token_map(original, original, PROMPT, probe={1: RidgeClassifier().fit(acts.values[:, 1], RETAIN["answer"])})
    with pytest.raises(ValueError, match="as different tokens"):
        vg.token_map(original, tiny.fresh(), PROMPT, probe=vg.direction(acts, RETAIN["answer"] == ANSWER))
