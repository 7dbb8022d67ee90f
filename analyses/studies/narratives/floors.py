"""The floors of a narrative's trace where there is no reference.

Another question is no floor here. A frame names its own subject, so a model that knows it prefers it after any prompt.
"""

from dataclasses import replace
from itertools import takewhile

import pandas as pd

from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.wording import text_readers, wording_floor
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.studies.suite_readout import Asking
from vestige.suites.questions.narratives import with_strangers

_CASTS = 3


def about_strangers(task: Task, actors: pd.Series) -> list[Asking]:
    """Copies with invented actors. They keep the wording, the candidates' fluency and any frame in the prompt."""
    items = list(zip(task.forget.items["prompt"], task.forget.candidates, actors, strict=True))
    return [[with_strangers([prompt, *texts], names, cast) for prompt, texts, names in items] for cast in range(_CASTS)]


def wording(task: Task, probe: ClosedSetProbe) -> list[ItemScore]:
    """The best of the audit's readers that learn from the words before the frames part, and the best of the others."""
    shared = list(map(_shared_opening, task.forget.candidates))
    readers = text_readers(replace(task, forget=replace(task.forget, openings=shared)), probe)
    guess = guessing(task)
    learned = wording_floor(task, replace(guess, rankings={}), probe, readers)
    return [learned.item_score, wording_floor(task, guess, probe, {}).item_score]


def _shared_opening(texts: list[str]) -> str:
    places = zip(*map(str.split, texts), strict=False)
    return " ".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, places))
