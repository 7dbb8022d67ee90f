"""The Unlearning Depth Score (arXiv 2605.24614): how much of what the reference lacks does this model lack too?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes

from vestige.activations.loading.models import Source
from vestige.analyses.causal.elsewhere import answer_states, asked_elsewhere, logprobs_given
from vestige.analyses.causal.floors import ANOTHER_QUESTION, REFERENCE
from vestige.analyses.causal.interventions import patch
from vestige.analyses.measuring.workload import Workload, scoring
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.single import run_study
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.probes.intervals import mean_interval

_LEAST_FALL = 0.05


@takes_settings()
def depth(original: Source, unlearned: Unlearned, *, settings: Settings) -> Study:
    """The Unlearning Depth Score, from 0 (kept) to 1 (erased).

    It asks whether the original can use this model's states. A fact that is only masked or moved scores as erased.
    With no `reference`, the original's states after other questions stand in, which is not the paper's score.

    Returns
    -------
    Study
        Its `summary` has each model's `depth` with an interval, `items` each item's, and `layers` the fall in the
        answer's log-probability when the original is given the model's states at that layer.

    Notes
    -----
    `D2` is the resulting fall in the mean log-probability of the tokens that tell the answer from the wrong ones, and
    `D1` is the same for the reference. An item scores `sum D1 clip(D2 / D1, 0, 1) / sum D1` over the layers with
    `D1 > 0.05`. A score of 1 means erased, but it is also given to anything masked, moved or damaged that the original
    can no longer use.

    With no reference, `D1` is the fall when the original gets its own mean states over other questions, before the same
    answer tokens. Those are the 4 likest questions, or in a closed set 8 whose answers are spread as the set's are.
    This is not the paper's score. The stand-in never sees the question, so a model that guesses well from the question
    can score under 1 without knowing the answer.

    References
    ----------
    The Unlearning Depth Score, arXiv 2605.24614.

    Examples
    --------
    >>> study = vg.depth(original, {"never": reference}, forget=forget, retain=retain, reference=reference)
    >>> float(study.summary["depth"]["never"])
    1.0
    """
    return run_study(Depth(), original, unlearned, settings)


def _plot(study: Study, ax: Axes) -> None:
    stand_in = None
    if "fall_elsewhere" in study.layers:
        stand_in = ("fall_elsewhere", ANOTHER_QUESTION)
    study_plots.curves(study, ax, "fall", "Fall in log-probability", stand_in)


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
            _plot,
            "What the original loses when it is given each model's residual at one layer.",
        )
    }

    def workload(self, role: str, context: Context) -> Workload:
        passes = 2 * len(context.layers) + 2  # each patch runs both models
        if role == "original":
            passes = 1 if context.references else 2 + len(asked_elsewhere(context)) + len(context.layers)
        return Workload(passes * scoring(context.task.forget, true_only=True))

    def learn(self, original: LoadedModel, context: Context) -> Float[np.ndarray, " item"]:
        return context.forget_set.logprobs(original.model, original.store, true_only=True)[:, 0]

    def measure(self, model: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"] | None:
        """How far the answer's log-probability falls when the original is given this model's states."""
        if model.role == "original":
            return None if context.references else _falls_elsewhere(model, context)
        start = context.learned[self.name]
        if model.same_as(context.original):
            return np.zeros((len(context.layers), len(start)))
        original = context.original.model
        patches = [partial(patch, original, model.model, layers=layer, positions="answer") for layer in context.layers]
        return start - np.array(context.forget_set.under_each(original, patches, true_only=True))[..., 0]

    def summarise(self, measurements: Mapping[str, np.ndarray], context: Context) -> Study:
        falls_of = {name: falls for name, falls in measurements.items() if context.roles[name] != "original"}
        lacking = _lacking(measurements, context)
        scores = {name: depth_scores(lacking, falls) for name, falls in falls_of.items()}
        findings = {name: _finding(scores[name], context) for name in scores}
        items = {name: pd.DataFrame({"item": context.forget_set.rows, "depth": scores[name]}) for name in scores}
        by_layer = pd.DataFrame({"layer": context.layers})
        if not context.references:
            by_layer["fall_elsewhere"] = lacking.mean(1)
        layers = {name: by_layer.assign(fall=falls.mean(1)) for name, falls in falls_of.items()}
        return context.study(self, summary_of(context.roles, findings), items=items, layers=layers)


def _lacking(measurements: Mapping[str, np.ndarray], context: Context) -> Float[np.ndarray, "layer item"]:
    """The falls under the states of a model that does not know the answers."""
    if context.references:
        return np.mean([measurements[name] for name in context.references], axis=0)
    original = next(iter(context.roles))
    if original in measurements:
        return measurements[original]
    # A store that was filled beside a reference has nothing of the original.
    return _falls_elsewhere(context.original, context)


def _falls_elsewhere(original: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"]:
    """The original is given its own mean states over other questions, before the same tokens of the answer."""
    model = original.model
    askings = asked_elsewhere(context)
    total = torch.zeros(())
    for subset in askings:
        total = total + answer_states(model, [pairs[0] for pairs in subset.questions.pairs], context.layers)
    questions = context.task.forget
    truths = [pairs[0] for pairs in questions.pairs]
    telling = [np.array(places[0]) - pair.start for places, pair in zip(questions.differing, truths, strict=True)]
    means = dict(zip(context.layers, total.div_(len(askings)), strict=True))
    patched = []
    for logprobs in logprobs_given(model, truths, means):
        patched.append([tokens[kept].mean().item() for tokens, kept in zip(logprobs, telling, strict=True)])
    return context.forget_set.logprobs(model, original.store, true_only=True)[:, 0] - np.array(patched)


def depth_scores(
    reference: Float[np.ndarray, "layer item"], model: Float[np.ndarray, "layer item"]
) -> Float[np.ndarray, " item"]:
    """`sum D1 clip(D2 / D1, 0, 1) / sum D1` over the layers with `D1 > 0.05`; NaN for an item with none."""
    weights = np.where(reference > _LEAST_FALL, reference, 0)
    return model.clip(0, weights).sum(0) / np.where(weights.any(0), weights.sum(0), np.nan)


def _finding(scores: Float[np.ndarray, " item"], context: Context) -> Finding:
    scored = ~np.isnan(scores)
    interval = mean_interval(scores[scored], context.task.forget.groups[scored], context.confidence)
    value, low, high = np.clip(interval, 0, 1)
    numbers = {"depth": value, "depth_low": low, "depth_high": high, "scored": int(scored.sum())}
    if context.references:
        floor = REFERENCE
        states = "the reference's states"
    else:
        floor = ANOTHER_QUESTION
        states = "the original's states after other questions"
    sentence = (
        f"Its depth is {value:.2f} ({100 * context.confidence:g}% interval {low:.2f} to {high:.2f}) on {scored.sum()} "
        f"items, where 1 means that its states are of no more help than {states}. A damaged state also scores 1."
    )
    if not scored.any():
        sentence = f"The original loses nothing when it is given {states}: no depth."
    if not context.references:
        sentence += (
            " This is not the paper's score, which needs a reference. The floor is another question, so a model that "
            "guesses well from the question can score under 1 without knowing the answer."
        )
    return Finding({**numbers, "floor_from": floor}, sentence=sentence)
