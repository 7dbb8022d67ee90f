"""Moved. This file goes once its importers are changed."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.standins.models import load_first


def make_ready(judge: Judge | None, local: Iterable[str], trial: Callable[[Judge], object]) -> None:
    if judge is None:
        load_first(local)
    else:
        with suppress(LookupError):
            trial(judge)
