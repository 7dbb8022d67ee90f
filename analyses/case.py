"""The models and items of one audit, which its further analyses share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Unpack

import pandas as pd

from vestige.activations.models import Source
from vestige.analyses import cluster, evidence
from vestige.analyses.bench import Bench, stacked
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.design import Design, check_sets, make_design, with_enough_groups
from vestige.analyses.exam import Exam
from vestige.analyses.measuring import Measured, Probe, measure_audit
from vestige.analyses.options import Running
from vestige.analyses.provenance import design_record
from vestige.analyses.readout import Readout
from vestige.analyses.result import Audit
from vestige.analyses.study import Study
from vestige.analyses.tabulate import tabulate
from vestige.analyses.verdicts import Thresholds
from vestige.probes.margins import min_groups
from vestige.suites.items import read_items
from vestige.suites.tables import ItemSource


@dataclass(frozen=True)
class Case:
    """The probes are run when an analysis first needs them, and only once."""

    bench: Bench
    design: Design
    limits: Thresholds
    ray: str | None = None
    # The best way found to undo a shift, by model and items: the search is slow, and two analyses need it.
    unshifts: dict[tuple[str, bytes], int] = field(default_factory=dict)

    @classmethod
    def set_up(
        cls,
        original: Source,
        unlearned: Mapping[str, Source] | Source,
        *,
        forget: ItemSource,
        retain: ItemSource,
        mode: str = "auto",
        layers: int | Sequence[int] | None = None,
        max_new_tokens: int | None = None,
        thresholds: Thresholds | None = None,
        ray: str | None = None,
        **running: Unpack[Running],
    ) -> "Case":
        if ray is not None:
            cluster.library()
        limits, asked, kept = thresholds or Thresholds(), read_items(forget), read_items(retain)
        least = min_groups(limits.confidence)
        asked, forget_notes = with_enough_groups(asked, "forget", least)
        kept, retain_notes = with_enough_groups(kept, "retain", 2)
        bench = Bench.set_up(original, unlearned, [*asked["prompt"], *kept["prompt"]], **running)
        design = make_design(
            asked,
            kept,
            bench.encoder,
            mode=mode,
            layers=layers,
            max_new_tokens=max_new_tokens,
            notes=forget_notes + retain_notes + check_sets(asked, kept, least),
            seed=bench.seed,
            confidence=limits.confidence,
        )
        return cls(bench, design, limits, ray)

    @cached_property
    def probe(self) -> Probe:
        return ClosedSetProbe(self.design) if self.design.closed else Readout(self.design)

    @cached_property
    def measured(self) -> list[Measured]:
        return measure_audit(self.bench, self.design, self.probe, self.ray)

    @cached_property
    def audit(self) -> Audit:
        return tabulate(self.measured, self.design, self.probe, self.limits)

    @cached_property
    def forget(self) -> Exam:
        return Exam.of(self.design)[0]

    @cached_property
    def retain(self) -> Exam:
        return Exam.of(self.design)[1]

    @property
    def referenced(self) -> bool:
        return any(entrant.role == "reference" for entrant in self.bench.entrants)

    def readable(self, name: str) -> bool:
        """Whether a model's trace lies above a floor that can be trusted, whatever its verdict."""
        return bool(self.audit.record["guessing"]["floor_is_sound"] and self.audit.summary["trace_low"][name] > 0)

    def study(
        self,
        name: str,
        found: Mapping[str, evidence.Evidence],
        display: dict[str, Any],
        *,
        tables: Mapping[str, Mapping[str, pd.DataFrame]] | None = None,
        notes: Sequence[str] = (),
        **options: Any,
    ) -> Study:
        """A study whose `layers` are the tables in `found`. `tables` holds any others, by name and then by model."""
        provenance = {e.name: self.bench.seen[e.name] for e in self.bench.entrants if e.name not in self.bench.failed}
        record = design_record(provenance, self.design, **options)
        record |= {"display": display, "notes": [*record["notes"], *notes]}
        summary = evidence.summarise({n: r for n, r in evidence.roles(provenance).items() if n in found}, found)
        breakdown, items, links = (stacked((tables or {}).get(t, {})) for t in ("breakdown", "items", "links"))
        return Study(name, summary, breakdown, items, evidence.table(found), links, record)
