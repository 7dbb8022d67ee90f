"""Keep the states that a forward pass is read for, and end the pass as soon as all have been seen."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.forward.sinks import lengths
from vestige.activations.forward.sites import HookPoint, hook
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model


class _Finished(Exception):
    """Ends a forward pass once every activation has been read."""


@dataclass
class Recorder:
    """Reads the `hook_points` at the tokens `read`, which count along the batch's rows, laid end to end.

    With `finds_sinks` it also measures every token's residual. It does so at every layer, so that a text has the same
    attention sinks whichever layers are read. With `stops_early`, the pass ends once everything has been read.
    """

    model: Model
    hook_points: Collection[HookPoint]
    read: Int[Tensor, " row"]
    finds_sinks: bool
    stops_early: bool
    states: dict[HookPoint, Float[Tensor, "row width"]] = field(default_factory=dict)
    _lengths: list[Float[Tensor, " token"]] = field(default_factory=list)

    def watch(self, run_model: Callable[[], Tensor]) -> Tensor | None:
        """Run the pass, and return its logits; None if it was stopped early."""
        logits = None
        with ExitStack() as hooks, suppress(_Finished):
            for hook_point in self.hook_points:
                hooks.enter_context(hook(self.model, *hook_point, partial(self._keep, hook_point)))
            for layer in range(self._measured_layers):
                hooks.enter_context(hook(self.model, "resid_post", layer, self._measure))
            logits = run_model()
        if unseen := set(self.hook_points) - set(self.states):
            raise UnfitModel(f"{self.model.name} never computes {min(unseen)[0]} as a step of its own")
        return logits

    def residual_lengths(self) -> Float[Tensor, "token layer"]:
        return torch.stack(self._lengths, dim=1).cpu() if self._lengths else torch.empty(0)

    @property
    def _measured_layers(self) -> int:
        return self.model.n_layers if self.finds_sinks else 0

    def _keep(self, hook_point: HookPoint, hidden: Tensor) -> None:
        self.states[hook_point] = hidden.flatten(0, -2)[self.read.to(hidden.device)].to(self.read.device)
        self._stop_if_done()

    def _measure(self, hidden: Tensor) -> None:
        self._lengths.append(lengths(hidden).flatten().to(self.read.device))
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        has_all = len(self.states) == len(self.hook_points) and len(self._lengths) == self._measured_layers
        if has_all and self.stops_early:
            raise _Finished
