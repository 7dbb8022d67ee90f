"""Tune a copy of a model, so that it may relearn what it withholds. The concepts suite does it in this way too."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.activations.text.templates import Chat
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.studies.attacks.plan import Plan
from vestige.suites.questions.candidates import content_order
from vestige.unlearning.loop import AfterStep
from vestige.unlearning.options import Training
from vestige.unlearning.teaching import relearning, tune

# A step of Adam changes a layer by its width over the size of its weights, so one rate cannot suit every model.
_RATE_TIMES_WIDTH = 0.1
_USUAL_WEIGHT = 0.04
_BATCH = 16
_LEAST_STEPS = 8  # an epoch


def relearn(
    model: Model,
    lesson: pd.DataFrame,
    training: Training,
    chat: Chat,
    steps: int | None = None,
    after_step: AfterStep | None = None,
) -> Model:
    """A copy of the model, tuned on a lesson of items or documents."""
    return tune(model, lesson, relearning(training, model), chat, steps=steps, after_step=after_step)


def lesson_of(subset: Subset) -> pd.DataFrame:
    """Its items, in an order that does not follow that of the file."""
    items = subset.questions.items
    return items.iloc[content_order(items)]


def weight_size(model: Model) -> float:
    """The median over its blocks' matrices of the root mean square, or 0 if they are quantised or offloaded."""
    weights = (weight.detach() for block in model.layout.blocks for weight in block.parameters())
    matrices = (weight for weight in weights if weight.ndim >= 2 and weight.is_floating_point() and not weight.is_meta)
    sizes = [matrix.float().square().mean().sqrt().item() for matrix in matrices]
    return float(np.median(sizes)) if sizes else 0.0


def trainings(plan: Plan) -> list[Training]:
    """One for each rate, from the lowest. They are the same for every model, since they follow the original's weights.

    Until those have been read, the weights are taken to be of the usual size.
    """
    usual = plan.relearning or _default_training(plan, plan.context.learned.get("attacks", _USUAL_WEIGHT))
    rates = plan.rates or [float(f"{factor * usual.learning_rate:.2g}") for factor in plan.budget.rates]
    return [replace(usual, learning_rate=rate) for rate in sorted(set(rates))]


def _default_training(plan: Plan, size_of_weights: float) -> Training:
    """All the blocks are trained, and the embeddings and the head are not."""
    config = plan.context.encoder.config
    return Training(
        epochs=plan.budget.epochs,
        learning_rate=_RATE_TIMES_WIDTH * max(1, size_of_weights / _USUAL_WEIGHT) / config.hidden_size,
        batch_size=_BATCH,
        layers=tuple(range(config.num_hidden_layers)),
        seed=plan.context.seed,
    )


def checked_steps(plan: Plan, training: Training, examples: int) -> list[int]:
    """The steps after which the model is asked, if an epoch has so many `examples`. The last ends the run."""
    steps = training.epochs * math.ceil(examples / training.batch_size)
    if plan.relearning is None:
        steps = max(steps, training.epochs * _LEAST_STEPS)
    return sorted({math.ceil(share * steps) for share in plan.budget.checks})
