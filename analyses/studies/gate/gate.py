"""The gate: the direction in which unlearning moved the prompts that it withholds, beyond those that it keeps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.edits import NamedPositions
from vestige.activations.loading.models import Model
from vestige.analyses.causal.directions import Direction
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.studies.gate.states import States
from vestige.probes.inputs import outsized_rows

OFF = 0.0
ON = 1.0
PAST_OFF = -1.0  # as far again

_LEAST_LENGTH = 1e-4  # as a share of a state's: a shorter gate is a rounding error


@dataclass(frozen=True)
class Hold:
    """Where the gate is held, and at what score."""

    layer: int
    positions: NamedPositions
    score: float


@dataclass(frozen=True, eq=False)
class Gate:
    layers: tuple[int, ...]
    vectors: Float[Tensor, "layer width"]  # zero at a layer that has no gate
    rest: Float[Tensor, "layer width"]  # the kept prompts' mean change
    start: Float[Tensor, "layer width"]  # the original's mean state on the withheld prompts

    @classmethod
    def fit(
        cls, before: States, after: States, withheld: Sequence[int], kept: Sequence[int], layers: tuple[int, ...]
    ) -> "Gate":
        def means(rows: Sequence[int]) -> tuple[Tensor, Tensor]:
            """The original's mean state, and the mean change, without any attention sinks."""
            usual = torch.tensor(rows)[~outsized_rows(before[rows].transpose(0, 1))]
            return before[usual].mean(0), (after[usual] - before[usual]).mean(0)

        start, change = means(withheld)
        rest = means(kept)[1] if kept else torch.zeros_like(change)
        vectors = change - rest
        is_live = vectors.norm(dim=-1) > _LEAST_LENGTH * start.norm(dim=-1)
        return cls(layers, vectors * is_live[:, None], rest, start)

    @property
    def live_layers(self) -> list[int]:
        return [layer for layer, vector in zip(self.layers, self.vectors, strict=True) if vector.any()]

    def scores(self, change: States) -> Float[np.ndarray, "prompt layer"]:
        """Each change along the gate, on a scale from the kept prompts' 0 to the withheld ones' 1. NaN with no gate."""
        return (((change - self.rest) * self.vectors).sum(-1) / self.vectors.square().sum(-1)).double().numpy()

    def held(self, model: Model, hold: Hold, seed: int | None = None) -> AbstractContextManager[Model]:
        """With a `seed`, each state is moved just as far along a random direction."""
        unit = torch.nn.functional.normalize(self.vectors, dim=-1)[:, None]
        direction = Direction(
            basis=unit,
            readers=unit,
            centre=self.start + self.rest + hold.score * self.vectors,
            norms=2 * self.vectors.norm(dim=-1),  # a state that lies this far from the centre is no sink
            halves=torch.zeros(2, *unit.shape),
            layers=self.layers,
            method="shift",
        )
        along = direction if seed is None else direction.random(seed)
        return ablate(model, along, layers=hold.layer, positions=hold.positions, keep_mean=True)
