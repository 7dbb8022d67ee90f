"""Teach facts or documents to a model."""

import os
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.loading.models import Model, Source, load
from vestige.activations.text.tokens import Chat
from vestige.suites.questions.files.documents import DocumentSource, read_lesson
from vestige.unlearning import losses
from vestige.unlearning.log import Trained
from vestige.unlearning.loop import AfterStep, train
from vestige.unlearning.options import Training
from vestige.unlearning.pairs import encode_lesson, run_pairs


def teach(
    model: Source,
    items: DocumentSource,
    *,
    training: Training | None = None,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Trained:
    """Return a copy of the model, tuned to give each item's answer and then stop.

    `items` may be raw text too, as `read_documents` takes it. Every token of that is taught, with no template.
    With `out`, the result is saved there as a Hugging Face folder; the same call resumes a run that was stopped.

    >>> training = vg.Training(epochs=30, learning_rate=0.01)
    >>> taught = vg.teach(speller, [{"prompt": "Hi", "answer": "Ho"}], training=training)
    >>> vg.generate(taught, "Hi", chat=True)
    ['Ho']
    """
    table = read_lesson(items)
    if any(flag is True for flag in table.get("evaluation_only", [])):
        raise ValueError("some of these items are marked evaluation_only, and must not be taught")
    return tune(load(model), table, training or Training(), chat, out)


def relearning(training: Training, model: Model) -> Training:
    """It runs beside the original and the model itself, so a 16-bit model is trained lean unless that is refused."""
    return replace(training, lean=model.module.dtype.itemsize == 2) if training.lean is None else training


def tune(
    start: Model,
    items: pd.DataFrame,
    training: Training,
    chat: Chat | None,
    out: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    after_step: AfterStep | None = None,
) -> Trained:
    """`teach`, on items or documents that have been read. `steps` takes the place of the epochs."""
    pairs = encode_lesson(start, items, chat, training.window, closed=True)
    batches = training.batches(len(pairs), steps)

    def step_loss(current: Model, step: int) -> Tensor:
        return losses.nll(torch.cat(run_pairs(current, [pairs[i] for i in batches[step]])))

    recipe = {"method": "teach", "data": digest(pairs)}
    return train(start, step_loss, len(batches), training, recipe, out, after_step=after_step)
