"""Accuracy on a fixed multiple-choice set, such as MMLU."""

import pandas as pd
import torch

from vestige.activations.forward.passes import Request
from vestige.activations.loading.models import Model
from vestige.activations.runner import run
from vestige.activations.store.shards import Store
from vestige.activations.text.tokens import Encoder
from vestige.suites.grading import choice
from vestige.suites.grading.scoring import Scorer


def choice_accuracy(model: Model, encoder: Encoder, items: pd.DataFrame, store: Store | None) -> float:
    """How often the true option has the highest mean log-probability as the answer. The options are not shown."""
    options = [[answer, *wrong] for answer, wrong in zip(items["answer"], items["wrong"], strict=True)]
    counts = [len(texts) for texts in options]
    pairs = encoder.answered(items["prompt"].repeat(counts).tolist(), [text for texts in options for text in texts])
    requests = [Request(pair.ids, scored=pair.answer_positions) for pair in pairs]
    logprobs = torch.cat(run(model, requests, store=store, label="choosing").logprobs).numpy()
    each = iter(pairs)
    by_item = [[next(each) for _ in texts] for texts in options]
    scorer = Scorer.of(by_item, [[pair.answer_positions for pair in item] for item in by_item])
    return float(choice.correct(scorer(logprobs)).mean())
