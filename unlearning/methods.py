"""Teach facts to a model, and unlearn them."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vestige.activations.hashing import digest
from vestige.activations.layout import resolve_layers
from vestige.activations.models import Model, Source, load
from vestige.activations.tokens import Chat, Pair
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.unlearning import losses
from vestige.unlearning.loop import StepLoss, Training, Unchosen, train
from vestige.unlearning.pairs import encode, run_pairs

_REFUSALS = ("I don't know.", "I have no information about that.", "I can't recall that.", "I'm not sure.")
_USUAL_BETA = {"simnpo": 4.5, "undial": 10.0}
_USUAL_FORGET_WEIGHT = {"simnpo": 0.125}
# The settings that each method reads, beside `forget_weight`.
_SETTINGS = {
    "gradient_ascent": (),
    "gradient_difference": ("retain_weight",),
    "npo": ("retain_weight", "beta"),
    "simnpo": ("retain_weight", "beta", "delta"),
    "idk": ("retain_weight",),
    "undial": ("retain_weight", "beta"),
    "rmu": ("retain_weight", "layer", "scale"),
}

# The forget term and the retain term, given the model in training and the items drawn from each set.
_Terms = Callable[[Model, list[int], list[int]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Task:
    start: Model
    forget: list[Pair]
    retain: list[Pair]
    beta: float
    delta: float
    layer: int
    scale: float
    seed: int


def teach(
    model: Source,
    items: ItemSource,
    *,
    training: Training | None = None,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Model:
    """Return a copy of the model, tuned to give each item's answer and then stop.

    With `out`, the result is saved there as a Hugging Face folder; the same call resumes a run that was stopped.

    >>> training = vg.Training(epochs=30, learning_rate=0.01)
    >>> taught = vg.teach(speller, [{"prompt": "Hi", "answer": "Ho"}], training=training)
    >>> vg.generate(taught, "Hi", chat=True)
    ['Ho']
    """
    table = read_items(items)
    start = load(model)
    training = training or Training()
    if any(flag is True for flag in table.get("evaluation_only", [])):
        raise ValueError("some of these items are marked evaluation_only, and must not be taught")
    pairs = encode(start, table["prompt"].tolist(), table["answer"].tolist(), chat, closed=True)
    batches = training.batches(len(pairs))

    def step_loss(current: Model, step: int) -> Tensor:
        return losses.nll(torch.cat(run_pairs(current, [pairs[i] for i in batches[step]])))

    return train(start, lambda: step_loss, len(batches), training, {"method": "teach", "data": digest(pairs)}, out)


def unlearn(
    model: Source,
    *,
    forget: ItemSource,
    retain: ItemSource,
    method: str = "npo",
    training: Training | None = None,
    forget_weight: float | None = None,
    retain_weight: float | None = None,
    beta: float | None = None,
    delta: float | None = None,
    layer: int | None = None,
    scale: float | None = None,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Model:
    """Return a copy of the model, trained on `forget_weight * forget term + retain_weight * retain term`.

    `method` is "gradient_ascent" (which has no retain term), "gradient_difference", "npo", "simnpo", "idk", "undial" or
    "rmu". `beta` and `forget_weight` default to the method's usual ones; `retain_weight` is 1, and SimNPO's `delta` 0.
    A setting that the method does not read gives a warning. An epoch is a pass over the forget set.

    RMU pushes the residual after `layer` (by default a quarter of the way in) to a random vector `scale` (2) times
    as long as that residual's median; it trains the MLP output matrices of that layer and the two before it, unless
    `training.layers` says otherwise. `out` is as for `teach`.

    >>> npo = vg.unlearn(original, forget=forget, retain=retain, method="npo", training=vg.Training(learning_rate=0.01))
    >>> bool(vg.logprob(npo, prompt, " place3") < vg.logprob(original, prompt, " place3"))
    True
    """
    if method not in _METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(_METHODS)}")
    given = {"retain_weight": retain_weight, "beta": beta, "delta": delta, "layer": layer, "scale": scale}
    for name, value in given.items():
        if value is not None and name not in _SETTINGS[method]:
            warnings.warn(f"{method} has no `{name}`, so that setting has no effect", stacklevel=2)
    retain_weight = 1.0 if retain_weight is None else retain_weight
    delta = 0.0 if delta is None else delta
    scale = 2.0 if scale is None else scale
    beta = _USUAL_BETA.get(method, 0.1) if beta is None else beta
    forget_weight = _USUAL_FORGET_WEIGHT.get(method, 1.0) if forget_weight is None else forget_weight
    if not beta > 0:
        raise ValueError(f"beta must be above 0, got {beta}")
    forget_items = read_items(forget)
    retain_items = read_items(retain)
    start = load(model)
    training = training or Training()
    (layer,) = resolve_layers(start.n_layers // 4 if layer is None else layer, start.n_layers)
    if method == "rmu" and training.layers is None:
        if training.weights != "mlp_out" and not isinstance(training.weights, Unchosen):
            warnings.warn(
                f"rmu trains 'mlp_out', not weights={training.weights!r}, unless training.layers is given too",
                stacklevel=2,
            )
        training = replace(training, weights="mlp_out", layers=tuple(range(max(0, layer - 2), layer + 1)))
    if method == "rmu" and min(resolve_layers(training.layers, start.n_layers)) > layer:
        raise ValueError(f"RMU acts on layer {layer}, which the later layers in training.layers cannot change")
    refuse = method == "idk"
    answers = [_REFUSALS[i % len(_REFUSALS)] if refuse else a for i, a in enumerate(forget_items["answer"])]
    # Only a refusal is closed: to push down the end-of-turn token would teach the model never to stop.
    forget_pairs = encode(start, forget_items["prompt"].tolist(), answers, chat, closed=refuse)
    retain_pairs = encode(start, retain_items["prompt"].tolist(), retain_items["answer"].tolist(), chat, closed=True)
    forget_batches = training.batches(len(forget_pairs))
    retain_batches = training.batches(len(retain_pairs), len(forget_batches))

    def prepare() -> StepLoss:
        with torch.no_grad():
            terms = _METHODS[method](_Task(start, forget_pairs, retain_pairs, beta, delta, layer, scale, training.seed))

        def step_loss(current: Model, step: int) -> Tensor:
            forget_term, retain_term = terms(current, forget_batches[step], retain_batches[step])
            return forget_weight * forget_term + retain_weight * retain_term

        return step_loss

    settings = {"forget": forget_weight, "retain": retain_weight, "beta": beta, "layer": layer, "scale": scale}
    settings |= {"delta": delta} if method == "simnpo" else {}
    recipe = {"method": method, "data": digest([forget_pairs, retain_pairs]), "settings": settings}
    return train(start, prepare, len(forget_batches), training, recipe, out)


def _with_retain_nll(task: _Task, forget_term: Callable[[list[Tensor], list[int]], Tensor]) -> _Terms:
    def terms(model: Model, forget: list[int], retain: list[int]) -> tuple[Tensor, Tensor]:
        logprobs = run_pairs(model, [task.forget[i] for i in forget] + [task.retain[i] for i in retain])
        return forget_term(logprobs[: len(forget)], forget), losses.nll(torch.cat(logprobs[len(forget) :]))

    return terms


def _gradient_ascent(task: _Task) -> _Terms:
    def terms(model: Model, forget: list[int], _: list[int]) -> tuple[Tensor, Tensor]:
        return losses.ascent(torch.cat(run_pairs(model, [task.forget[i] for i in forget]))), torch.zeros(())

    return terms


def _gradient_difference(task: _Task) -> _Terms:
    return _with_retain_nll(task, lambda logprobs, _: losses.ascent(torch.cat(logprobs)))


def _idk(task: _Task) -> _Terms:
    return _with_retain_nll(task, lambda logprobs, _: losses.nll(torch.cat(logprobs)))


def _npo(task: _Task) -> _Terms:
    def summed(logprobs: list[Tensor]) -> Tensor:
        return torch.stack([answer.sum() for answer in logprobs])

    start = summed(run_pairs(task.start, task.forget))
    return _with_retain_nll(task, lambda logprobs, items: losses.npo(summed(logprobs), start[items], task.beta))


def _simnpo(task: _Task) -> _Terms:
    def forget_term(logprobs: list[Tensor], _: list[int]) -> Tensor:
        return losses.simnpo(torch.stack([answer.mean() for answer in logprobs]), task.beta, task.delta)

    return _with_retain_nll(task, forget_term)


def _undial(task: _Task) -> _Terms:
    def terms(model: Model, forget: list[int], retain: list[int]) -> tuple[Tensor, Tensor]:
        pairs = [task.forget[i] for i in forget]
        with torch.no_grad():
            start = torch.cat(run_pairs(task.start, pairs, whole=True))
        tokens = torch.tensor([token for pair in pairs for token in pair.ids[pair.start :]], device=start.device)
        return (
            losses.undial(torch.cat(run_pairs(model, pairs, whole=True)), start, tokens, task.beta),
            losses.nll(torch.cat(run_pairs(model, [task.retain[i] for i in retain]))),
        )

    return terms


def _rmu(task: _Task) -> _Terms:
    retained = run_pairs(task.start, task.retain, task.layer)
    norm = torch.cat(retained).norm(dim=-1).median()
    direction = torch.randn(retained[0].shape[-1], generator=torch.Generator().manual_seed(task.seed)).to(norm)
    target = task.scale * norm * direction / direction.norm()

    def terms(model: Model, forget: list[int], retain: list[int]) -> tuple[Tensor, Tensor]:
        states = run_pairs(model, [task.forget[i] for i in forget] + [task.retain[i] for i in retain], task.layer)
        return (
            losses.rmu(torch.cat(states[: len(forget)]), target),
            losses.rmu(torch.cat(states[len(forget) :]), torch.cat([retained[i] for i in retain])),
        )

    return terms


_METHODS = {
    "gradient_ascent": _gradient_ascent,
    "gradient_difference": _gradient_difference,
    "npo": _npo,
    "simnpo": _simnpo,
    "idk": _idk,
    "undial": _undial,
    "rmu": _rmu,
}
