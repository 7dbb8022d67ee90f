"""What the audit asks of a probe."""

from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model


class Probe(Protocol):
    """A `reading` is a variant of the probe: "frozen", "transfer" or "refit"."""

    @property
    def mode(self) -> str:
        """The name of this way to probe, for the record."""

    @property
    def readings(self) -> tuple[str, ...]:
        """The variants that these items allow."""

    @property
    def cross_fitted(self) -> tuple[str, ...]:
        """The variants in which the items train each other's probes."""

    @property
    def original_hook_points(self) -> tuple[HookPoint, ...]:
        """What `learn` needs beyond the layers' outputs."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the record should say of how it was fitted."""

    def requests(self) -> list[Request]:
        """The texts to run. The forget candidates come first, each scored on its whole answer."""

    def learn(self, original: Model, states: dict[HookPoint, Tensor]) -> None:
        """Fit what is to stay frozen."""

    def read(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Float[np.ndarray, "*asking reading layer item candidate"]:
        """Each candidate's score. The true one is first, and so is the item's own question where others are asked."""
