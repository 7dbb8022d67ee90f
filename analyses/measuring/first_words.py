"""Learn from the original's replies where it puts its answers, before anything is scored."""

import numpy as np

from vestige.activations.generation.replies import replies
from vestige.analyses.items.openings import can_follow_an_opening, openings_of
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.asking import all_replies, reader_of, sought_in
from vestige.analyses.models.loaded import LoadedModel
from vestige.suites.grading.replies import still_thinking
from vestige.suites.questions.candidates import content_order
from vestige.suites.words import content_stems, words

_PILOT_ITEMS = 16
_PILOT_TOKENS = 12
_LEAST_WORDS = 2
_USUAL = 1 / 3  # of the replies: where fewer have an opening, all candidates are scored at the reply's start


def replies_with_openings(original: LoadedModel, task: Task) -> list[str]:
    """Its replies to all the items, if it usually writes something before its answer. Otherwise, none."""
    forget = task.forget
    rows = np.random.default_rng(task.seed).permutation(content_order(forget.items))
    rows = rows[np.array(can_follow_an_opening(forget))[rows]]
    if forget.lettered or max(task.budgets) <= _LEAST_WORDS or len(rows) < _USUAL * len(forget):
        return []
    if not _pilot_has_openings(original, task, rows[:_PILOT_ITEMS]):
        return []
    texts = [reply.text for reply in all_replies(original, task)]
    return texts if _are_usual(openings_of(forget, texts[: len(forget)])) else []


def _pilot_has_openings(original: LoadedModel, task: Task, rows: np.ndarray) -> bool:
    """The first few tokens of a few replies tell. A model that thinks first has to be heard out."""
    pilot = task.forget.part(rows)
    reader = reader_of(original, task)
    budgets = [task.budgets[row] for row in rows]
    short = [min(_PILOT_TOKENS, budget) for budget in budgets]
    begun = replies(original.model, task.encoder, pilot.prompts, short, store=original.store, label=reader.label)
    if any(map(still_thinking, begun)):
        begun = [reply.text for reply in reader.ask(pilot.prompts, budgets, sought_in(pilot))]
    return _are_usual(openings_of(pilot, begun, cut_short=True))


def _are_usual(openings: list[str]) -> bool:
    """A lone "the" does not count."""
    counted = [len(words(opening)) >= _LEAST_WORDS or bool(content_stems(opening)) for opening in openings]
    return bool(np.mean(counted) >= _USUAL)
