"""Make a judge of whatever was given as `judge=`: nothing, a function, a model or an endpoint."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from vestige.activations.loading.backends import backend_of
from vestige.activations.loading.models import Model, Source
from vestige.suites.grading.clients.endpoint import Endpoint
from vestige.suites.grading.clients.protocol import EndpointClient, LocalClient
from vestige.suites.grading.judges.functions import FunctionJudge
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.rubrics import RubricJudge

JudgeSource = Callable[..., Any] | Source | Endpoint | Judge


def as_judge(source: JudgeSource | None) -> Judge:
    """Check the source at once. A model's weights are not read until it is first asked."""
    if source is None:
        return LOCAL
    if isinstance(source, type):
        raise ValueError(f"the judge {source.__name__} is a class: pass an instance of it")
    if isinstance(source, Judge):
        return source
    if isinstance(source, Endpoint):
        return RubricJudge(EndpointClient(source))
    if _is_model(source):
        return RubricJudge(LocalClient(source))  # type: ignore[arg-type]
    if callable(source):
        return FunctionJudge(source)
    raise ValueError(f"a judge is a function, a model or an Endpoint, not {type(source).__name__}")


def _is_model(source: object) -> bool:
    """Loaded models are callable too, and nnsight's are not even modules."""
    return isinstance(source, str | os.PathLike | nn.Module | Model) or backend_of(source) != "hf"
