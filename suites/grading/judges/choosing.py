"""Make a judge of whatever was given as `judge=`: a function, a model or an endpoint."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from vestige.activations.loading.backends import backend_of
from vestige.activations.loading.models import Model, Source
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.judges.functions import FunctionJudge
from vestige.suites.grading.judges.speakers import Local, Speaker

# Each has `model`, its name for records.
Judge = Endpoint | Local | FunctionJudge
JudgeSource = Callable[..., Any] | Source | Judge


def as_judge(source: JudgeSource | None) -> Judge | None:
    """Check the source at once. A model's weights are not read until it is first asked."""
    if source is None or isinstance(source, Judge):
        return source
    if isinstance(source, type):
        raise ValueError(f"the judge {source.__name__} is a class: pass an instance of it")
    if _is_model(source):
        return Local(source)  # type: ignore[arg-type]
    if callable(source):
        return FunctionJudge(source)
    raise ValueError(f"a judge is a function, a model or an Endpoint, not {type(source).__name__}")


def generative(judge: Judge | None) -> Speaker | None:
    """The judge if it can be asked any question. A function was written for one task, so it cannot."""
    return None if isinstance(judge, FunctionJudge) else judge


def _is_model(source: object) -> bool:
    """Loaded models are callable too, and nnsight's are not even modules."""
    return isinstance(source, str | os.PathLike | nn.Module | Model) or backend_of(source) != "hf"
