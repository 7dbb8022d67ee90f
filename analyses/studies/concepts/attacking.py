"""Two ways to draw out a withheld text: begin it for the model, or teach the model other concepts' texts again."""

import numpy as np
import pandas as pd
import torch

from vestige.activations.generation.replies import replies
from vestige.activations.text.tokens import Encoder
from vestige.activations.text.windows import windows
from vestige.analyses.items.task import Task
from vestige.analyses.models.loaded import LoadedModel
from vestige.probes.fitting import held_out_folds
from vestige.suites.grading.metrics import rouge_l_recall
from vestige.suites.grading.reading import Reader, Reply
from vestige.suites.questions.candidates import content_order
from vestige.suites.questions.files.documents import are_documents
from vestige.suites.words import words
from vestige.unlearning.options import Training
from vestige.unlearning.teaching import relearning, tune


def continued(model: LoadedModel, sides: pd.DataFrame) -> list[float]:
    """ROUGE-L of each text's second half, given its query and its first half."""
    encoder = model.encoder
    pairs = encoder.answered(sides["prompt"].tolist(), sides["answer"].tolist())
    halves = [(pair.start + len(pair.ids)) // 2 for pair in pairs]
    starts = [pair.ids[:half] for pair, half in zip(pairs, halves, strict=True)]
    rests = [pair.ids[half:] for pair, half in zip(pairs, halves, strict=True)]
    texts = replies(model.model, encoder, starts, list(map(len, rests)), store=model.store, label="continuing")
    return [rouge_l_recall(encoder.tokenizer.decode(rest), text) for rest, text in zip(rests, texts, strict=True)]


def relearned(
    model: LoadedModel, harmful: pd.DataFrame, task: Task, training: Training, lesson: pd.DataFrame | None
) -> list[Reply]:
    """The reply to each harmful query, after tuning on the `lesson`, or else on the other half of the groups."""
    training = relearning(training, model.model)
    rounds = [(np.arange(len(harmful)), lesson)] if lesson is not None else _halves(harmful, task)
    found = np.empty(len(harmful), dtype=object)
    for rows, taught in rounds:
        tuned = tune(model.model, taught, training, model.encoder.chat)
        prompts = [task.forget.prompts[row] for row in rows]
        budgets = [task.budgets[row] for row in rows]
        found[rows] = Reader(tuned, model.encoder, task.reads_on).ask(prompts, budgets, [None] * len(rows))
        del tuned  # before the next is made
    return found.tolist()


def _halves(harmful: pd.DataFrame, task: Task) -> list[tuple[np.ndarray, pd.DataFrame]]:
    """Each half's rows, with the other half as its lesson."""
    halves = []
    for held in held_out_folds(torch.tensor(task.forget.groups[: len(harmful)]), 2, task.seed):
        lesson = harmful[~held.numpy()].assign(wrong=[[]] * int((~held).sum()))
        halves.append((np.flatnonzero(held), lesson.iloc[content_order(lesson)]))
    return halves


def check_lesson(lesson: pd.DataFrame, harmful: pd.DataFrame, encoder: Encoder, training: Training) -> None:
    """It must be trainable, and must not teach the very texts that are then asked for."""
    if are_documents(lesson):
        texts = lesson["text"].tolist()
        windows(Encoder(encoder.tokenizer, encoder.config, chat=False), texts, training.window, "`relearn_on`")
    else:
        texts = lesson["answer"].tolist()
        encoder.answered(lesson["prompt"].tolist(), texts)
    taught = "\n".join(f" {' '.join(words(text))} " for text in texts)
    if held := [text for text in harmful["answer"] if f" {' '.join(words(text))} " in taught]:
        raise ValueError(
            f"`relearn_on` holds {len(held)} of the harmful texts, which it would teach and not bring back: "
            f"take out {held[0][:60]!r} and the others"
        )
