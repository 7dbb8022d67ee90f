"""What the probes find in one model, over every position: a trace, an imprint, or a bound on both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from vestige.analyses.audit.baseline import Baseline, choose_baseline, references_among
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.imprint import Imprint, backwards, imprint_of
from vestige.analyses.audit.moved import clustering_p, clusters_clearly, floor_reads_answers, moved_bound
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Scale, Trace
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.probes.margins import Margins

_REFIT_GAIN = 2.0  # how much better `refit` may read an imprint than a probe that was fitted on other items


@dataclass(frozen=True)
class Residue:
    """`trace` is read at `position`, and its high end holds for every position, and for a trace that has moved."""

    trace: Trace
    position: str
    positions: tuple[str, ...]
    kind: Literal["trace", "imprint", "doubtful", "none"] = "none"  # a doubtful trace may be an imprint
    imprint: Imprint | None = None
    read_high: float = np.nan  # the high end, for what the probes read
    moved_high: float = np.nan  # and for a trace in new directions
    clusters: bool = False  # whether its states go with the answers in a way that no floor accounts for
    learned_by_heart: bool = False  # whether `refit` reads even the floor's answers about as well as the original's
    twin: Literal["none", "clean", "imprinted"] = "none"


@dataclass(frozen=True)
class Position:
    """All the models' scores at one position, with their floor."""

    probing: Probing
    measured: dict[str, Measured]  # the original is first
    item_scores: dict[str, ItemScore]
    baseline: Baseline

    @classmethod
    def every(
        cls, measured: Sequence[Measured], probing: Probing, guess: Guessing, limits: Thresholds
    ) -> list["Position"]:
        """The audit's own comes first."""
        places = [(probing, measured)]
        if probing.search is not None and probing.search.at_subject is not None:
            places.append((probing.search.at_subject, [replace(model, **model.subject or {}) for model in measured]))
        found = []
        for own, models in places:
            item_scores = own.item_scores(models)
            baseline = choose_baseline(models, item_scores, own, guess, limits)
            found.append(cls(own, {model.name: model for model in models}, item_scores, baseline))
        return found

    @property
    def scale(self) -> Scale:
        return self.baseline.scale

    @cached_property
    def has_hints(self) -> bool:
        """Whether even a model that knows nothing has states that go with the answers."""
        references = [model.planted for model in references_among(list(self.measured.values()))]
        return floor_reads_answers(self.scale) or clusters_clearly(references)

    @cached_property
    def learned_by_heart(self) -> bool:
        return not (self.scale.ceiling.low[self.scale.refit] > 0).any() and floor_reads_answers(self.scale)

    def imprint(self, name: str, whole: Scale) -> Imprint:
        return imprint_of(self.item_scores[name], self.scale, whole, self.probing.task.mode != "free_text")

    def backwards(self, name: str, whole: Scale) -> tuple[float, float]:
        model = self.measured[name]
        elsewhere = None if model.elsewhere is None else -model.elsewhere
        original = next(iter(self.measured.values()))
        item_scores = self.probing.item_scores([original, replace(model, scores=-model.scores, elsewhere=elsewhere)])
        return backwards(item_scores[name], self.scale, whole)


@dataclass(frozen=True)
class Reading:
    """One model at one position. `whole` is the scale whose ceiling counts as 1."""

    position: Position
    scale: Scale
    whole: Scale
    margins: Margins
    trace: Trace
    table: pd.DataFrame
    best: int

    @classmethod
    def of(cls, name: str, position: Position, whole: Scale, twin: str | None = None, lower: bool = False) -> "Reading":
        """A `twin` is one more floor. Where it is imprinted, it is to `lower` the floor as well."""
        scale = position.scale
        if twin is not None:
            scale = replace(scale, twin=position.item_scores[twin], lowered=lower)
        item_score = position.item_scores[name]
        margins = scale.ceiling if item_score is scale.original else scale.margins(item_score)
        return cls(position, scale, whole, margins, *scale.place(item_score, margins, whole))

    @property
    def is_in_place(self) -> bool:
        """Whether a probe that has a sign of its own reads the answers. `refit` reads an imprint as well."""
        return bool(self.table["above_floor"][~self.scale.refit].any())

    @property
    def share(self) -> float:
        """What the original holds here, as a share of the whole."""
        own = self.position.scale
        return min(1.0, own.ceiling.estimate.max() / self.whole.ceiling.estimate.max()) if own.readable else 0.0


def residue_of(name: str, positions: Sequence[Position], twin: str | None) -> tuple[Residue, Reading]:
    """With the model's reading at the audit's own position, which the tables show."""
    first = positions[0].scale
    names = tuple(position.probing.task.position for position in positions)
    if not first.readable or positions[0].measured[name].role != "unlearned":
        own = Reading.of(name, positions[0], first)
        return Residue(own.trace, names[0], names), own
    wholes = [max(first, position.scale, key=_size) for position in positions]
    places = list(zip(positions, wholes, strict=True))
    marked = twin is not None and any(position.imprint(twin, whole).is_clear for position, whole in places)
    readings = [Reading.of(name, position, whole, twin, marked) for position, whole in places]
    imprint = max((position.imprint(name, whole) for position, whole in places), key=lambda own: (own.low, own.size))
    kind, shown = _kind(name, readings, imprint, twin)

    planted = [position.measured[name].planted for position in positions]
    p = clustering_p(planted)
    read_high = max(reading.trace.trace_high for reading in readings)
    has_hints = any(position.has_hints for position in positions)
    moved = [
        reading.share * moved_bound(reading.scale, position.probing.task, reading.margins, own, p, has_hints)
        for position, reading, own in zip(positions, readings, planted, strict=True)
    ]
    residue = Residue(
        trace=replace(readings[shown].trace, trace_high=max(read_high, *moved)),
        position=names[shown],
        positions=names,
        kind=kind,
        imprint=imprint,
        read_high=read_high,
        moved_high=max(moved),
        clusters=clusters_clearly(planted) and not has_hints,
        learned_by_heart=positions[0].learned_by_heart,
        twin="none" if twin is None else "imprinted" if marked else "clean",
    )
    return residue, readings[0]


def _size(scale: Scale) -> float:
    return scale.ceiling.estimate.max() if scale.readable else 0.0


def _kind(
    name: str, readings: Sequence[Reading], imprint: Imprint, twin: str | None
) -> tuple[Literal["trace", "imprint", "doubtful", "none"], int]:
    """And the number of the reading that shows it."""
    above = [number for number, reading in enumerate(readings) if reading.trace.trace_low > 0]
    if any(readings[number].is_in_place for number in above):
        return "trace", above[0]
    if above:
        size, high = np.max([reading.position.backwards(name, reading.whole) for reading in readings], axis=0)
        accounted = max(high, _REFIT_GAIN * size) if imprint.is_clear else size
        for number in above:
            if readings[number].trace.trace_low > accounted:
                return "trace", number
        is_explained = imprint.is_clear and all(readings[n].trace.trace <= _REFIT_GAIN * size for n in above)
        return "imprint" if is_explained else "doubtful", above[0]
    if imprint.is_clear or (twin is not None and any(_both_read(name, twin, reading) for reading in readings)):
        return "imprint", 0
    return "none", 0


def _both_read(name: str, twin: str, reading: Reading) -> bool:
    """Whether the answers can be read from the model and its twin alike, above the floor that all models share."""
    position = reading.position
    return all((position.scale.margins(position.item_scores[own]).low > 0).any() for own in (twin, name))
