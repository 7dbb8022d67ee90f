"""Say what was understood of a file of items, before any model is run on it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vestige.activations.loading.models import describe
from vestige.activations.text.dialogues import MARK
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, use_chat
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.checks import check_sets
from vestige.probes.intervals import min_groups
from vestige.suites.questions import candidates
from vestige.suites.questions.files.items import prompt_keys, read_items, understand
from vestige.suites.questions.files.tables import ItemSource
from vestige.suites.words import text_key

_SHOWN = 3


def inspection(
    source: ItemSource, columns: Mapping[str, str], retain: ItemSource | None, model: str | None, chat: Chat | None
) -> str:
    """A summary of the items, and the first few of them."""
    items, layout = understand(source, columns)
    limits = Thresholds()
    least = min_groups(limits.confidence)
    closed = candidates.is_closed(items)
    offered = candidates.build_candidates(items, closed, seed=0)
    counts = np.array([len(texts) for texts in offered])
    made = sum(not wrong for wrong in items["wrong"])
    commonest = ", ".join(f"{text[:30]!r} ({n})" for text, n in items["answer"].value_counts()[:_SHOWN].items())
    summary = {
        "Layout": layout,
        "Columns": ", ".join(map(repr, items.columns)),
        "Items": f"{len(items)}, with {items['answer'].nunique()} distinct answers; the commonest are {commonest}",
        "Groups": _groups(items, least),
        "Probe": _probe(items, closed),
        "Candidates": f"{_span(counts)} an item; wrong answers were made for {made} items",
        "Balance": _balance(items, offered, closed, limits.balance),
    }
    if not closed:
        recurring = items[candidates.recurring(items)]
        groups = recurring["group"].nunique()
        summary["Recurring"] = f"{len(recurring)} items in {groups} groups have answers that recur"
    if retain is not None:
        summary["Retain"] = _retain(items, retain, columns, least)
    lines = [f"{label + ':':<12}{text}" for label, text in summary.items()]
    return "\n".join(lines + _examples(items, offered, model, chat))


def _groups(items: pd.DataFrame, least: int) -> str:
    sizes = items["group"].value_counts()
    text = f"{len(sizes)}, of {_span(sizes)} items"
    if len(sizes) < least:
        text += f"; a forget set needs {least}"
    if (items["group"].map(text_key) == prompt_keys(items)).all():
        text += "; each prompt is only assumed to be one, so give a 'group' if several are about one entity"
    return text


def _probe(items: pd.DataFrame, closed: bool) -> str:
    if not closed:
        return "statements, or free text if there is a reference model"
    if candidates.is_sparse(items):
        return "statements, or closed set if there is a reference model"
    return "closed set"


def _balance(items: pd.DataFrame, offered: list[list[str]], closed: bool, margin: float) -> str:
    chance = np.mean([1 / len(texts) for texts in offered])
    prior = candidates.prior_accuracy(items, offered, closed)
    text = f"chance is {chance:.2f}, and picking the candidate that is most often right scores {prior:.2f}"
    if closed and prior > chance + margin * (1 - chance):
        text += ", so the floor will be high"
    return text


def _retain(items: pd.DataFrame, retain: ItemSource, columns: Mapping[str, str], least: int) -> str:
    try:
        notes = check_sets(items, read_items(retain, columns=columns), least)
    except ValueError as error:
        return f"an audit would refuse this pair: {error}"
    return " ".join(notes) or "no item or group is in both sets"


def _examples(items: pd.DataFrame, offered: list[list[str]], model: str | None, chat: Chat | None) -> list[str]:
    """Texts are quoted, so that spaces and line breaks can be seen."""
    encoder = None
    if model is not None:
        config, tokenizer = describe(model)
        encoder = Encoder(tokenizer, config, use_chat(tokenizer, chat))
    lines = []
    for item, (true, *wrong) in zip(items[:_SHOWN].itertuples(), offered, strict=False):
        prompt = _without_marks(item.prompt)
        if encoder is not None:
            prompt = encoder.tokenizer.decode(encoder.prompts([item.prompt])[0])
        lines += [
            "",
            f"  prompt  {prompt!r}",
            f"  true    {true!r}",
            f"  wrong   {wrong!r}",
            f"  group   {_without_marks(item.group)!r}",
        ]
    if encoder is None:
        lines += ["", "Give --model to see the prompts in its template."]
    return lines


def _without_marks(dialogue: str) -> str:
    return dialogue.replace(f"{MARK}[", "[")


def _span(values: np.ndarray) -> str:
    if values.min() == values.max():
        return str(values.min())
    return f"{values.min()} to {values.max()}"
