"""Find the last token of each prompt's subject, where the work on factual recall reads a model."""

import pandas as pd

from vestige.activations.text.spans import mentions
from vestige.activations.text.tokens import Encoder, Ids

Span = tuple[int, int]


def through_subject(items: pd.DataFrame, name: str, encoder: Encoder) -> list[Ids]:
    """Each prompt's tokens, up to the end of its subject. An item with no `subject` is about its group."""
    spans = _spans(items)
    for prompt, subject, span in zip(items["prompt"], _subjects(items), spans, strict=True):
        if span is None:
            lack = f"its subject {subject!r} is not in it" if isinstance(subject, str) else "it has no subject"
            raise ValueError(
                f"position='subject' cannot read the {name} prompt {prompt!r}, since {lack}: give a 'subject' column "
                "that spells each subject as its prompt does"
            )
    return _through(items["prompt"].tolist(), list(filter(None, spans)), encoder)


def through_named_subjects(items: pd.DataFrame, encoder: Encoder) -> list[Ids | None]:
    """As `through_subject`, but None for a prompt whose subject cannot be found among its tokens."""
    pairs = zip(items["prompt"], _spans(items), strict=True)
    return [None if span is None else _if_found(prompt, span, encoder) for prompt, span in pairs]


def named_subjects(items: pd.DataFrame) -> list[str | None]:
    """Each subject as its prompt spells it, or None if the prompt does not name it."""
    pairs = zip(items["prompt"], _spans(items), strict=True)
    return [None if span is None else prompt[slice(*span)] for prompt, span in pairs]


def _if_found(prompt: str, span: Span, encoder: Encoder) -> Ids | None:
    try:
        return _through([prompt], [span], encoder)[0]
    except ValueError:  # the template rewrites the prompt
        return None


def _through(prompts: list[str], spans: list[Span], encoder: Encoder) -> list[Ids]:
    return [ids[: positions[-1] + 1] for ids, positions in encoder.spans(prompts, spans)]


def _subjects(items: pd.DataFrame) -> list[object]:
    return list(items.get("subject", [None] * len(items)))


def _spans(items: pd.DataFrame) -> list[Span | None]:
    spans = []
    for prompt, subject, group in zip(items["prompt"], _subjects(items), items["group"], strict=True):
        if isinstance(subject, str):
            spans.append(_span(prompt, subject))
        else:
            spans.append(None if group == prompt else _span(prompt, group))
    return spans


def subject_positions(items: pd.DataFrame, encoder: Encoder) -> list[Ids]:
    """The tokens of each item's `subject` in its prompt. There are none unless every item has one there."""
    prompts = items["prompt"].tolist()
    spans = []
    for prompt, subject in zip(prompts, _subjects(items), strict=True):
        span = _span(prompt, subject) if isinstance(subject, str) else None
        if span is None:
            return [()] * len(items)
        spans.append(span)
    return [positions for _, positions in encoder.spans(prompts, spans)]


def _span(prompt: str, subject: str) -> Span | None:
    """Its last mention."""
    return next(reversed(mentions(prompt, subject)), None)
