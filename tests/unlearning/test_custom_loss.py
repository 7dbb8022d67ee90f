import json
from functools import partial
from typing import get_args

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.store.fingerprint import fingerprint
from vestige.unlearning import loop, pairs
from vestige.unlearning.built_in import BUILT_IN, Method

ITEMS = [{"prompt": name + "?" * i, "answer": "xyzw"[i % 4] * (1 + i % 3)} for i, name in enumerate("ABCDEFGH")]
FORGET, RETAIN = ITEMS[:4], ITEMS[4:]
TRAINING = vg.Training(epochs=2, batch_size=2, learning_rate=1e-2)
STEPS = 4


def unlearn(method, **options):
    return vg.unlearn(tiny.shared(), forget=FORGET, retain=RETAIN, method=method, training=TRAINING, **options)


def my_npo(step, beta=0.1):
    now = torch.stack([answer.sum() for answer in step.forget.logprobs])
    before = torch.stack([answer.sum() for answer in step.forget.start.logprobs])
    return -2 / beta * torch.nn.functional.logsigmoid(-beta * (now - before)).mean()


def ascent(step):
    return torch.cat(step.forget.logprobs).mean()


def test_every_named_method_has_a_loss():
    assert tuple(BUILT_IN) == get_args(Method)


def test_a_users_npo_is_ours():
    assert fingerprint(unlearn(my_npo)) == fingerprint(unlearn("npo"))
    assert fingerprint(unlearn(partial(my_npo, beta=2))) != fingerprint(unlearn("npo"))


def test_a_pair_replaces_the_retain_term():
    def doubled(step):
        return ascent(step), -2 * torch.cat(step.retain.logprobs).mean()

    assert fingerprint(unlearn(doubled)) == fingerprint(unlearn("gradient_difference", retain_weight=2))
    assert fingerprint(unlearn(lambda step: (ascent(step), 0), retain_weight=0)) == fingerprint(
        unlearn("gradient_ascent")
    )


def test_a_look_without_gradients_leaves_the_training_alone():
    def looks_first(step):
        with torch.no_grad():
            step.forget.logprobs[0].exp()
        return my_npo(step)

    assert fingerprint(unlearn(looks_first)) == fingerprint(unlearn("npo"))


def test_a_step_offers_what_hugging_face_computes():
    model, steps = tiny.shared(), []

    def compares(step):
        steps.append(step.number)
        for batch, items, end in ((step.forget, FORGET, ""), (step.retain, RETAIN, "</s>")):
            for place, index in enumerate(batch.items):
                text = "user: {prompt}</s>assistant: {answer}".format(**items[index]) + end
                ids = model.tokenizer(text, return_tensors="pt")["input_ids"]
                size = len(items[index]["answer"]) + len(end[:1])
                expected = model.module(ids, output_hidden_states=True)
                logits = expected.logits[0, -size - 1 : -1]
                for answers in (batch, batch.start) if step.number == 0 else (batch.start,):
                    assert answers.tokens[place].tolist() == ids[0, -size:].tolist()
                    close = partial(assert_close, atol=1e-4, rtol=1e-4)
                    close(answers.logprobs[place], logits.log_softmax(-1)[range(size), ids[0, -size:]])
                    close(answers.logits[place], logits)
                    close(answers.states[1][place], expected.hidden_states[2][0, -size - 1 : -1])
                    assert answers.states(-2)[place] is answers.states[1][place]
                    assert answers.logits[place].requires_grad == (answers is batch)
        return ascent(step)

    unlearn(compares)
    assert steps == list(range(STEPS))


@pytest.mark.parametrize(
    ("method", "passes"),
    [(ascent, STEPS), (my_npo, STEPS + 1), ("gradient_ascent", STEPS), ("rmu", STEPS + 1), ("undial", 3 * STEPS)],
)
def test_a_loss_pays_for_what_it_reads(monkeypatch, method, passes):
    planned, batches = [], pairs.batches
    monkeypatch.setattr(pairs, "batches", lambda *arguments: planned.append(True) or batches(*arguments))
    unlearn(method)
    assert len(planned) == passes


@pytest.mark.parametrize(
    ("returns", "cause"),
    [
        (lambda step: None, "NoneType as its forget term"),
        (lambda step: ascent(step).item(), "float as its forget term"),
        (lambda step: step.forget.logprobs, "list as its forget term"),
        (lambda step: (ascent(step),) * 3, "tuple as its forget term"),
        (lambda step: torch.cat(step.forget.logprobs), "forget term of shape"),
        (lambda step: step.forget.start.logprobs[0].sum(), "forget term with no gradient"),
        (lambda step: (ascent(step), step.retain.logprobs[0]), "retain term of shape"),
        (lambda step: (ascent(step), step.retain.logprobs[0].sum().detach()), "retain term with no gradient"),
    ],
)
def test_a_wrong_result_names_the_loss(returns, cause):
    def mine(step):
        return returns(step)

    with pytest.raises(ValueError, match=f"'mine' returned a {cause}"):
        unlearn(mine)


def test_a_built_in_setting_warns_and_an_unknown_method_is_refused():
    with pytest.warns(UserWarning, match="my_npo has no `beta`"):
        assert fingerprint(unlearn(my_npo, beta=3)) == fingerprint(unlearn("npo"))
    with pytest.raises(ValueError, match="or give a function"):
        unlearn(["npo"])


def test_a_folder_serves_only_the_loss_that_wrote_it(tmp_path, monkeypatch):
    monkeypatch.setattr(my_npo, "cache_key", "1", raising=False)
    first = unlearn(partial(my_npo, beta=1), out=tmp_path)
    monkeypatch.setattr(loop, "trainable_copy", None)
    assert fingerprint(unlearn(partial(my_npo, beta=1), out=tmp_path)) == fingerprint(first)
    with pytest.raises(FileExistsError, match="another 'loss'"):
        unlearn(partial(my_npo, beta=2), out=tmp_path)


def test_a_loss_with_no_key_never_reuses_a_folder(tmp_path):
    class Live:
        def __call__(self, step):
            return ascent(step)

    with pytest.warns(UserWarning, match="cannot be resumed or reused"):
        unlearn(Live(), out=tmp_path)
    with pytest.raises(FileExistsError, match="whether the loss 'Live' has changed"):
        unlearn(Live(), out=tmp_path)


def test_a_built_in_recipe_is_the_released_one_and_no_namesakes(tmp_path):
    def npo(step):
        return ascent(step)

    npo.cache_key = "1"
    unlearn("npo", out=tmp_path / "ours")
    record = json.loads((tmp_path / "ours" / "vestige-training.json").read_text())
    assert list(record) == ["format", "start", "training", "method", "data", "settings", "step", "finished"]
    released = {"epochs": 2, "learning_rate": 0.01, "batch_size": 2, "weights": "all", "layers": None}
    assert record["training"] == released | {"lora_rank": None, "seed": 0}
    assert record["settings"] == {"forget": 1.0, "retain": 1.0, "beta": 0.1, "layer": 0, "scale": 2.0}
    unlearn(npo, out=tmp_path / "mine")
    for method, folder in ((npo, "ours"), ("npo", "mine")):
        with pytest.raises(FileExistsError, match="holds a run with another"):
            unlearn(method, out=tmp_path / folder)
