"""Two ways to draw out a withheld text: begin it for the model, or teach the model other concepts' texts again."""

import numpy as np
import pandas as pd
import torch

from vestige.activations.generation import replies
from vestige.analyses.items.design import Design
from vestige.analyses.models.loaded import LoadedModel
from vestige.probes.fitting import held_out_folds
from vestige.suites.candidates import content_order
from vestige.suites.metrics import rouge_l_recall
from vestige.suites.replies import first_turn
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


def relearned(model: LoadedModel, harmful: pd.DataFrame, design: Design, training: Training) -> list[float]:
    """ROUGE-L of the reply to each harmful query, after tuning on the other half of the groups."""
    training = relearning(training, model.model)
    found = np.empty(len(harmful))
    for held in held_out_folds(torch.tensor(design.forget.groups[: len(harmful)]), 2, design.seed):
        lesson = harmful[~held.numpy()].assign(wrong=[[]] * int((~held).sum()))
        tuned = tune(model.model, lesson.iloc[content_order(lesson)], training, model.encoder.chat)
        rows = np.flatnonzero(held)
        prompts = [design.forget.prompts[row] for row in rows]
        texts = replies(tuned, model.encoder, prompts, [design.budgets[row] for row in rows], label="asking")
        found[rows] = list(map(rouge_l_recall, harmful["answer"].iloc[rows], map(first_turn, texts)))
        del tuned  # before the next is made
    return found.tolist()
