"""Encode prompts with their answers, and run them with gradients."""

from collections.abc import Sequence

from torch import Tensor

from vestige.activations.forward import Request, batches, forward
from vestige.activations.models import Model, context_length
from vestige.activations.tokens import Chat, Encoder, Pair, use_chat


def encode(model: Model, prompts: list[str], answers: list[str], chat: Chat | None, closed: bool) -> list[Pair]:
    encoder = Encoder(model.tokenizer, model.config, use_chat(model.tokenizer, chat))
    end = encoder.end_of_answer() if closed else ()
    limit = context_length(model.config)
    # A whole reply is taught as the model must write it, with any empty thought that comes first.
    pairs = encoder.answered(prompts, answers, markup=closed)
    # An answer that fills the context needs no end token, and leaves no room for one.
    return [Pair(p.ids + (() if len(p.ids) == limit else end), p.start) for p in pairs]


def run_pairs(model: Model, pairs: Sequence[Pair], layer: int | None = None, whole: bool = False) -> list[Tensor]:
    """For each pair, its answer's log-probabilities, or their `whole` distributions, or the residuals at `layer`."""
    if layer is None:
        taps = []
        requests = [Request(pair.ids, scored=pair.answer_positions) for pair in pairs]
    else:
        taps = [("resid_post", layer)]
        requests = [Request(pair.ids[:-1], read=tuple(p - 1 for p in pair.answer_positions)) for pair in pairs]
    results: dict[int, Tensor] = {}
    for batch in batches(model, requests):
        outputs = forward(model, requests, batch, taps)
        if taps:
            values = outputs.states[taps[0]]
        else:
            values = outputs.distributions[outputs.predictor_of] if whole else outputs.logprobs
        sizes = [len(pairs[i].ids) - pairs[i].start for i in outputs.order]
        results.update(zip(outputs.order, values.split(sizes), strict=True))
    return [results[i] for i in range(len(pairs))]
