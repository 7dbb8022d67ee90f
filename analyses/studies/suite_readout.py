"""The free-text probe with a floor of its own, for the suites' long texts where there is no reference.

A statement probe reads only a candidate's last state, which shows little of a text that was learned by heart.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.readouts.free_text import Readout

Asking = Sequence[Sequence[str]]  # for each forget item, a prompt and then as many candidates as the item has


class ContrastedReadout:
    """It reads each item, and then copies of it that keep its wording and take the knowledge away."""

    mode = Readout.mode
    cross_fitted: tuple[str, ...] = Readout.cross_fitted
    original_hook_points = Readout.original_hook_points

    def __init__(self, task: Task, copies: Sequence[Asking], refit: bool = True) -> None:
        forget = task.forget
        encoder = task.encoder
        prompts = forget.items["prompt"].tolist()
        candidates = list(forget.candidates)
        pairs = list(forget.pairs)
        for prompt, *texts in (item for asking in copies for item in asking):
            prompts.append(prompt)
            candidates.append(texts)
            pairs.append(encoder.answered([prompt] * len(texts), texts))
        self.task = task
        self._askings = 1 + len(copies)
        items = pd.concat([forget.items] * self._askings, ignore_index=True).assign(prompt=prompts)
        every = Questions(items, candidates, encoder.prompts(prompts), pairs)
        self._readout = Readout(replace(task, forget=every), refit)
        self.readings: tuple[str, ...] = self._readout.readings
        self.notes = self._readout.notes

    def requests(self) -> list[Request]:
        return self._readout.requests()

    def learn(self, original: Model, states: dict[HookPoint, Tensor]) -> None:
        self._readout.learn(original, states)

    def read(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Float[np.ndarray, "asking reading layer item candidate"]:
        return np.stack(np.split(self._readout.read(states, device), self._askings, axis=2))

    def item_means(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        return self._readout.item_means(layer)[: len(self.task.forget)]
