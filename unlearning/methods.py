"""Unlearn facts or documents, by a built-in method or a loss of your own."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Model, Source, describe, in_memory, load
from vestige.activations.store.identity import identity, plugin_name
from vestige.activations.text.tokens import Chat, Encoder, use_chat
from vestige.suites.questions.files.documents import DocumentSource, are_documents, read_lesson
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.built_in import BUILT_IN, Method, Settings
from vestige.unlearning.log import Log, Trained
from vestige.unlearning.loop import train
from vestige.unlearning.options import Training, Unchosen
from vestige.unlearning.pairs import encode_lesson
from vestige.unlearning.repselect import RepSelect
from vestige.unlearning.step import Answers, Batch, Loss, Step, sharing_passes
from vestige.unlearning.terms import terms
from vestige.unlearning.watching import Following, Plan, Watch, checked_questions

_TWIN = "twin"
_REFUSALS = ("I don't know.", "I have no information about that.", "I can't recall that.", "I'm not sure.")


def unlearn(
    model: Source,
    *,
    forget: DocumentSource,
    retain: DocumentSource,
    method: Method | Loss = "npo",
    training: Training | None = None,
    forget_weight: float | None = None,
    retain_weight: float | None = None,
    beta: float | None = None,
    delta: float | None = None,
    layer: int | None = None,
    scale: float | None = None,
    keep: float | None = None,
    check: Mapping[str, ItemSource] | None = None,
    checkpoints: int | None = None,
    checks: int | None = None,
    reference: Source | None = None,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Trained:
    """Return a copy of the model, trained on `forget_weight * forget term + retain_weight * retain term`.

    `forget` and `retain` are items, or raw text as `read_documents` takes it. Text is cut into windows of
    `training.window` tokens, which take the place of answers, and has no template.

    `method` is "gradient_ascent" (which has no retain term), "gradient_difference", "npo", "simnpo", "idk", "undial",
    "rmu", "probe" or "repselect". `beta` and `forget_weight` default to the method's usual ones; `retain_weight` is
    1, and SimNPO's `delta` 0. A setting that the method does not read gives a warning. An epoch is a pass over the
    forget set.

    "probe" trains against a linear probe that is fitted anew at every layer and step, so use large batches.
    "repselect" steps along one direction in the MLP matrices, changing them by `learning_rate` of their size each time.
    It has no retain term, so its `keep` is 0.9 by default.

    `method` may also be your own loss: a function of a `vg.Step` that returns the forget term. The retain term is then
    the token-mean NLL of the retain answers, unless the loss returns the pair (forget term, retain term).

    RMU pushes the residual after `layer` (by default a quarter of the way in) to a random vector `scale` (2) times
    as long as that residual's median; it trains the MLP output matrices of that layer and the two before it, unless
    `training.layers` says otherwise. `out` is as for `teach`.

    `keep=0.9` returns the step that gives the fewest forget answers while 90% of the starting model's retain answers
    stay. `checkpoints=4` saves four evenly spaced steps in `out`, which an audit then reads as a run. With either, or
    with `checks`, the answers are checked at that many steps (10, and a few early ones). The result has the `step`
    that it comes from, a `log` of losses and accuracies, and `plot_log()`. Raw text has no answers, so
    `check={"forget": questions, "retain": others}` gives the items to check; it also takes the place of a set's own.

    `reference` is a model that never learned the forget set. It is trained in the same way, up to the same step, and
    is the result's `twin`, saved in `out`/twin. An audit then tells what was left of the knowledge from what the
    method wrote: `vg.audit(original, {"npo": npo}, reference={"npo": npo.twin}, ...)`.

    >>> npo = vg.unlearn(original, forget=forget, retain=retain, method="npo", training=vg.Training(learning_rate=0.01))
    >>> bool(vg.logprob(npo, prompt, " place3") < vg.logprob(original, prompt, " place3"))
    True
    """
    if not (callable(method) or (isinstance(method, str) and method in get_args(Method))):
        choices = ", ".join(get_args(Method))
        raise ValueError(f"unknown method {method!r}: choose from {choices}, or give a function of the step")
    repselect = isinstance(method, str) and method == "repselect"
    plan = Plan(0.9 if repselect and keep is None else keep, checkpoints, checks)
    if checkpoints is not None and out is None:
        raise ValueError("`checkpoints` are saved in a folder: give `out`")
    name = plugin_name(method)
    given = {"retain_weight": retain_weight, "beta": beta, "delta": delta, "layer": layer, "scale": scale}
    readable = BUILT_IN[method].settings if isinstance(method, str) else ("retain_weight",)
    for setting, value in given.items():
        if value is not None and setting not in readable:
            warnings.warn(f"{name} has no `{setting}`, so that setting has no effect", stacklevel=2)
    forget_items = read_lesson(forget)
    retain_items = read_lesson(retain)
    refuse = method == "idk"
    if refuse and are_documents(forget_items):
        raise ValueError("idk teaches refusals to questions, and raw text has none: give items, or use another method")
    watched = plan != Plan() or check is not None
    questions = checked_questions({"forget": forget_items, "retain": retain_items}, check or {}) if watched else {}
    start = load(model)
    training = training or Training()
    retain_weight = 1.0 if retain_weight is None else retain_weight
    if forget_weight is None:
        forget_weight = BUILT_IN[method].forget_weight if isinstance(method, str) else 1.0
    recorded: dict[str, Any] = {"forget": forget_weight, "retain": retain_weight}
    recipe: dict[str, Any] = {"method": name}

    if isinstance(method, str):
        (layer,) = resolve_layers(start.n_layers // 4 if layer is None else layer, start.n_layers)
        settings = Settings(
            beta=BUILT_IN[method].beta if beta is None else beta,
            delta=0.0 if delta is None else delta,
            layer=layer,
            scale=2.0 if scale is None else scale,
            seed=training.seed,
        )
        if method == "rmu":
            training = _rmu_training(training, settings.layer, start.n_layers)
        if repselect:
            training = _repselect_training(training)
        reads_retain = "retain_weight" in readable
        recorded |= {"beta": settings.beta, "layer": settings.layer, "scale": settings.scale}
        if method == "simnpo":
            recorded["delta"] = settings.delta
    else:
        reads_retain = retain_weight != 0
        if out is not None:
            recipe["loss"] = identity(method)

    pushed = _with_refusals(forget_items) if refuse else forget_items
    options: dict[str, Any] = {"settings": recorded} | (asdict(plan) if watched else {})
    if check is not None:
        options["check"] = digest([items[["prompt", "answer"]].to_numpy().tolist() for items in questions.values()])

    def unlearned(start: Model, out: str | os.PathLike[str] | None, following: int | None = None) -> Trained:
        loss = BUILT_IN[method].make(settings) if isinstance(method, str) else method
        # Only a refusal is closed: to push down the end-of-turn token would teach the model never to stop.
        forget_pairs = encode_lesson(start, pushed, chat, training.window, closed=refuse, name="the forget text")
        retain_pairs = encode_lesson(start, retain_items, chat, training.window, closed=True, name="the retain text")
        forget_batches = training.batches(len(forget_pairs))
        retain_batches = training.batches(len(retain_pairs), len(forget_batches))
        forget_set = Answers(start, forget_pairs)
        retain_set = Answers(start, retain_pairs)
        log = Log()

        def step_loss(current: Model, number: int) -> Tensor:
            step = Step(
                forget=Batch(current, forget_set, forget_batches[number]),
                retain=Batch(current, retain_set, retain_batches[number]),
                number=number,
            )
            with sharing_passes(step.forget, step.retain) if reads_retain else nullcontext():
                forget_term, retain_term = terms(loss, name, step, reads_retain)
            log.add(number + 1, forget_loss=forget_term.item(), retain_loss=torch.as_tensor(retain_term).item())
            return forget_weight * forget_term + retain_weight * retain_term

        steps = len(forget_batches)
        whole = recipe | {"data": digest([forget_pairs, retain_pairs])} | options
        if not watched:
            return train(start, step_loss, steps, training, whole, out, log=log)
        encoder = Encoder(start.tokenizer, start.config, use_chat(start.tokenizer, chat))
        watch = Watch(plan, start, encoder, **questions, must_know="forget" in (check or {}))
        if following is not None:
            watch = Following(plan, start, encoder, questions["forget"], questions["retain"], step=following)
            whole["follows"] = following
        objective = RepSelect(start, forget_items, training, chat, forget_weight) if repselect else step_loss
        trained = train(start, objective, steps, training, whole, out, log=log, watch=watch, plain_steps=repselect)
        if following is None:
            watch.warn_if_idle(trained.log, trained.step)
        return trained

    if reference is not None:
        _check_alike(start, reference)
    trained = unlearned(start, out)
    if reference is None:
        return trained
    untaught = load(reference) if in_memory(reference) else load(reference, dtype=start.module.dtype)
    return replace(trained, twin=unlearned(untaught, out and Path(out) / _TWIN, trained.step))


def _check_alike(start: Model, reference: Source) -> None:
    configs = (describe(reference, None, fallback=start.tokenizer)[0], start.config)
    shapes = [f"{config.num_hidden_layers} layers of width {config.hidden_size}" for config in configs]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the reference has {shapes[0]}, but the model has {shapes[1]}")


def _with_refusals(items: pd.DataFrame) -> pd.DataFrame:
    return items.assign(answer=[_REFUSALS[row % len(_REFUSALS)] for row in range(len(items))])


def _repselect_training(training: Training) -> Training:
    if training.lora_rank:
        raise ValueError("repselect changes the MLP matrices themselves, so leave `lora_rank` out")
    if training.weights == "all" and not isinstance(training.weights, Unchosen):
        warnings.warn("repselect changes only the MLPs, not weights='all'", stacklevel=3)
    return replace(training, weights="mlp") if training.weights == "all" else training


def _rmu_training(training: Training, layer: int, n_layers: int) -> Training:
    if training.layers is None:
        if training.weights != "mlp_out" and not isinstance(training.weights, Unchosen):
            warnings.warn(
                f"rmu trains 'mlp_out', not weights={training.weights!r}, unless training.layers is given too",
                stacklevel=3,
            )
        return replace(training, weights="mlp_out", layers=tuple(range(max(0, layer - 2), layer + 1)))
    if min(resolve_layers(training.layers, n_layers)) > layer:
        raise ValueError(f"RMU acts on layer {layer}, which the later layers in training.layers cannot change")
    return training
