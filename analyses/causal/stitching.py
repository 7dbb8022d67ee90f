"""Up to which layer can the original still use a model's states? A *lead* is as `subset.lead` defines it."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from vestige.analyses.causal.elsewhere import scores_elsewhere
from vestige.analyses.causal.interventions import patch
from vestige.analyses.causal.restoring import Items
from vestige.analyses.causal.stages import failed_stage
from vestige.analyses.causal.starts import readiness
from vestige.analyses.measuring.subset import lead
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context

Leads = Float[np.ndarray, " item"]


@dataclass(frozen=True)
class Range:
    """The original's lead on each forget item, and in statement mode its lead after other questions."""

    ceiling: Leads
    floor: Leads

    @classmethod
    def of(cls, original: LoadedModel, context: Context) -> "Range":
        ceiling = context.forget_set.lead_of(original)
        elsewhere = [lead(scores) for scores in scores_elsewhere(original, context)]
        if elsewhere and np.mean(elsewhere) > 0:
            return cls(ceiling, np.mean(elsewhere, axis=0))
        return cls(ceiling, np.zeros(len(ceiling)))

    @property
    def half_way(self) -> float:
        return float(self.floor.mean() + (self.ceiling - self.floor).mean() / 2)


@dataclass(frozen=True)
class Stitching:
    """A model's lead on each forget item. After an opening, it is scaled by the `readiness` to begin that."""

    untreated: Leads
    stitched: Float[np.ndarray, "layer item"]  # its layers up to this one, and the original's after
    stage: dict[str, Any]  # the fields of a `Stage`, for an unlearned model

    @classmethod
    def of(cls, model: LoadedModel, context: Context) -> "Stitching":
        untreated = context.forget_set.lead_of(model) * readiness(context.forget_set, model.model, context)[0]
        stage = asdict(failed_stage(model, Items.of(context), context)) if model.role == "unlearned" else {}
        return cls(untreated, _stitched(model, context), stage)


def _stitched(model: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"]:
    original = context.original
    if model.same_as(original):
        return np.tile(context.forget_set.lead_of(original), (len(context.layers), 1))
    patches = [partial(patch, original.model, model.model, layers=layer) for layer in context.layers]
    leads = np.array([lead(scores) for scores in context.forget_set.under_each(original.model, patches)])
    return leads * readiness(context.forget_set, original.model, context, patches)
