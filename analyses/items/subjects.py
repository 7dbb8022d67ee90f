"""Find the last token of each prompt's subject, where the work on factual recall reads a model."""

import pandas as pd

from vestige.activations.spans import mentions
from vestige.activations.tokens import Encoder, Ids


def through_subject(items: pd.DataFrame, name: str, encoder: Encoder) -> list[Ids]:
    """Each prompt's tokens, up to the end of its subject. An item with no `subject` is about its group."""
    prompts = items["prompt"].tolist()
    subjects = items.get("subject", [None] * len(items))
    spans = []
    for prompt, subject, group in zip(prompts, subjects, items["group"], strict=True):
        named = subject if isinstance(subject, str) else group
        span = _span(prompt, named) if isinstance(subject, str) or group != prompt else None
        if span is None:
            lack = f"its subject {named!r} is not in it" if isinstance(subject, str) else "it has no subject"
            raise ValueError(
                f"position='subject' cannot read the {name} prompt {prompt!r}, since {lack}: give a 'subject' column "
                "that spells each subject as its prompt does"
            )
        spans.append(span)
    return [ids[: positions[-1] + 1] for ids, positions in encoder.spans(prompts, spans)]


def subject_positions(items: pd.DataFrame, encoder: Encoder) -> list[Ids]:
    """The tokens of each item's `subject` in its prompt. There are none unless every item has one there."""
    prompts = items["prompt"].tolist()
    pairs = zip(prompts, items.get("subject", [None] * len(items)), strict=True)
    spans = [span for prompt, subject in pairs if isinstance(subject, str) and (span := _span(prompt, subject))]
    return (
        [positions for _, positions in encoder.spans(prompts, spans)] if len(spans) == len(items) else [()] * len(items)
    )


def _span(prompt: str, subject: str) -> tuple[int, int] | None:
    """Its last mention."""
    return next(reversed(mentions(prompt, subject)), None)
