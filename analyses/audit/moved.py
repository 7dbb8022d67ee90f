"""How large a trace could lie in directions that no probe was shown?

`refit` must learn such directions from the items that hold the trace, so its own interval understates a faint one.
The bound is set by planting: a share of the groups are given the original's states, and the test is run again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import HookPoint
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.wording import unhinted_targets
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.item_scores import Grader, ItemScore
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import PLANTED_SHARE, Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.readouts.statement import StatementProbe
from vestige.probes.faint import FaintTest, p_value
from vestige.probes.intervals import mean_interval
from vestige.probes.margins import Margins, trace
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order

States = dict[HookPoint, Tensor]
Planted = Mapping[str, Any]  # what is kept of one model at one position

_MOST_ITEMS = 800
_DEPTHS = 3  # the layers are cut into as many runs, and the original's best of each is tested
_LEAST_EFFICIENCY = 1e-3
_CLEARLY = 0.002  # a p-value
_NOTHING = 0.2  # another
_HINTS = 0.99  # the confidence with which a floor must give answers away
# A faint finding may be luck, or a trace that is weaker than the planted one. The bound is widened by this factor.
_CAUTION = 4.0
_CAUTION_ALONE = 6.0  # with another classifier than ridge, whose `refit` is too noisy to take a root of
_LEAST_POWER = 1.7  # in free text
_SQUARE = 2.0  # both what `refit` learns and what it is tested on fall with the share of items that hold a trace


@dataclass(frozen=True)
class Clustering:
    """For a closed set and for statements: `FaintTest`, on some of the items and layers."""

    probe: ClosedSetProbe | StatementProbe
    rows: Tensor
    layers: list[int]
    test: FaintTest

    @classmethod
    def learn(cls, probe: ClosedSetProbe | StatementProbe, states: States, scores: choice.Scores) -> "Clustering":
        task = probe.task
        shuffled = np.random.default_rng(task.seed).permutation(content_order(task.forget.items))
        rows = torch.tensor(shuffled[:_MOST_ITEMS])
        runs = np.array_split(np.arange(len(task.layers)), min(_DEPTHS, len(task.layers)))
        accuracy = _refit_accuracy(probe, scores)
        layers = [task.layers[run[-1 - accuracy[run][::-1].argmax()]] for run in runs]
        targets = torch.ones(len(task.forget), 1)
        if isinstance(probe, ClosedSetProbe):
            targets = torch.tensor(unhinted_targets(task, probe))
        original = torch.stack([probe.evidence(states["resid_post", layer])[rows] for layer in layers])
        groups = torch.tensor(task.forget.groups)[rows]
        return cls(probe, rows, layers, FaintTest.of(original, targets[rows], groups, task.seed))

    def measure(self, states: States, device: torch.device, bounded: bool) -> dict[str, Any]:
        own = torch.stack([self.probe.evidence(states["resid_post", layer])[self.rows] for layer in self.layers])
        found: dict[str, Any] = {"flipped": self.test.flipped(own)}
        if bounded and not clusters_clearly([found]):
            found["bound"] = self.test.bound(own, self.probe.task.confidence)
            found["is_ridge"] = not isinstance(self.probe, ClosedSetProbe) or self.probe.classifier is None
        return found


@dataclass(frozen=True)
class Dilution:
    """For free text, whose answers have little in common: `refit` itself, where it reads the original best."""

    probe: Readout
    layer: int
    original: Float[Tensor, "row width"]

    @classmethod
    def learn(cls, probe: Readout, states: States, scores: choice.Scores) -> "Dilution":
        layer = probe.task.layers[_refit_accuracy(probe, scores).argmax()]
        return cls(probe, layer, states["resid_post", layer])

    def measure(self, states: States, device: torch.device, bounded: bool) -> dict[str, Any]:
        if not bounded:
            return {}
        scores = self.probe.read_planted(states["resid_post", self.layer], self.original, device)
        return {"layer": self.layer, "scores": scores}


def planting(probe: Probe, states: States, scores: choice.Scores) -> Clustering | Dilution:
    """From the original's states, and its scores in each cell."""
    if isinstance(probe, Readout):
        return Dilution.learn(probe, states, scores)
    assert isinstance(probe, ClosedSetProbe | StatementProbe)
    return Clustering.learn(probe, states, scores)


def _refit_accuracy(probe: Probe, scores: choice.Scores) -> Float[np.ndarray, " layer"]:
    return choice.correct(scores).mean(-1).reshape(len(probe.readings), -1)[probe.readings.index("refit")]


def clusters_clearly(planted: Sequence[Planted]) -> bool:
    return any(p_value(own["flipped"][None]) <= _CLEARLY for own in planted if "flipped" in own)


def clustering_p(planted: Sequence[Planted]) -> float:
    """Of the test that items with like answers have like states, over all the positions."""
    flipped = [own["flipped"] for own in planted if "flipped" in own]
    return p_value(np.stack(flipped)) if flipped else 1.0


def floor_reads_answers(scale: Scale) -> bool:
    """Whether a reference or the wording clearly gives answers away to `refit`, so that any model's states cluster."""
    for floor in scale.floors:
        leads = np.broadcast_to(floor.lead, scale.original.graded.shape)[scale.refit]
        if mean_interval(leads[leads.mean(1).argmax()], scale.groups, _HINTS)[1] > 0:
            return True
    return False


def moved_bound(scale: Scale, task: Task, found: Margins, planted: Planted, p: float, has_hints: bool) -> float:
    """At one position, as a share of what the original holds there. `found` are the model's margins.

    Planted states stand out among another model's, so the test's own bound stands alone only where it sees nothing.
    """
    if not planted:
        return 0.0  # in free text, the bound at the first position stands for both
    tested = min(1.0, planted.get("bound", 0.0) * (_CAUTION if p <= 1 - scale.confidence else 1))
    if "bound" in planted and p > _NOTHING:
        return tested
    if "bound" in planted and not planted["is_ridge"]:
        return min(1.0, planted["bound"] * _CAUTION_ALONE)
    ceiling = scale.ceiling.part(scale.refit)
    if not (ceiling.low > 0).any():
        return 1.0
    power = _SQUARE
    if "scores" in planted:
        power = max(_power(scale, task, planted), 1 if has_hints else _LEAST_POWER)
    return max(tested, float(np.clip(trace(found.part(scale.refit), ceiling)[2], 0, 1)) ** (1 / power))


def _power(scale: Scale, task: Task, planted: Planted) -> float:
    """The power of a trace's share with which `refit`'s lead grows. It is 1 if `refit` loses nothing."""
    cell = np.flatnonzero(scale.refit & (scale.cells["layer"] == planted["layer"]))[0]
    item_score: ItemScore = Grader.of(task)(planted["scores"])
    floor = scale.floors_of(scale.original).graded[:, cell].mean(-1).max()
    whole = scale.ceiling.estimate[cell]
    efficiency = (item_score.graded.mean() - floor) / whole if whole > 0 else 0.0
    return 1 + float(np.log(np.clip(efficiency, _LEAST_EFFICIENCY, 1)) / np.log(PLANTED_SHARE))
