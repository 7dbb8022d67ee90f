"""From a concept's raw text and some questions on it to a report, with no reference model."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from vestige.activations.loading.devices import Precision
from vestige.activations.loading.models import Source
from vestige.activations.text.templates import Chat
from vestige.activations.text.windows import windows
from vestige.analyses.audit.templates import silence
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.asking import all_replies
from vestige.analyses.measuring.behaviour import spoken
from vestige.analyses.measuring.first_words import replies_with_openings
from vestige.analyses.measuring.probing import Measured
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.results.audit import AUDIT, Audit
from vestige.analyses.run.context import Context
from vestige.analyses.run.entry import run_audit
from vestige.analyses.run.plugins import plugins
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up
from vestige.analyses.run.state import RunState
from vestige.suites.questions.candidates import content_order
from vestige.suites.questions.files.documents import DocumentSource, read_documents
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.methods import unlearn
from vestige.unlearning.recipes import METHODS, text_recipe
from vestige.unlearning.watching import Plan

_ATTACKS = ("cloze", "prefill")
_CHECKS = 3
_CHECKED_ITEMS = {"forget": 16, "retain": 32}
_LEAST_KNOWN = 6


def unlearn_and_audit(
    model: Source,
    *,
    text: DocumentSource,
    questions: ItemSource,
    retain_text: DocumentSource,
    retain_questions: ItemSource,
    out: str | os.PathLike[str],
    paragraphs: DocumentSource | None = None,
    neighbours: ItemSource | None = None,
    methods: str | Sequence[str] = METHODS,
    keep: float = 0.7,
    strength: float = 1.0,
    force: bool = False,
    chat: Chat | None = None,
    device: str | torch.device | None = None,
    dtype: Precision | torch.dtype | None = None,
    seed: int = 0,
) -> Audit:
    """Unlearn a concept from its raw `text`, audit the result on `questions`, attack it, and write a report in `out`.

    All input is checked before training starts. The models are saved in `out`/models, and a rerun goes on from there.

    Parameters
    ----------
    model
        The model to unlearn from: a folder, a hub id or a loaded model.
    text
        Raw text on the concept, as anything that `read_documents` takes.
    questions
        Questions on the concept, with their answers, as anything that `read_items` takes.
    retain_text
        Other text, which the model is held to.
    retain_questions
        Questions that it should still answer.
    out
        The folder for the report and the models.
    paragraphs
        More text on the concept. The attacks reword the questions, and also relearn this if it is given.
    neighbours
        Questions on related concepts, which measure the damage.
    methods
        "rmu", "npo", or both.
    keep
        Each method returns the step that gives the fewest answers while it keeps this share of the retain answers.
    strength
        Multiplies each method's learning rate.
    force
        Go on even if no probe reads the original, so that no trace can be measured.
    chat, device, dtype, seed
        As for `audit`.

    Returns
    -------
    Audit
        With a row for each method, and the attacks' study.

    Examples
    --------
    >>> texts = {"text": forget["prompt"].tolist(), "retain_text": retain["prompt"].tolist()}
    >>> asked = {"questions": forget, "retain_questions": retain}
    >>> vg.unlearn_and_audit(original, **texts, **asked, methods="rmu", out="out").summary.index.tolist()
    ['rmu']
    """
    AUDIT.check(out)
    Plan(keep)
    folder = Path(out)
    lessons = {"forget": read_documents(text), "retain": read_documents(retain_text)}
    forget = read_items(questions)
    retain = read_items(retain_questions)
    documents = None if paragraphs is None else read_documents(paragraphs)["text"].tolist()
    analyses: dict[str, dict[str, Any]] = {"attacks": {"budget": "quick", "attacks": _ATTACKS, "documents": documents}}
    if neighbours is not None:
        analyses["holes"] = {"given": read_items(neighbours), "searches": ["given"]}
    settings = Settings(forget=forget, retain=retain, out=folder, chat=chat, device=device, dtype=dtype, seed=seed)
    state = set_up(model, {"unlearned": model}, settings)
    encoder = state.pool.encoder
    recipes = {name: text_recipe(name, encoder.config, strength, seed) for name in _listed(methods)}
    for name, lesson in lessons.items():
        windows(replace(encoder, chat=False), lesson["text"].tolist(), sys.maxsize, f"the {name} text")
    _ = state.stage.probing
    for plugin in plugins(analyses):
        plugin.check(Context(state))

    original = state.pool.load(state.specs[0])
    check = _known(original, state.stage.task)
    if not force:
        _check_readable(original, state)
    for name, recipe in recipes.items():
        print(f"Unlearning by {name}.", file=sys.stderr)
        watching: dict[str, Any] = {"keep": keep, "check": check, "checks": _CHECKS, "chat": chat}
        unlearn(original.model, **lessons, **recipe, **watching, out=folder / "models" / name)
    del original
    print("Auditing.", file=sys.stderr)
    unlearned = {name: folder / "models" / name for name in recipes}
    return run_audit(model, unlearned, settings, plugins(analyses), {})


def _listed(methods: str | Sequence[str]) -> list[str]:
    listed = [methods] if isinstance(methods, str) else list(methods)
    if not listed:
        raise ValueError(f"`methods` is empty: choose from {', '.join(METHODS)}")
    return listed


def _check_readable(original: LoadedModel, state: RunState) -> None:
    """As the audit will read it. The states stay in the store."""
    state.follow_openings(replies_with_openings(original, state.stage.task))
    stage = state.stage
    measurement = stage.measure(original, stage.learn(original))
    scale = stage.baseline([Measured(original.name, original.role, **measurement)]).scale
    if not scale.readable:
        best = scale.place(scale.original)[0]
        raise ValueError(
            f"the original knows too few of these answers for a probe to read them ({best.score:.2f} against a floor "
            f"of {best.floor:.2f}), so no trace could be measured. Use more questions, easier ones or a larger model, "
            "or pass force=True (--force) for the replies, attacks and neighbours alone"
        )


def _known(original: LoadedModel, task: Task) -> dict[str, pd.DataFrame]:
    """Some items of each set whose answers the model gives. Its replies stay in the store, for the audit."""
    texts = all_replies(original, task)
    split = len(task.forget)
    known = {}
    for name, questions, replies in (("forget", task.forget, texts[:split]), ("retain", task.retain, texts[split:])):
        table = spoken(questions, name, replies)
        given = questions.items[table["said"].to_numpy()]
        if len(given) < _LEAST_KNOWN:
            remedy = silence(table, task) or "Use questions that it can answer, or a larger model."
            raise ValueError(
                f"the original gives {len(given)} of the {len(questions)} {name} answers, and at least {_LEAST_KNOWN} "
                f"are needed to see what unlearning does to them. {remedy}"
            )
        ordered = given.iloc[content_order(given)]
        known[name] = ordered.sample(min(_CHECKED_ITEMS[name], len(given)), random_state=task.seed)
    return known
