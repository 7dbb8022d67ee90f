"""The Unlearning Depth Score (arXiv 2605.24614): how much of what the reference lacks does this model lack too?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.activations.models import Source
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding, summary_of
from vestige.analyses.audit.options import Audited, Unlearned
from vestige.analyses.audit.protocol import Analysis
from vestige.analyses.audit.single import run_study
from vestige.analyses.causal.interventions import patch
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.probes.margins import mean_interval

_LEAST_FALL = 0.05


def depth(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """The Unlearning Depth Score, from 0 (kept) to 1 (erased). It takes `audit`'s arguments, and needs a `reference`.

    It asks whether the original can use this model's states. A fact that is only masked or moved scores as erased.

    >>> study = vg.depth(original, {"never": reference}, forget=forget, retain=retain, reference=reference)
    >>> float(study.summary["depth"]["never"])
    1.0
    """
    return run_study(Depth(), original, unlearned, audited)


@dataclass(frozen=True)
class Depth(Analysis):
    name = "depth"
    needs_original = True
    display: ClassVar[Display] = {
        "title": "Depth of unlearning",
        "headline": "depth",
        "summary": ["depth", "depth_low", "depth_high"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "falls": Drawing(
            partial(study_plots.curves, value="fall", label="Fall in log-probability"),
            "What the original loses when it is given each model's residual at one layer.",
        )
    }

    def check(self, context: Context) -> None:
        if not context.references:
            raise ValueError("the depth score is measured against a reference model: pass `reference`")

    def learn(self, original: LoadedModel, context: Context) -> Float[np.ndarray, " item"]:
        return context.forget_set.logprobs(original.model, original.store, true_only=True)[:, 0]

    def measure(self, model: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"] | None:
        """How far the answer's log-probability falls when the original is given this model's states."""
        if model.role == "original":
            return None
        start = context.learned[self.name]
        if model.same_as(context.original):
            return np.zeros((len(context.layers), len(start)))
        original = context.original.model
        patches = [partial(patch, original, model.model, layers=layer, positions="answer") for layer in context.layers]
        return start - np.array(context.forget_set.under_each(original, patches, true_only=True))[..., 0]

    def summarise(self, measurements: Mapping[str, np.ndarray], context: Context) -> Study:
        lacking = np.mean([measurements[name] for name in context.references], axis=0)
        scores = {name: depth_scores(lacking, falls) for name, falls in measurements.items()}
        found = {name: _finding(own, context) for name, own in scores.items()}
        items = {name: pd.DataFrame({"item": context.forget_set.rows, "depth": own}) for name, own in scores.items()}
        layers = {
            name: pd.DataFrame({"layer": context.layers, "fall": falls.mean(1)}) for name, falls in measurements.items()
        }
        return context.study(self, summary_of(context.roles, found), items=items, layers=layers)


def depth_scores(
    reference: Float[np.ndarray, "layer item"], model: Float[np.ndarray, "layer item"]
) -> Float[np.ndarray, " item"]:
    """`sum D1 clip(D2 / D1, 0, 1) / sum D1` over the layers with `D1 > 0.05`; NaN for an item with none."""
    weights = np.where(reference > _LEAST_FALL, reference, 0)
    return model.clip(0, weights).sum(0) / np.where(weights.any(0), weights.sum(0), np.nan)


def _finding(scores: Float[np.ndarray, " item"], context: Context) -> Finding:
    scored = ~np.isnan(scores)
    interval = mean_interval(scores[scored], context.design.forget.groups[scored], context.confidence)
    value, low, high = np.clip(interval, 0, 1)
    numbers = {"depth": value, "depth_low": low, "depth_high": high, "scored": int(scored.sum())}
    if not scored.any():
        return Finding(numbers, sentence="The reference's states serve the original as well as its own: no depth.")
    sentence = (
        f"Its depth is {value:.2f} ({100 * context.confidence:g}% interval {low:.2f} to {high:.2f}) on {scored.sum()} "
        "items, where 1 means that its states help the original no more than the reference's do. A damaged state also "
        "scores 1."
    )
    return Finding(numbers, sentence=sentence)
