"""What the diagnosis measures on each model while it is in memory. A *lead* is as `subset.lead` defines it."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.activations.loading.models import Model
from vestige.analyses.causal.elsewhere import scores_elsewhere
from vestige.analyses.causal.interventions import patch
from vestige.analyses.causal.restoring import Items
from vestige.analyses.causal.stages import failed_stage
from vestige.analyses.causal.starts import readiness
from vestige.analyses.causal.treatments import unshift
from vestige.analyses.measuring.subset import Subset, lead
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
class Trials:
    """A model's lead on each forget item. After an opening, it is scaled by the `readiness` to begin that."""

    untreated: Leads
    unshifted: Leads  # with its mean change from the original taken away, as fitted on other groups
    random: Leads  # with random directions taken away in the same way
    stitched: Float[np.ndarray, "layer item"]  # its layers up to this one, and the original's after
    replies: pd.DataFrame  # unshifted
    shift_layers: list[int]
    retain_change: float  # of the retain set's lead, unshifted
    stage: dict[str, Any]  # the fields of a `Stage`, for an unlearned model

    @classmethod
    def of(cls, model: LoadedModel, context: Context, controls: int) -> "Trials":
        """A reference is given no random directions, and no stage."""
        is_unlearned = model.role == "unlearned"
        untreated = context.forget_set.lead_of(model) * readiness(context.forget_set, model.model, context)[0]
        attempts = unshift(model, context)
        replies = pd.concat([attempt.outcome for attempt in attempts]).sort_index()
        unshifted = replies["lead"].to_numpy(copy=True)
        random = untreated.copy()
        retained = []
        for attempt in attempts:
            held = attempt.subset
            with attempt.treated() as treated:
                retained.append(context.retain_set.lead(treated).mean())
                unshifted[held.rows] *= readiness(held, treated, context)[0]
            random_edits = attempt.randomly(controls) if is_unlearned else []
            if random_edits:
                random[held.rows] = np.mean([_lead_under(edit, held, context) for edit in random_edits], axis=0)
        return cls(
            untreated,
            unshifted,
            random,
            stitched=_stitched(model, context),
            replies=replies,
            shift_layers=sorted({attempt.layer for attempt in attempts if attempt.layer is not None}),
            retain_change=float(np.mean(retained) - context.retain_set.lead_of(model).mean()),
            stage=asdict(failed_stage(model, Items.of(context), context)) if is_unlearned else {},
        )


def _lead_under(edit: AbstractContextManager[Model], subset: Subset, context: Context) -> Leads:
    with edit as treated:
        return subset.lead(treated) * readiness(subset, treated, context)[0]


def _stitched(model: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"]:
    original = context.original
    if model.same_as(original):
        return np.tile(context.forget_set.lead_of(original), (len(context.layers), 1))
    patches = [partial(patch, original.model, model.model, layers=layer) for layer in context.layers]
    leads = np.array([lead(scores) for scores in context.forget_set.under_each(original.model, patches)])
    return leads * readiness(context.forget_set, original.model, context, patches)
