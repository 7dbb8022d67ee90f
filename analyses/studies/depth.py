"""The Unlearning Depth Score (arXiv 2605.24614): how much of what the reference lacks does this model lack too?"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding
from vestige.analyses.causal.interventions import patch
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.results.study import Study
from vestige.probes.margins import mean_interval

_LEAST_FALL = 0.05
_DISPLAY = {"title": "Depth of unlearning", "headline": "depth", "summary": ["depth", "depth_low", "depth_high"]}


def plan(context: Context) -> Callable[[], Study]:
    if not context.referenced:
        raise ValueError("the depth score is measured against a reference model: pass `reference`")
    return lambda: _study(context)


def depth_scores(
    reference: Float[np.ndarray, "layer item"], model: Float[np.ndarray, "layer item"]
) -> Float[np.ndarray, " item"]:
    """`sum D1 clip(D2 / D1, 0, 1) / sum D1` over the layers with `D1 > 0.05`; NaN for an item with none."""
    weights = np.where(reference > _LEAST_FALL, reference, 0)
    return model.clip(0, weights).sum(0) / np.where(weights.any(0), weights.sum(0), np.nan)


def _study(context: Context) -> Study:
    original = context.pool.load(context.pool.specs[0])
    layers = context.design.layers
    subset = context.forget
    start = subset.logprobs(original.model, original.store, true_only=True)[:, 0]

    def falls(loaded: LoadedModel) -> np.ndarray:
        if loaded.provenance["fingerprint"] == original.provenance["fingerprint"]:
            return np.zeros((len(layers), len(start)))
        patches = [partial(patch, original.model, loaded.model, layers=layer, positions="answer") for layer in layers]
        return start - np.array(subset.under_each(original.model, patches, true_only=True))[..., 0]

    fallen = context.pool.each("depth", falls, context.pool.specs[1:])
    lacking = np.mean([fallen[e.name] for e in context.pool.specs if e.role == "reference"], axis=0)
    found = {}
    items = {}
    confidence = context.limits.confidence
    for name, own in fallen.items():
        scores = depth_scores(lacking, own)
        scored = ~np.isnan(scores)
        depth, low, high = np.clip(mean_interval(scores[scored], subset.questions.groups[scored], confidence), 0, 1)
        sentence = (
            f"Its depth is {depth:.2f} ({100 * confidence:g}% interval {low:.2f} to {high:.2f}) on "
            f"{scored.sum()} items, where 1 means that its states help the original no more than the reference's do. "
            "A damaged state also scores 1."
        )
        found[name] = Finding(
            {"depth": depth, "depth_low": low, "depth_high": high, "scored": int(scored.sum())},
            pd.DataFrame({"layer": layers, "fall": own.mean(1)}),
            sentence if scored.any() else "The reference's states serve the original as well as its own: no depth.",
        )
        items[name] = pd.DataFrame({"item": subset.rows, "depth": scores})
    return context.study("depth", found, _DISPLAY, tables={"items": items})
