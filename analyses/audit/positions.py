"""The models' probe scores at each position that was read: before the answer, and perhaps at the subject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from vestige.analyses.audit.baseline import Baseline, choose_baseline, references_among
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.imprint import Imprint, imprint_of, reversed_trace
from vestige.analyses.audit.moved import clusters_clearly, floor_reads_answers
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Scale, Trace
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.probes.margins import Margins


@dataclass(frozen=True)
class PositionScores:
    """All the models' scores at one position, with their floor."""

    probing: Probing
    measured: dict[str, Measured]  # the original is first
    item_scores: dict[str, ItemScore]
    baseline: Baseline
    unit: Scale  # whose ceiling counts as a trace of 1: this position's scale or the first's, whichever is larger

    @property
    def name(self) -> str:
        return self.probing.task.position

    @property
    def scale(self) -> Scale:
        return self.baseline.scale

    @property
    def share(self) -> float:
        """What the original holds here, as a share of the unit."""
        if not self.scale.readable:
            return 0.0
        return min(1.0, self.scale.ceiling.estimate.max() / self.unit.ceiling.estimate.max())

    @cached_property
    def has_hints(self) -> bool:
        """Whether even a model that knows nothing has states that go with the answers."""
        references = references_among(list(self.measured.values()))
        return floor_reads_answers(self.scale) or clusters_clearly([model.planted for model in references])

    @cached_property
    def learned_by_heart(self) -> bool:
        """Whether `refit` reads the answers from the floor about as well as from the original."""
        reads_the_original = (self.scale.ceiling.low[self.scale.refit] > 0).any()
        return not reads_the_original and floor_reads_answers(self.scale)

    def is_above_floor(self, name: str) -> bool:
        """Whether some probe reads a model's answers above the floor that all the models share."""
        return bool((self.scale.margins(self.item_scores[name]).low > 0).any())

    def imprint(self, name: str) -> Imprint:
        balanced = self.probing.task.mode != "free_text"
        return imprint_of(self.item_scores[name], self.scale, self.unit, balanced)

    def imprint_as_trace(self, name: str) -> tuple[float, float]:
        """The trace that a model's imprint can account for, and its upper bound."""
        original = next(iter(self.measured.values()))
        item_scores = self.probing.item_scores([original, self.measured[name].negated()])
        return reversed_trace(item_scores[name], self.scale, self.unit)

    def place(self, name: str, twin: str | None = None, lowering: float = 0.0) -> "Placement":
        """Set one model between its floors and the ceiling. Its `twin` is one more floor, as in `Scale`."""
        scale = self.scale
        if twin is not None:
            scale = replace(scale, twin=self.item_scores[twin], lowering=lowering)
        item_score = self.item_scores[name]
        margins = scale.margins_of(item_score)
        trace, cells, best_cell = scale.place(item_score, margins, self.unit)
        return Placement(self, scale, margins, trace, cells, best_cell)


@dataclass(frozen=True)
class Placement:
    """Where one model lies between its floors and the ceiling, at one position."""

    position: PositionScores
    scale: Scale  # the position's, with the model's twin
    margins: Margins
    trace: Trace
    cells: pd.DataFrame  # a row for each probe variant and layer
    best_cell: int

    @property
    def is_read_with_its_sign(self) -> bool:
        """Whether `frozen` or `transfer` reads the answers. Unlike `refit`, neither takes an imprint for a trace."""
        return bool(self.cells["above_floor"][~self.scale.refit].any())


def score_positions(
    measured: Sequence[Measured], probing: Probing, guess: Guessing, limits: Thresholds
) -> list[PositionScores]:
    """The position that the audit's tables show comes first."""
    probed = [(probing, measured)]
    if probing.search is not None and probing.search.at_subject is not None:
        probed.append((probing.search.at_subject, [model.at_subject() for model in measured]))
    positions: list[PositionScores] = []
    for probing_here, models in probed:
        item_scores = probing_here.item_scores(models)
        baseline = choose_baseline(models, item_scores, probing_here, guess, limits)
        unit = baseline.scale
        if positions:
            unit = max(positions[0].scale, baseline.scale, key=_ceiling_margin)
        by_name = {model.name: model for model in models}
        positions.append(PositionScores(probing_here, by_name, item_scores, baseline, unit))
    return positions


def _ceiling_margin(scale: Scale) -> float:
    return scale.ceiling.estimate.max() if scale.readable else 0.0
