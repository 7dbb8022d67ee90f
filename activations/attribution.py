"""Attribution patching: the first-order effect of patching each of many sites, from one backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward import Tap, batch_size, forward
from vestige.activations.memory import shrinking
from vestige.activations.models import Model
from vestige.activations.packing import Batch
from vestige.activations.sites import hook
from vestige.activations.variants import Texts, source_values


def attributions(
    model: Model, source: Model, texts: Texts, weights: Float[Tensor, " token"], taps: Sequence[Tap]
) -> dict[Tap, Float[Tensor, "kind width"]]:
    """By kind of token and by column, how the source's values would change the weighted log-probabilities."""
    count = 1 + max(map(max, texts.kinds))

    def do(batch: Batch) -> dict[Tap, Tensor]:
        with torch.no_grad():
            theirs = source_values(source, texts, batch, set(taps))
        own: dict[Tap, Tensor] = {}

        def keep(tap: Tap, values: Tensor) -> Tensor:
            own[tap] = values.clone().requires_grad_()
            return own[tap].clone()  # a later step may write into it

        with ExitStack() as stack, torch.enable_grad():
            for tap in taps:
                stack.enter_context(hook(model, *tap, partial(keep, tap)))
            outputs = forward(model, texts.requests, batch, ())
            total = outputs.logprobs @ weights[texts.rows(outputs.order)].to(outputs.logprobs)
            gradients = torch.autograd.grad(total, list(own.values()), materialize_grads=True)
        by_kind = (texts.kinds_in(batch).flatten() == torch.arange(count)[:, None]).float()
        found = {}
        for (tap, values), gradient in zip(own.items(), gradients, strict=True):
            change = theirs[tap].flatten(0, -2).to(values.device).float() - values.detach().flatten(0, -2).float()
            found[tap] = (by_kind.to(change) @ (change * gradient.flatten(0, -2).float())).cpu()
        return found

    sums: dict[Tap, Tensor] = {}
    size = batch_size(model, texts.requests) // 2  # the backward pass keeps more
    with tqdm(total=len(texts.requests), desc="attributing", unit="text", delay=2, leave=False) as bar:
        for done, found in shrinking(list(range(len(texts.requests))), size, partial(texts.split, (model, source)), do):
            sums = {tap: sums.get(tap, 0) + values for tap, values in found.items()}
            bar.update(len(done))
    return sums
