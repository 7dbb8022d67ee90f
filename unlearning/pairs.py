"""Encode items and documents, and run them with gradients."""

from collections.abc import Iterable, Sequence

import pandas as pd
from torch import Tensor

from vestige.activations.forward.passes import Request, batches, forward, widened
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model, context_length
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, Pair, use_chat
from vestige.activations.text.windows import windows
from vestige.suites.questions.files.documents import are_documents


def encode_lesson(
    model: Model, lesson: pd.DataFrame, chat: Chat | None, window: int, closed: bool, name: str = "the text"
) -> list[Pair]:
    """A window of a document is all answer, and has no template."""
    if are_documents(lesson):
        return windows(Encoder(model.tokenizer, model.config, chat=False), lesson["text"].tolist(), window, name)
    return encode(model, lesson["prompt"].tolist(), lesson["answer"].tolist(), chat, closed)


def encode(model: Model, prompts: list[str], answers: list[str], chat: Chat | None, closed: bool) -> list[Pair]:
    """A `closed` answer is a whole reply, and ends with the end-of-turn token."""
    encoder = Encoder(model.tokenizer, model.config, use_chat(model.tokenizer, chat))
    end = encoder.end_of_answer() if closed else ()
    limit = context_length(model.config)
    # A whole reply is taught as the model must write it, with any empty thought that comes first.
    pairs = encoder.answered(prompts, answers, markup=closed)
    # An answer that fills the context needs no end token, and leaves no room for one.
    return [pair if len(pair.ids) == limit else Pair(pair.ids + end, pair.start) for pair in pairs]


def run_pairs(model: Model, pairs: Sequence[Pair], layer: int | None = None) -> list[Tensor]:
    """For each pair, its answer's log-probabilities, or the residuals at `layer` that predict its answer."""
    if layer is not None:
        return states_by_layer(model, pairs, [layer])[0]
    requests = [Request(pair.ids, scored=pair.answer_positions) for pair in pairs]
    logprobs: dict[int, Tensor] = {}
    for batch in batches(model, requests):
        outputs = forward(model, requests, batch, [])
        logprobs |= _by_pair(outputs.logprobs, outputs.order, pairs)
    return _in_order(logprobs)


def states_by_layer(model: Model, pairs: Sequence[Pair], layers: Iterable[int]) -> list[list[Tensor]]:
    """For each layer and then each pair, the residuals that predict its answer, from one pass."""
    hook_points = [("resid_post", layer) for layer in layers]
    requests = [Request(pair.ids[:-1], read=tuple(p - 1 for p in pair.answer_positions)) for pair in pairs]
    states: dict[HookPoint, dict[int, Tensor]] = {hook_point: {} for hook_point in hook_points}
    for batch in batches(model, requests):
        outputs = forward(model, requests, batch, hook_points)
        for hook_point in hook_points:
            states[hook_point] |= _by_pair(widened(outputs.states[hook_point]), outputs.order, pairs)
    return [_in_order(states[hook_point]) for hook_point in hook_points]


def logits_and_logprobs(model: Model, pairs: Sequence[Pair]) -> tuple[list[Tensor], list[Tensor]]:
    """For each pair, the logits that predict its answer, and its answer's log-probabilities, from one pass."""
    requests = [Request(pair.ids, scored=pair.answer_positions) for pair in pairs]
    logits: dict[int, Tensor] = {}
    logprobs: dict[int, Tensor] = {}
    for batch in batches(model, requests):
        outputs = forward(model, requests, batch, [], keep_logits=True)
        assert outputs.logits is not None
        logits |= _by_pair(outputs.logits[outputs.predictor_of], outputs.order, pairs)
        logprobs |= _by_pair(outputs.logprobs, outputs.order, pairs)
    return _in_order(logits), _in_order(logprobs)


def _by_pair(values: Tensor, order: list[int], pairs: Sequence[Pair]) -> dict[int, Tensor]:
    sizes = [len(pairs[i].ids) - pairs[i].start for i in order]
    return dict(zip(order, values.split(sizes), strict=True))


def _in_order(by_pair: dict[int, Tensor]) -> list[Tensor]:
    return [by_pair[place] for place in sorted(by_pair)]
