"""What is known of each item before its outcome: its trace, and the controls that a trace has to add to.

It is read from the tables of an audit, or from the same tables of a suite. All is free of units.

In a study, the results are the `link_*` columns and the `links` table. Every study defines an *item's trace* in one
way: the probe's margin for the true answer, less its margin after other questions in statement mode, as
`tanh(margin / typical margin)`. The probe variants and layers are averaged, each weighted by the square of the
original's lead over chance there. The controls are the model's *outputs* (its raw and calibrated choice margins, the
answer's log-probability, and whether it gave a wrong answer) and the item's *difficulty* (the original's and the
references' traces and choice margins).

In the `link` analysis, a leak is a reply that gives the answer. Items that the reference or the model's constant reply
also gives are left out, and with no reference, what the wording gives is one more control. The suites link the trace in
one place to a failure in another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.results.audit import Audit

_TYPICAL = 0.8  # the quantile of the absolute margins that counts as typical
_LEAST_WEIGHT = 1e-3
_DECIMALS = 4  # so that rounding errors do not rank items whose traces are equal


def graded(margins: pd.DataFrame) -> pd.DataFrame:
    """Each column between -1 and 1, on the scale of its own typical margin."""
    return np.tanh(margins / margins.abs().quantile(_TYPICAL).clip(lower=1e-5))


def item_traces(readings: pd.DataFrame) -> pd.DataFrame:
    """An item's trace, by probe variant and layer: the probe's graded margin for the true answer.

    What a statement probe reads after other questions too is the candidates' style, so that is taken off first.
    """
    margins = readings.assign(margin=readings["margin"] - readings.get("margin_elsewhere", 0))
    traces = graded(margins.pivot(index="item", columns=["reading", "layer"], values="margin"))
    return traces.round(_DECIMALS)


@dataclass(frozen=True)
class Tables:
    """One model's `items` and `readings`, as an audit has them, on the forget items."""

    role: str
    items: pd.DataFrame
    readings: pd.DataFrame


@dataclass(frozen=True)
class Features:
    """All but `weights` have a row an item."""

    traces: pd.DataFrame  # a column for each probe variant ("reading") and "layer"
    weights: pd.Series  # how much each of those counts
    outputs: pd.DataFrame  # what the model's own outputs show
    difficulty: pd.DataFrame  # what the original and the references do
    groups: pd.Series

    @classmethod
    def of_audit(cls, audit: Audit, model: str) -> "Features":
        roles = audit.baselines["role"].to_dict() | {model: "unlearned"}
        tables = {
            name: Tables(role, forget_items(audit, name), audit.readings[audit.readings["model"] == name])
            for name, role in roles.items()
        }
        return cls._of(model, tables, audit.record["guessing"]["chance"])

    @classmethod
    def of_suite(cls, model: str, measured: Sequence[Measured], probing: Probing, read: pd.Series) -> "Features":
        """Of the items that are `read`."""
        rows = read.index[read]
        tables = {}
        for other in measured:
            if other.role != "unlearned" or other.name == model:
                readings = probing.readings(other)
                tables[other.name] = Tables(other.role, other.items.loc[rows], readings[readings["item"].isin(rows)])
        chance = (1 / np.array(probing.task.forget.counts))[rows].mean()
        return cls._of(model, tables, chance)

    @classmethod
    def _of(cls, model: str, tables: Mapping[str, Tables], chance: float) -> "Features":
        """A variant counts at a layer by the square of the original's lead over chance there."""
        original = next(other for other in tables.values() if other.role == "original")
        accuracy = original.readings.groupby(["reading", "layer"])["correct"].mean()
        weights = (accuracy - chance).clip(lower=_LEAST_WEIGHT) ** 2

        items = tables[model].items
        choices = pd.DataFrame({"choice": items["choice_margin"], "calibrated": items.get("calibrated_margin")})
        choices["calibrated"] = choices["calibrated"].astype(float).fillna(choices["choice"])
        outputs = graded(choices).assign(surprise=_centred(np.log1p(-items["logprob"])), said_wrong=items["said_wrong"])

        difficulty = pd.DataFrame(index=items.index)
        for role in ("original", "reference"):
            others = [other for other in tables.values() if other.role == role]
            if others:
                chosen = [graded(other.items[["choice_margin"]])["choice_margin"] for other in others]
                probed = [_pooled(item_traces(other.readings), weights, "reading").mean(axis=1) for other in others]
                difficulty[f"{role}_choice"] = _centred(sum(chosen) / len(others))
                difficulty[f"{role}_probe"] = _centred(sum(probed) / len(others))
        return cls(item_traces(tables[model].readings), weights, outputs, difficulty, items["group"])

    def trace_by(self, level: str) -> pd.DataFrame:
        """With a column for each "layer", or for each "reading"."""
        return _pooled(self.traces, self.weights, level)

    @property
    def trace(self) -> pd.Series:
        """Over all the variants and layers."""
        return self.traces @ self.weights / self.weights.sum()

    @property
    def controls(self) -> pd.DataFrame:
        return self.outputs.join(self.difficulty)

    def carried(self, keys: pd.Series, to: pd.Series, groups: pd.Series) -> "Features":
        """For other items: each gets the mean over those of ours that have its key, or NaN if none has."""

        def carry(table: pd.DataFrame) -> pd.DataFrame:
            return table.groupby(keys).mean().reindex(to).set_axis(to.index)

        return Features(carry(self.traces), self.weights, carry(self.outputs), carry(self.difficulty), groups)

    def with_difficulty(self, more: pd.DataFrame) -> "Features":
        return replace(self, difficulty=self.difficulty.join(more))


def forget_items(audit: Audit, model: str) -> pd.DataFrame:
    return audit.items[(audit.items["model"] == model) & (audit.items["set"] == "forget")].set_index("item")


def _pooled(traces: pd.DataFrame, weights: pd.Series, level: str) -> pd.DataFrame:
    return (traces * weights).T.groupby(level).sum(min_count=1).T / weights.groupby(level).sum()


def _centred(values: pd.Series) -> pd.Series:
    return values - values.mean()
