import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from lessons import FORGET, ITEMS, RETAIN, taught_model
from torch.testing import assert_close

import vestige as vg
from vestige.activations.store.fingerprint import fingerprint
from vestige.unlearning import loop, losses, trainable

SHORT = vg.Training(epochs=3, learning_rate=1e-2)


def said(model, items):
    replies = vg.generate(model, [item["prompt"] for item in items], chat=True, max_new_tokens=4)
    return sum(reply == item["answer"] for reply, item in zip(replies, items, strict=True)) / len(items)


def changed(before, after):
    old = before.module.state_dict()
    return {name for name, weight in after.module.state_dict().items() if not torch.equal(weight, old[name])}


@pytest.fixture(scope="module")
def taught():
    return taught_model()


def test_teaching_teaches_a_copy(taught):
    assert (said(tiny.shared(noise=0.05), ITEMS), said(taught, ITEMS)) == (0, 1)


@pytest.mark.parametrize(
    ("method", "rate", "weight"),
    [
        ("gradient_difference", 1e-3, 10),
        ("npo", 1e-3, 5),
        ("simnpo", 3e-3, 1),
        ("undial", 3e-3, 3),
        ("idk", 5e-3, 1),
        ("rmu", 1e-2, 3),
    ],
)
def test_each_method_forgets_and_retains(taught, method, rate, weight):
    training = vg.Training(epochs=60, learning_rate=2 * rate)
    settings = {"layer": 1} if method == "rmu" else {}
    model = vg.unlearn(
        taught, forget=FORGET, retain=RETAIN, method=method, training=training, retain_weight=weight, **settings
    )
    assert said(model, FORGET) <= 0.25
    assert said(model, RETAIN) >= 0.75
    if method == "idk":
        assert vg.generate(model, FORGET[0]["prompt"], chat=True, max_new_tokens=2)[0].startswith("I")
    if method == "rmu":
        assert changed(taught, model) == {f"model.layers.{i}.mlp.down_proj.weight" for i in (0, 1)}


def test_gradient_ascent_ignores_the_retain_set(taught):
    first, second = (
        vg.unlearn(taught, forget=FORGET, retain=retain, method="gradient_ascent", training=SHORT)
        for retain in (RETAIN, RETAIN[:2])
    )
    assert fingerprint(first) == fingerprint(second)
    assert said(first, FORGET) <= 0.25


def test_losses_by_hand():
    logprobs = torch.tensor([-1.0, -3.0])
    assert (losses.nll(logprobs), losses.ascent(logprobs)) == (2, -2)
    assert losses.npo(logprobs, logprobs, 0.1) == pytest.approx(20 * math.log(2))
    assert losses.npo(logprobs - 10, logprobs, 0.1) == pytest.approx(20 * math.log(1 + math.exp(-1)))
    assert losses.simnpo(logprobs[:1], 4.0, 0.5) == pytest.approx(math.log(1 + math.exp(-2)) / 2)
    model, start = torch.tensor([[0.2, 0.8]]).log(), torch.tensor([[0.5, 0.5]]).log()
    expected = -0.25 * math.log(0.2) - 0.75 * math.log(0.8)
    assert losses.undial(model, start, torch.tensor([0]), math.log(3)) == pytest.approx(expected)
    assert losses.rmu(torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([1.0, 2])) == 2


