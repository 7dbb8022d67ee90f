"""The keyword arguments that an audit, the suites and the further analyses have in common."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Required, TypedDict

from vestige.activations.models import Source
from vestige.activations.store import StorePath
from vestige.activations.tokens import Chat
from vestige.analyses.audit.verdicts import Thresholds
from vestige.suites.files.tables import ItemSource

Unlearned = Mapping[str, Source] | Source


class Running(TypedDict, total=False):
    """Which baselines to run, how to run the models, and where the results go. `vestige.audit` describes each."""

    reference: Source | Sequence[Source] | None
    out: str | os.PathLike[str] | None
    store: StorePath | bool
    chat: Chat | None
    tokenizer: Any
    backend: str
    device: Any
    device_map: Any
    dtype: Any
    seed: int


class Audited(Running, total=False):
    """All of `vestige.audit`'s, but `analyses`."""

    forget: Required[ItemSource]
    retain: Required[ItemSource]
    mode: str
    layers: int | Sequence[int] | None
    max_new_tokens: int | None
    thresholds: Thresholds | None
    ray: str | None
