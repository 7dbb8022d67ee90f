"""Unlearn facts or documents, by a built-in method or a loss of your own."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from vestige.activations.loading.models import Model, Source, describe, in_memory, load
from vestige.activations.store.identity import plugin_name
from vestige.activations.text.templates import Chat
from vestige.suites.questions.files.documents import DocumentSource, are_documents, read_lesson
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.built_in import BUILT_IN, Method, rmu_training, settings_of
from vestige.unlearning.log import Trained
from vestige.unlearning.objective import Objective
from vestige.unlearning.options import Training
from vestige.unlearning.repselect import repselect_training
from vestige.unlearning.run import Unlearning
from vestige.unlearning.step import Loss
from vestige.unlearning.watching import Plan, checked_questions

_TWIN = "twin"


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

    That the copy stops giving the forget answers does not show that it has lost them: `audit` tests that. A setting
    that the method does not read gives a warning. docs/unlearning.md has each method's loss.

    Parameters
    ----------
    model
        A folder, a hub id or a loaded model. It is left as it is.
    forget, retain
        Items, or raw text as `read_documents` takes it. Text is cut into windows of `training.window` tokens, which
        take the place of answers, and has no template.
    method
        "gradient_ascent" (which has no retain term), "gradient_difference", "npo", "simnpo", "idk", "undial", "rmu",
        "probe" or "repselect". "probe" trains against a linear probe that is fitted anew at every layer and step, so
        use large batches. "repselect" has no retain term, and changes the MLP matrices along one direction, by
        `learning_rate` of their size at each step.

        Or your own loss: a function of a `vg.Step` that returns the forget term. The retain term is then the
        token-mean NLL of the retain answers, unless the loss returns the pair (forget term, retain term).
    training
        The epochs, the learning rate and the weights to train. An epoch is a pass over the forget set.
    forget_weight, retain_weight
        Each is 1 by default, but SimNPO's `forget_weight` is 0.125.
    beta
        By default 0.1 for NPO, 4.5 for SimNPO and 10 for UNDIAL.
    delta
        SimNPO's margin, by default 0.
    layer
        RMU pushes the residual after this block to a random vector. By default it is a quarter of the way in. RMU
        trains the MLP output matrices of this block and the two before it, unless `training.layers` names others.
    scale
        The length of RMU's vector, as a multiple of that residual's median length. By default 2.
    keep
        With 0.9, the step is returned that gives the fewest forget answers while 90% of the starting model's retain
        answers stay. That is RepSelect's default. For the other methods, the last step is returned by default.
    check
        The items on which the answers are checked, in place of a set's own: {"forget": questions, "retain": others}.
        Raw text has no answers, so it needs these for `keep`, `checkpoints` or `checks`.
    checkpoints
        The number of evenly spaced steps to save in `out`, which an audit then reads as a run.
    checks
        The number of evenly spaced steps at which the answers are checked. With `keep`, `check` or `checkpoints`, it
        is by default 10 and a few early steps.
    reference
        A model that never learned the forget set. It is trained in the same way, up to the same step, and is the
        result's `twin`, saved in `out`/twin. An audit then tells what was left of the knowledge from what the method
        wrote: `vg.audit(original, {"npo": npo}, reference={"npo": npo.twin}, ...)`.
    chat
        The template, as for `capture`. By default, the chat template is used if there is one.
    out
        A folder for the result, in Hugging Face's format. The same call resumes a run that was stopped, and loads one
        that has finished.

    Returns
    -------
    Trained
        A `Model` that also has the `step` that it comes from, a `log` of losses and accuracies, `plot_log()`, and any
        `twin`.

    References
    ----------
    NPO: arXiv 2404.05868. SimNPO: arXiv 2410.07163. UNDIAL: arXiv 2402.10052. RMU: arXiv 2403.03218. Gradient
    difference and IDK: arXiv 2401.06121. RepSelect: arXiv 2606.17168.

    Examples
    --------
    >>> npo = vg.unlearn(original, forget=forget, retain=retain, method="npo", training=vg.Training(learning_rate=0.01))
    >>> bool(vg.logprob(npo, prompt, " place3") < vg.logprob(original, prompt, " place3"))
    True
    """
    _check_method(method)
    if method == "repselect" and keep is None:
        keep = 0.9
    plan = Plan(keep, checkpoints, checks)
    if checkpoints is not None and out is None:
        raise ValueError("`checkpoints` are saved in a folder: give `out`")
    given = _given(
        forget_weight=forget_weight, retain_weight=retain_weight, beta=beta, delta=delta, layer=layer, scale=scale
    )
    _warn_of_unread(given, method)

    sets = {"forget": read_lesson(forget), "retain": read_lesson(retain)}
    if method == "idk" and are_documents(sets["forget"]):
        raise ValueError("idk teaches refusals to questions, and raw text has none: give items, or use another method")
    questions = {}
    if plan != Plan() or check is not None:
        questions = checked_questions(sets, check or {})

    start = load(model)
    training = training or Training()
    if isinstance(method, str):
        settings = settings_of(method, given, start.n_layers, training.seed)
        objective = Objective.built_in(method, settings)
        if method == "rmu":
            training = rmu_training(training, settings.layer, start.n_layers)
        if method == "repselect":
            training = repselect_training(training)
    else:
        objective = Objective.custom(method, given)

    unlearning = Unlearning(method, objective, sets, training, chat, plan, check, questions)
    if reference is None:
        return unlearning.run(start, out)
    _check_alike(start, reference)
    trained = unlearning.run(start, out)
    untaught = load(reference) if in_memory(reference) else load(reference, dtype=start.module.dtype)
    twin = unlearning.run(untaught, out and Path(out) / _TWIN, follows=trained.step)
    return replace(trained, twin=twin)


def _check_method(method: Any) -> None:
    is_built_in = isinstance(method, str) and method in get_args(Method)
    if not (is_built_in or callable(method)):
        choices = ", ".join(get_args(Method))
        raise ValueError(f"unknown method {method!r}: choose from {choices}, or give a function of the step")


def _given(**settings: float | None) -> dict[str, float]:
    return {name: value for name, value in settings.items() if value is not None}


def _warn_of_unread(given: Mapping[str, float], method: Method | Loss) -> None:
    reads = BUILT_IN[method].reads if isinstance(method, str) else ("retain_weight",)
    for setting in given:
        if setting not in ("forget_weight", *reads):
            warnings.warn(f"{plugin_name(method)} has no `{setting}`, so that setting has no effect", stacklevel=3)


def _check_alike(start: Model, reference: Source) -> None:
    """Refuse a reference of another shape before the model is trained, and without reading its weights."""
    reference_config, _ = describe(reference, None, fallback=start.tokenizer)
    if _shape(reference_config) != _shape(start.config):
        raise ValueError(f"the reference has {_shape(reference_config)}, but the model has {_shape(start.config)}")


def _shape(config: Any) -> str:
    return f"{config.num_hidden_layers} layers of width {config.hidden_size}"
