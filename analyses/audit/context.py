"""The models and items of one audit, which its further analyses share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Unpack

import pandas as pd

from vestige.activations.models import Source
from vestige.analyses.audit import findings as evidence
from vestige.analyses.audit.measuring import Measured, Probe, measure_audit
from vestige.analyses.audit.options import Running
from vestige.analyses.audit.subset import Subset
from vestige.analyses.audit.tabulate import tabulate
from vestige.analyses.audit.verdicts import Thresholds
from vestige.analyses.items.design import Design, check_sets, make_design, with_enough_groups
from vestige.analyses.models import cluster
from vestige.analyses.models.pool import ModelPool, stacked
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import design_record
from vestige.analyses.results.study import Study
from vestige.probes.margins import min_groups
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource


@dataclass(frozen=True)
class Context:
    """The probes are run when an analysis first needs them, and only once."""

    pool: ModelPool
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
    ) -> "Context":
        if ray is not None:
            cluster.library()
        limits = thresholds or Thresholds()
        asked = read_items(forget)
        kept = read_items(retain)
        least = min_groups(limits.confidence)
        asked, forget_notes = with_enough_groups(asked, "forget", least)
        kept, retain_notes = with_enough_groups(kept, "retain", 2)
        pool = ModelPool.set_up(original, unlearned, [*asked["prompt"], *kept["prompt"]], **running)
        design = make_design(
            asked,
            kept,
            pool.encoder,
            mode=mode,
            layers=layers,
            max_new_tokens=max_new_tokens,
            notes=forget_notes + retain_notes + check_sets(asked, kept, least),
            seed=pool.seed,
            confidence=limits.confidence,
        )
        return cls(pool, design, limits, ray)

    @cached_property
    def probe(self) -> Probe:
        return ClosedSetProbe(self.design) if self.design.closed else Readout(self.design)

    @cached_property
    def measured(self) -> list[Measured]:
        return measure_audit(self.pool, self.design, self.probe, self.ray)

    @cached_property
    def audit(self) -> Audit:
        return tabulate(self.measured, self.design, self.probe, self.limits)

    @cached_property
    def forget(self) -> Subset:
        return Subset.of(self.design)[0]

    @cached_property
    def retain(self) -> Subset:
        return Subset.of(self.design)[1]

    @property
    def referenced(self) -> bool:
        return any(spec.role == "reference" for spec in self.pool.specs)

    def readable(self, name: str) -> bool:
        """Whether a model's trace lies above a floor that can be trusted, whatever its verdict."""
        return bool(self.audit.record["guessing"]["floor_is_sound"] and self.audit.summary["trace_low"][name] > 0)

    def study(
        self,
        name: str,
        found: Mapping[str, evidence.Finding],
        display: dict[str, Any],
        *,
        tables: Mapping[str, Mapping[str, pd.DataFrame]] | None = None,
        notes: Sequence[str] = (),
        **options: Any,
    ) -> Study:
        """A study whose `layers` are the tables in `found`. `tables` holds any others, by name and then by model."""
        provenance = {e.name: self.pool.seen[e.name] for e in self.pool.specs if e.name not in self.pool.failed}
        record = design_record(provenance, self.design, **options)
        record |= {"display": display, "notes": [*record["notes"], *notes]}
        summary = evidence.summarise({n: r for n, r in evidence.roles(provenance).items() if n in found}, found)
        breakdown, items, links = (stacked((tables or {}).get(t, {})) for t in ("breakdown", "items", "links"))
        return Study(name, summary, breakdown, items, evidence.table(found), links, record)
