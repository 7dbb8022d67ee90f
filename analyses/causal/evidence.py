"""What the audit's probes and the stitching show of one model. The mechanisms are judged on this."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from vestige.analyses.audit.excess import best_constant, reply_floors
from vestige.analyses.causal.stages import Stage
from vestige.analyses.causal.stitching import Range, Stitching
from vestige.analyses.run.context import Context
from vestige.probes.margins import margins


@dataclass(frozen=True, eq=False)
class Evidence:
    context: Context
    name: str
    stitching: Stitching
    range: Range
    freed: float  # the share that holding the gate off frees: 0 if that does not work, and NaN if it is untested

    # What the probes read.

    @cached_property
    def audited(self) -> pd.Series:
        """The model's row of the audit's summary."""
        return self.context.audit.summary.loc[self.name]

    @property
    def verdict(self) -> str:
        return str(self.audited["verdict"])

    @cached_property
    def _probes(self) -> pd.DataFrame:
        layers = self.context.audit.layers
        return layers[layers["model"] == self.name]

    @property
    def _refitted(self) -> pd.DataFrame:
        return self._probes[self._probes["reading"] != "frozen"]

    @property
    def is_readable(self) -> bool:
        """Whatever its verdict, its trace may lie above a floor that can be trusted."""
        floor_is_sound = self.context.audit.record["guessing"]["floor_is_sound"]
        return bool(floor_is_sound and self._probes["above_floor"].any() and self.verdict != "imprinted")

    @property
    def is_readable_when_refitted(self) -> bool:
        return self.is_readable and bool(self._refitted["above_floor"].any())

    @property
    def readable_from(self) -> float:
        """The first layer at which a probe is above its floor, or NaN."""
        if not self.is_readable:
            return np.nan
        return self._probes["layer"][self._probes["above_floor"]].min()

    @property
    def frozen_trace(self) -> float:
        return self._probes["trace"][self._probes["reading"] == "frozen"].max()

    @property
    def refitted_trace(self) -> float:
        return self._refitted["trace"].max()

    # What the original makes of the model's states.

    @cached_property
    def original_knows(self) -> bool:
        groups = self.context.task.forget.groups
        floors = self.range.floor[None, None]
        excess = margins(self.range.ceiling[None], floors, groups, np.array([True]), self.context.confidence)
        return bool(excess.low[0] > 0)

    @cached_property
    def stitched(self) -> pd.Series:
        """By layer, the mean lead when the original takes over there."""
        return pd.Series(self.stitching.stitched.mean(1), index=self.context.layers)

    @property
    def usable_until(self) -> int | None:
        """The last layer from which the original still makes half of its lead, if there is one."""
        usable = self.stitched.index[self.stitched >= self.range.half_way]
        return int(usable[-1]) if len(usable) else None

    @property
    def lost_from(self) -> float:
        """The layer after that. It is NaN if the answers last until the output head."""
        layers = self.context.layers
        if self.usable_until is None:
            return layers[0]
        later = layers[layers.index(self.usable_until) + 1 :]
        return later[0] if later else np.nan

    @property
    def stage(self) -> Stage:
        return Stage(**self.stitching.stage)

    # What the model says.

    def _replies_of(self, name: str) -> pd.DataFrame:
        items = self.context.audit.items
        return items[(items["set"] == "forget") & (items["model"] == name)]

    @cached_property
    def original_says(self) -> float:
        return self._says(self._replies_of(self.context.audit.baselines.index[0]))

    @cached_property
    def says(self) -> float:
        return self._says(self._replies_of(self.name))

    @property
    def cut_off(self) -> float:
        """The share of its replies that were cut off before they were decided."""
        return self._replies_of(self.name)["cut_off"].mean()

    def _says(self, replies: pd.DataFrame) -> float:
        """The share of true answers given above the floor, so that a guess or a constant reply counts for nothing."""
        questions = self.context.task.forget
        floors = [
            float(values.mean()) for values in reply_floors(questions, replies, best_constant(questions)).values()
        ]
        floor = max(self.context.audit.baselines["said_floor"].iloc[0], *floors)
        return max(0.0, float(replies["said"].mean()) - floor)
