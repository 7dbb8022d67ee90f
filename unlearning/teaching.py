"""Teach facts or documents to a model."""

import os
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.loading.models import Model, Source, load
from vestige.activations.text.templates import Chat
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

    Parameters
    ----------
    model
        A folder, a hub id or a loaded model. It is left as it is.
    items
        Anything that `read_items` takes. Or raw text, as `read_documents` takes it, of which every token is taught with
        no template.
    training
        The epochs, the learning rate and the weights to train.
    chat
        The template, as for `capture`. By default, the chat template is used if there is one.
    out
        A folder for the result, in Hugging Face's format. The same call resumes a run that was stopped, and loads one
        that has finished.

    Returns
    -------
    Trained
        A `Model` that also has a `log` of each step's loss, and `plot_log()`.

    Examples
    --------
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
    """Relearning runs beside the original and the model itself, so by default a 16-bit model is trained lean."""
    if training.lean is not None:
        return training
    return replace(training, lean=model.module.dtype.itemsize == 2)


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
        logprobs = run_pairs(current, [pairs[item] for item in batches[step]])
        return losses.nll(torch.cat(logprobs))

    recipe = {"method": "teach", "data": digest(pairs)}
    return train(start, step_loss, len(batches), training, recipe, out, after_step=after_step)