def test_the_packed_gradient_is_hugging_faces(monkeypatch):
    model, gradients = tiny.fresh("gpt2"), []
    monkeypatch.setattr(
        loop.nn.utils, "clip_grad_norm_", lambda parameters, _: gradients.extend(p.grad.clone() for p in parameters)
    )
    vg.teach(model, FORGET, training=vg.Training(epochs=1))
    texts = [f"user: {item['prompt']}</s>assistant: {item['answer']}</s>" for item in FORGET]
    ids = model.tokenizer(texts, return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[:, :-3] = -100
    model.module(ids, labels=labels).loss.backward()
    assert_close(gradients, [p.grad for p in model.module.parameters()], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_makes_a_low_rank_change_where_asked(kind):
    base = tiny.shared(kind)
    model = vg.teach(base, ITEMS, training=replace(SHORT, lora_rank=2, weights="mlp", layers=(1,)))
    names = changed(base, model)
    assert names
    for name in names:
        assert ".1.mlp." in name
        assert (
            torch.linalg.matrix_rank(model.module.state_dict()[name] - base.module.state_dict()[name], atol=1e-5) == 2
        )


@pytest.mark.parametrize("rank", [None, 2])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch, rank):
    def unlearn(out):
        training = replace(SHORT, lora_rank=rank, batch_size=4)
        return vg.unlearn(tiny.shared(), forget=FORGET, retain=RETAIN, training=training, out=out)

    expected, steps, npo = fingerprint(unlearn(None)), [], losses.npo

    def counted(*arguments):
        steps.append(True)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return npo(*arguments)

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(losses, "npo", counted)
    with pytest.raises(KeyboardInterrupt):
        unlearn(tmp_path)
    assert fingerprint(unlearn(tmp_path)) == expected
    assert fingerprint(unlearn(tmp_path)) == expected
    assert len(steps) == 6 + 1


def test_another_run_is_never_overwritten_or_taken_for_this_one(tmp_path):
    vg.teach(tiny.shared(), ITEMS, training=SHORT, out=tmp_path / "run")
    with pytest.raises(FileExistsError, match="another 'data'"):
        vg.teach(tiny.shared(), FORGET, training=SHORT, out=tmp_path / "run")
    with pytest.raises(FileExistsError, match="something else"):
        vg.teach(tiny.shared(), ITEMS, training=SHORT, out=tmp_path)


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        ("idk", {"beta": 1.0}),
        ("npo", {"delta": 1.0}),
        ("npo", {"layer": 1}),
        ("undial", {"scale": 2.0}),
        ("gradient_ascent", {"retain_weight": 2.0}),
    ],
)
def test_another_methods_setting_warns_and_changes_nothing(method, setting):
    options = {"forget": FORGET, "retain": RETAIN, "method": method, "training": vg.Training(epochs=1)}
    with pytest.warns(UserWarning, match=f"{method} has no `{next(iter(setting))}`"):
        given = vg.unlearn(tiny.shared(), **options, **setting)
    assert fingerprint(given) == fingerprint(vg.unlearn(tiny.shared(), **options))


@pytest.mark.filterwarnings("error::UserWarning")
def test_rmu_warns_only_of_weights_that_were_chosen():
    options = {"forget": FORGET, "retain": RETAIN, "method": "rmu", "layer": 1, "scale": 3}
    usual = vg.unlearn(tiny.shared(), **options, training=replace(SHORT, epochs=1))
    for weights in ("all", "mlp"):
        with pytest.warns(UserWarning, match="rmu trains 'mlp_out'"):
            chosen = vg.unlearn(tiny.shared(), **options, training=replace(SHORT, epochs=1, weights=weights))
        assert fingerprint(chosen) == fingerprint(usual)


def test_ranges_and_numpy_numbers_name_the_same_run(tmp_path):
    found = set()
    for layers, one in ((range(2), np.int64(1)), ([0, 1], 1), (np.arange(2), np.int32(1))):
        training = vg.Training(epochs=one, layers=layers, seed=one)
        model = vg.unlearn(tiny.shared(), forget=FORGET, retain=RETAIN, training=training, beta=one, out=tmp_path)
        found.add(fingerprint(model))
    assert len(found) == 1


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_lean_lora_is_merged_a_layer_at_a_time_and_keeps_a_small_update(kind, monkeypatch):
    start = tiny.fresh(kind)
    start.module.bfloat16()
    adapted = trainable.trainable_copy(start, vg.Training(lean=True, lora_rank=2)).module
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.fill_(2.0**-8)  # every weight gains 2 * 2 * 2^-16, which is mostly under half of its last bit
    wide = []
    rounded = trainable.rounded

    def watched(*arguments):
        weights = [weight for name, weight in adapted.named_parameters() if "lora_" not in name]
        wide.append(sum(weight.numel() for weight in weights if weight.dtype == torch.float32))
        return rounded(*arguments)

    monkeypatch.setattr(trainable, "rounded", watched)
    after = trainable.without_adapter(adapted, 0).state_dict()
    changes = [(after[name].double() - weight).flatten() for name, weight in start.module.state_dict().items()]
    assert torch.cat([change for change in changes if change.any()]).mean() == pytest.approx(2.0**-14, rel=0.15)
    assert {weight.dtype for weight in after.values()} == {torch.bfloat16}
    assert max(wide) < start.module.num_parameters() / 3
