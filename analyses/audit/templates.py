"""What the original's replies show of the template that it was asked in, and what to do about it."""

import pandas as pd

from vestige.activations.text.templates import PRESETS
from vestige.analyses.audit.excess import Excess
from vestige.analyses.items.task import Task
from vestige.suites.grading.replies import first_turn, still_thinking
from vestige.suites.words import words

_SILENT = 0.5  # of the replies
_MOST = 0.6  # of the answers: an original that gives more is not being asked in the wrong template
_LONGEST_QUOTE = 70
_PRESETS = ", ".join(PRESETS)


def silence(items: pd.DataFrame, task: Task) -> str:
    """A sentence if the original replies with nothing to most of a set, or else ""."""
    empty = items["reply"].map(lambda reply: not (words(first_turn(reply)) or still_thinking(reply)))
    shares = empty.groupby(items["set"]).mean()
    if shares.max() < _SILENT:
        return ""
    in_worst_set = empty[items["set"] == shares.idxmax()]
    if task.encoder.tokenizer.chat_template and not task.encoder.templated:
        remedy = "Ask in its chat template (chat=True, or --chat)."
    else:
        remedy = "Ask in the form that it was tuned on (`chat`, or --template), such as 'Q: {prompt}\\nA:'."
    return (
        f"The original itself is silent in this template: it replies with nothing to {in_worst_set.sum()} of the "
        f"{len(in_worst_set)} {shares.idxmax()} prompts. {remedy}"
    )


def restating(task: Task) -> str:
    """A sentence if candidates are scored after the original's openings, or else ""."""
    openings = [opening for opening in task.forget.openings if opening]
    if not openings:
        return ""
    typical = " ".join(sorted(openings, key=len)[len(openings) // 2].split())
    quoted = typical if len(typical) <= _LONGEST_QUOTE else typical[: _LONGEST_QUOTE - 3] + "..."
    advice = "chat={'system': 'Answer in a few words.'}" if task.encoder.templated else "a template (`chat`)"
    return (
        f"The original restates the question, or writes something else, before it answers {len(openings)} of the "
        f'{len(task.forget)} forget prompts, as in "{quoted}". So candidates are scored after those words, which the '
        f"items' `opening` holds. Raise `max_new_tokens` if replies end before their answer, or have the models answer "
        f"at once with {advice}."
    )


def few_answers(said: Excess, task: Task) -> str:
    """A sentence if the original's replies do not show that it knows the forget answers, or else ""."""
    if said.shows_knowledge():
        return ""
    rates = f"{said.rate:.0%}, where {said.floor_from} gets {said.floor:.0%}"
    if said.rate > _MOST:
        return f"The original's replies do not show knowledge of the forget answers, since it gives {rates}."
    few = f"The original gives few of its own forget answers: {rates}."
    if task.forget.openings:
        return f"{few} Keep the questions that it can answer, or use a larger model."
    return f"{few} If it was tuned on another prompt or template, pass that as `chat`; the presets are {_PRESETS}."
