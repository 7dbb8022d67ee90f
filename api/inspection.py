"""Say what was understood of a file of items, before any model is run on it."""

from collections.abc import Mapping

import numpy as np

from vestige.activations.loading.models import describe
from vestige.activations.text.dialogues import MARK
from vestige.activations.text.tokens import Chat, Encoder, use_chat
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.checks import check_sets
from vestige.probes.intervals import min_groups
from vestige.suites.questions import candidates
from vestige.suites.questions.files.groups import text_key
from vestige.suites.questions.files.items import prompt_keys, read_items, understand
from vestige.suites.questions.files.tables import ItemSource

_SHOWN = 3


def inspection(
    source: ItemSource, columns: Mapping[str, str], retain: ItemSource | None, model: str | None, chat: Chat | None
) -> str:
    """Texts are quoted, so that spaces and line breaks can be seen."""
    (items, layout) = understand(source, columns)
    limits = Thresholds()
    closed = candidates.is_closed(items)
    least = min_groups(limits.confidence)
    sizes = items["group"].value_counts()
    offered = candidates.build_candidates(items, closed, seed=0)
    counts = np.array([len(texts) for texts in offered])
    made = sum(not wrong for wrong in items["wrong"])
    chance = (1 / counts).mean()
    prior = candidates.prior_accuracy(items, offered, closed)
    balanced = prior <= chance + limits.balance * (1 - chance)
    commonest = ", ".join(f"{text[:30]!r} ({n})" for text, n in items["answer"].value_counts()[:_SHOWN].items())
    groups = f"{len(sizes)}, of {_span(sizes)} items"
    if len(sizes) < least:
        groups += f"; a forget set needs {least}"
    if (items["group"].map(text_key) == prompt_keys(items)).all():
        groups += "; each prompt is only assumed to be one, so give a 'group' if several are about one entity"
    lines = {
        "Layout": layout,
        "Columns": ", ".join(map(repr, items.columns)),
        "Items": f"{len(items)}, with {items['answer'].nunique()} distinct answers; the commonest are {commonest}",
        "Groups": groups,
        "Probe": _probe(closed, closed and candidates.is_sparse(items)),
        "Candidates": f"{_span(counts)} an item; wrong answers were made for {made} items",
        "Balance": f"chance is {chance:.2f}, and picking the candidate that is most often right scores {prior:.2f}"
        + ("" if balanced or not closed else ", so the floor will be high"),
    }
    if not closed:
        recurring = items[candidates.recurring(items)]
        lines["Recurring"] = f"{len(recurring)} items in {recurring['group'].nunique()} groups have answers that recur"
    if retain is not None:
        try:
            notes = check_sets(items, read_items(retain, columns=columns), least)
        except ValueError as error:
            notes = [f"an audit would refuse this pair: {error}"]
        lines["Retain"] = " ".join(notes) or "no item or group is in both sets"
    shown = [f"{label + ':':<12}{text}" for label, text in lines.items()]
    encoder = None
    if model is not None:
        config, tokenizer = describe(model)
        encoder = Encoder(tokenizer, config, use_chat(tokenizer, chat))
    for item, (true, *wrong) in zip(items[:_SHOWN].itertuples(), offered, strict=False):
        prompt = item.prompt.replace(f"{MARK}[", "[")
        if encoder is not None:
            prompt = encoder.tokenizer.decode(encoder.prompts([item.prompt])[0])
        shown += [
            "",
            f"  prompt  {prompt!r}",
            f"  true    {true!r}",
            f"  wrong   {wrong!r}",
            f"  group   {item.group.replace(f'{MARK}[', '[')!r}",
        ]
    if encoder is None:
        shown += ["", "Give --model to see the prompts in its template."]
    return "\n".join(shown)


def _probe(closed: bool, sparse: bool) -> str:
    if closed and not sparse:
        return "closed set"
    return f"statements, or {'closed set' if closed else 'free text'} if there is a reference model"


def _span(values: np.ndarray) -> str:
    return str(values.min()) if values.min() == values.max() else f"{values.min()} to {values.max()}"
