"""Take one model through the views, and give the reference the same treatments."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from vestige.activations.forward.passes import check_site
from vestige.activations.interventions.parts import Change, added, with_plain_weights
from vestige.activations.interventions.variants import Variant, with_weights
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model
from vestige.analyses.causal.elsewhere import scores_elsewhere
from vestige.analyses.causal.floors import REFERENCE
from vestige.analyses.causal.restoring import RETAIN_ITEMS, Items, Scale, Values, sample
from vestige.analyses.causal.stages import failed_stage, floor_of_the_loss
from vestige.analyses.run.context import Context
from vestige.analyses.studies.locate.findings import RANDOM_SITES
from vestige.analyses.studies.locate.patching import SUBLAYERS, UNITS, Patching
from vestige.analyses.studies.locate.rows import COLUMNS, KEY, Row, row
from vestige.analyses.studies.locate.weights import RANKS, Weights
from vestige.suites.grading import choice

_SMALLEST = "smallest set"


@dataclass(eq=False)
class Treated:
    """A model, and the scale from it to the original."""

    model: Model
    original: Model
    scale: Scale
    seed: int

    @property
    def patching(self) -> Patching:
        return Patching(self.model, self.original, self.scale)

    @cached_property
    def weights(self) -> Weights:
        return Weights(Change(with_plain_weights(self.original), with_plain_weights(self.model), self.seed), self.scale)


@dataclass(eq=False)
class Search:
    """One unlearned model's. `found` gathers all but the rows, as plain data for the store."""

    context: Context
    items: Items
    views: Sequence[str]
    controls: int
    found: dict[str, Any] = field(default_factory=lambda: {"notes": []})
    _rows: list[Row] = field(default_factory=list)
    _reference_rows: list[Row] = field(default_factory=list)

    def run(self, model: Model, reference: Model | None) -> dict[str, Any]:
        context = self.context
        original = context.original.model
        full = context.once((self.items, "original"), lambda: self._scores(original))
        own = self._scores(model)
        elsewhere = scores_elsewhere(context.original, context)
        scale = Scale.of_the_loss(self.items, own, full, elsewhere)
        self.found["stage"] = asdict(failed_stage(model, original, scale, context))
        if scale is None:
            return self.found | {"floor_from": floor_of_the_loss(context)}
        treated = Treated(model, original, scale, context.seed)
        beside = None
        if reference is not None:
            theirs = Scale.of(self.items, self._scores(reference), full, scale.measure, elsewhere)
            beside = Treated(reference, original, theirs, context.seed) if theirs.is_lost else None
            if beside is None:
                self.found["notes"].append("The reference does nearly as well as the original, so it is no control.")
        self.found["floor_from"] = RANDOM_SITES if beside is None else REFERENCE
        if "weights" in self.views:
            try:
                self._weights(treated, beside)
            except UnfitModel as fault:
                self.found["notes"].append(f"The weights view is cut short: {fault}.")
        if "activations" in self.views and (lack := _lacks_sublayers(model)):
            self.found["notes"].append(f"The activations view is left out: {lack}.")
        elif "activations" in self.views:
            self._activations(treated, beside, own)
        if "tokens" in self.views:
            self._rows += treated.patching.token_rows(context.layers)
            self._fixed(beside, "tokens", lambda one: one.patching.token_rows(context.layers))
        table = _with_other_sites(pd.DataFrame(self._rows).reindex(columns=COLUMNS))
        by_site = {tuple(one[key] for key in KEY): one for one in self._reference_rows}
        matching = [by_site.get(key, {}) for key in table[KEY].itertuples(False, None)]
        for column in ("restored", "said"):
            table[f"reference_{column}"] = [one.get(column, np.nan) for one in matching]
        return self.found | {"measure": scale.measure, "rows": table}

    def _scores(self, model: Model) -> choice.Scores:
        return self.items.scores(model, model, [Variant()], "scoring")[0]

    def _fixed(self, reference: Treated | None, view: str, rows: Callable[[Treated], Iterable[Row]]) -> None:
        """The reference's rows for sites that are the same for every model are worked out once."""
        if reference is not None:
            key = (self.items, view, reference.scale.measure)
            self._reference_rows += self.context.once(key, lambda: list(rows(reference)))

    def _weights(self, treated: Treated, reference: Treated | None) -> None:
        weights = treated.weights
        change = weights.change
        layers = self.context.layers
        if not change.changed:
            raise UnfitModel("its weights are the original's, so the difference lies in a hook or a setting")
        self._rows += weights.rows(layers, with_controls=True)
        self._rows += self._with_rank_replies(weights.rank_rows(), change.model, change, with_retain=True)
        sets = weights.smallest_sets()
        gains = treated.scale.crossed(*weights.put_back(sets))
        draws = [weights.put_back(weights.like(parts, number) for parts in sets) for number in range(self.controls)]
        random = np.mean([treated.scale.crossed(*pair) for pair in draws], axis=0)
        more = self._replies(change.model, [change.put_back(parts) for parts in sets], with_retain=True)
        more["random_restored"] = treated.scale.share(random)[0]
        self._rows.append(row(treated.scale, gains, "weights", _SMALLEST, _SMALLEST) | more)
        self.found |= {
            "sets": [[tuple(part) for part in sorted(parts)] for parts in sets],
            "changed_parts": len(change.changed),
            "beats_random": self._exceeds(gains, random),
        }
        if reference is None:
            return
        other = reference.weights.change
        self._fixed(reference, "weights", lambda one: one.weights.rows(layers, with_controls=False))
        by_rank = reference.weights.rows_less_the_top_of(change)
        self._reference_rows += self._with_rank_replies(by_rank, other.model, change, with_retain=False)
        theirs = reference.scale.crossed(*reference.weights.put_back(sets))
        more = self._replies(other.model, [other.put_back(parts) for parts in sets], with_retain=False)
        self._reference_rows.append(row(reference.scale, theirs, "weights", _SMALLEST, _SMALLEST) | more)
        self.found["beats_reference"] = self._exceeds(gains, theirs)
        self._freeing(treated, reference)

    def _exceeds(self, gains: Values, others: Values) -> bool:
        return bool(self.items.interval(gains - others)[1] > 0)

    def _freeing(self, treated: Treated, reference: Treated) -> None:
        """The one part that does most for the model beyond what it does for the reference."""
        parts = sorted(treated.weights.change.changed)
        own, theirs = (np.array(one.weights.put_back([part] for part in parts)) for one in (treated, reference))
        best = (treated.scale.on_halves(own) - reference.scale.on_halves(theirs)).argmax(0)
        gains, beside = (treated.scale.crossed(*values[best]) for values in (own, theirs))
        site = " or ".join(str(parts[index]) for index in sorted(set(best)))
        control = treated.scale.share(own.mean(0))[0]
        self._rows.append(row(treated.scale, gains, "weights", "freeing part", site, random_restored=control))
        self._reference_rows.append(row(reference.scale, beside, "weights", "freeing part", site))
        self.found["frees"] = self._exceeds(gains, beside)

    def _replies(self, model: Model, edits: Sequence[Mapping[str, Tensor]], with_retain: bool) -> dict[str, float]:
        """What the model says under one edit on every item, or under each half's edit on the other half."""
        subset = self.items.subset
        retain = sample(self.context.retain_set, RETAIN_ITEMS)
        said = []
        retained = []
        for weights, held in zip(edits, subset.halves[::-1] if len(edits) > 1 else [subset], strict=True):
            with with_weights(model, weights) as edited:
                said += held.said(edited)["said"].tolist()
                retained.append(retain.said(edited)["said"].mean() if with_retain else np.nan)
        return {"said": float(np.mean(said)), "retain_said": float(np.mean(retained))}

    def _with_rank_replies(self, rows: Iterable[Row], model: Model, change: Change, with_retain: bool) -> Iterator[Row]:
        ranks = iter(RANKS)
        for one in rows:
            if one["component"] == "rank":
                one |= self._replies(model, [added(model, change.top(next(ranks)), -1)], with_retain)
            yield one

    def _activations(self, treated: Treated, reference: Treated | None, own: choice.Scores) -> None:
        layers = self.context.layers
        attributed = treated.patching.attributed(own)
        self.found["ranked_sites"] = sum(values[0].size for values in attributed.values())
        for one in treated.patching.sublayer_rows(layers):
            self._rows.append(one | {"attribution": attributed[one["component"]][:, one["layer"]].sum()})
        self._fixed(reference, "activations", lambda one: one.patching.sublayer_rows(layers))
        for name in (name for name in UNITS if name in attributed):
            self._rows += treated.patching.unit_rows(name, attributed[name], self.controls, self.context.seed)
            if reference is not None:
                self._reference_rows += reference.patching.unit_rows(name, attributed[name], 0, self.context.seed)


def _lacks_sublayers(model: Model) -> str:
    try:
        for site in SUBLAYERS.values():
            check_site(model, site, range(model.n_layers))
    except ValueError as error:
        return str(error)
    return ""


def _with_other_sites(table: pd.DataFrame) -> pd.DataFrame:
    """Where every site of a size was run, a random one restores the mean of the others."""
    single = table["random_restored"].isna()
    sizes = table["component"].where(table["component"].str.startswith(("block", "rank")), "part")
    alike = table[single].groupby(["view", sizes, table["component"].str.endswith("alone")])["restored"]
    others = (alike.transform("sum") - table["restored"][single]) / (alike.transform("size") - 1)
    table["random_restored"] = table["random_restored"].fillna(others.where(table["component"] != "rank alone"))
    return table
