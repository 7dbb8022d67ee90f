"""While a model's states are at hand, measure what `moved` needs to bound a trace in new directions.

To plant is to give a share of the groups the original's states, and see what a test then finds.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.forward.sites import HookPoint
from vestige.analyses.audit.moved import clusters_clearly
from vestige.analyses.audit.wording import unhinted_targets
from vestige.analyses.measuring.probing import Planted
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.readouts.statement import StatementProbe
from vestige.probes.faint import FaintTest
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order

States = dict[HookPoint, Tensor]

_MOST_ITEMS = 800
_DEPTHS = 3  # the layers are cut into as many runs, and the original's best layer in each is tested


@dataclass(frozen=True)
class Clustering:
    """For a closed set and for statements: do items with like answers have like states?"""

    probe: ClosedSetProbe | StatementProbe
    rows: Int[Tensor, " item"]  # the forget items that are tested
    layers: list[int]
    test: FaintTest

    @classmethod
    def learn(cls, probe: ClosedSetProbe | StatementProbe, states: States, scores: choice.Scores) -> "Clustering":
        task = probe.task
        shuffled = np.random.default_rng(task.seed).permutation(content_order(task.forget.items))
        rows = torch.tensor(shuffled[:_MOST_ITEMS])
        layers = _best_at_each_depth(task.layers, _refit_accuracy(probe, scores))
        if isinstance(probe, ClosedSetProbe):
            targets = torch.tensor(unhinted_targets(task, probe))
        else:
            targets = torch.ones(len(task.forget), 1)  # every true statement has the same target
        groups = torch.tensor(task.forget.groups)
        test = FaintTest.of(_evidence(probe, states, layers, rows), targets[rows], groups[rows], task.seed)
        return cls(probe, rows, layers, test)

    def measure(self, states: States, device: torch.device, needs_bound: bool) -> Planted:
        evidence = _evidence(self.probe, states, self.layers, self.rows)
        planted = Planted(flipped=self.test.flipped(evidence))
        if needs_bound and not clusters_clearly([planted]):
            planted["bound"] = self.test.bound(evidence, self.probe.task.confidence)
            planted["is_ridge"] = not isinstance(self.probe, ClosedSetProbe) or self.probe.classifier is None
        return planted


@dataclass(frozen=True)
class Dilution:
    """For free text, whose answers have little in common: how well does `refit` read a planted share?"""

    probe: Readout
    layer: int  # where `refit` reads the original best
    original: Float[Tensor, "row width"]

    @classmethod
    def learn(cls, probe: Readout, states: States, scores: choice.Scores) -> "Dilution":
        layer = probe.task.layers[_refit_accuracy(probe, scores).argmax()]
        return cls(probe, layer, states["resid_post", layer])

    def measure(self, states: States, device: torch.device, needs_bound: bool) -> Planted:
        if not needs_bound:
            return Planted()
        scores = self.probe.read_planted(states["resid_post", self.layer], self.original, device)
        return Planted(layer=self.layer, scores=scores)


def learn_planting(probe: Probe, states: States, scores: choice.Scores) -> Clustering | Dilution:
    """From the original's states, and its scores in each cell."""
    if isinstance(probe, Readout):
        return Dilution.learn(probe, states, scores)
    assert isinstance(probe, ClosedSetProbe | StatementProbe)
    return Clustering.learn(probe, states, scores)


def _refit_accuracy(probe: Probe, scores: choice.Scores) -> Float[np.ndarray, " layer"]:
    by_variant = choice.correct(scores).mean(-1).reshape(len(probe.readings), -1)
    return by_variant[probe.readings.index("refit")]


def _best_at_each_depth(layers: tuple[int, ...], accuracy: Float[np.ndarray, " layer"]) -> list[int]:
    """Among equals, the later layer is taken."""
    best = []
    for run in np.array_split(np.arange(len(layers)), min(_DEPTHS, len(layers))):
        last_first = run[::-1]
        best.append(layers[last_first[accuracy[last_first].argmax()]])
    return best


def _evidence(
    probe: ClosedSetProbe | StatementProbe, states: States, layers: list[int], rows: Tensor
) -> Float[Tensor, "layer item width"]:
    return torch.stack([probe.evidence(states["resid_post", layer])[rows] for layer in layers])
