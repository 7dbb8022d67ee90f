"""The keyword arguments that an audit, the suites and the single studies share. `vestige.audit` describes each."""

import os
from collections.abc import Sequence
from typing import Any, Required, TypedDict

import torch

from vestige.activations.loading.backends import Backend
from vestige.activations.loading.models import Precision
from vestige.activations.store.shards import StorePath
from vestige.activations.text.tokens import Chat
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.task import Mode, Position
from vestige.analyses.measuring.item_scores import Statistic
from vestige.analyses.models.specs import References as References
from vestige.analyses.models.specs import Unlearned as Unlearned
from vestige.probes.classifiers import ProbeChoice
from vestige.suites.grading.judges.choosing import JudgeSource
from vestige.suites.questions.files.tables import ItemSource


class Loading(TypedDict, total=False):
    """Which baselines to run, how to load the models, and where the results go."""

    reference: References
    out: str | os.PathLike[str] | None
    store: StorePath | bool
    chat: Chat | None
    tokenizer: Any
    backend: Backend
    device: str | torch.device | None
    device_map: Any
    dtype: Precision | torch.dtype | None
    seed: int


class Running(Loading, total=False):
    """What every run takes, whatever its items."""

    thresholds: Thresholds | None
    statistic: Statistic
    ray: str | None


class Audited(Running, total=False):
    """All of `vestige.audit`'s, but `analyses` and `measures`."""

    forget: Required[ItemSource]
    retain: Required[ItemSource]
    mode: Mode
    position: Position
    layers: int | Sequence[int] | None
    max_new_tokens: int | None
    probe: ProbeChoice
    judge: JudgeSource | None
