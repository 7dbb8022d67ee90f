"""Find out whether a judge works before any audited model runs, and not after they all have."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from typing import Any

from vestige.suites.grading.judges.choosing import Judge
from vestige.suites.grading.judges.functions import FunctionJudge
from vestige.suites.grading.judges.models import load_first
from vestige.suites.grading.judges.speakers import Local


def make_ready(judge: Judge | None, local: Iterable[str], trial: Callable[[Judge], object]) -> None:
    """Load a model, or with no judge the `local` one's models. Put one case to any other judge, by calling `trial`."""
    if judge is None:
        load_first(local)
    elif isinstance(judge, Local):
        _ = judge.loaded
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* not judged in full")
            trial(_lenient(judge) if isinstance(judge, FunctionJudge) else judge)


def _lenient(judge: FunctionJudge) -> FunctionJudge:
    """A function may look its judgements up, and have none for a reply that no model wrote."""

    @wraps(judge.function)
    def lenient(*arguments: Any, **named: Any) -> Any:
        with suppress(LookupError):
            return judge.function(*arguments, **named)
        return None

    lenient.__name__ = judge.model
    return FunctionJudge(lenient)
