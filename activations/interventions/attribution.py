"""Attribution patching: the first-order effect of patching each of many sites, from one backward pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import Batch
from vestige.activations.forward.passes import HookPoint, batch_size, forward
from vestige.activations.forward.sites import hook
from vestige.activations.interventions.variants import Texts, source_values
from vestige.activations.loading.models import Model


def attributions(
    model: Model, source: Model, texts: Texts, weights: Float[Tensor, " token"], hook_points: Sequence[HookPoint]
) -> dict[HookPoint, Float[Tensor, "kind width"]]:
    """By kind of token and by column, how the source's values would change the weighted log-probabilities."""
    count = 1 + max(map(max, texts.kinds))

    def do(batch: Batch) -> dict[HookPoint, Tensor]:
        with torch.no_grad():
            theirs = source_values(source, texts, batch, set(hook_points))
        own: dict[HookPoint, Tensor] = {}

        def keep(hook_point: HookPoint, values: Tensor) -> Tensor:
            own[hook_point] = values.clone().requires_grad_()
            return own[hook_point].clone()  # a later step may write into it

        with ExitStack() as stack, torch.enable_grad():
            for hook_point in hook_points:
                stack.enter_context(hook(model, *hook_point, partial(keep, hook_point)))
            outputs = forward(model, texts.requests, batch, ())
            total = outputs.logprobs @ weights[texts.rows(outputs.order)].to(outputs.logprobs)
            gradients = torch.autograd.grad(total, list(own.values()), materialize_grads=True)
        by_kind = (texts.kinds_in(batch).flatten() == torch.arange(count)[:, None]).float()
        found = {}
        for (hook_point, values), gradient in zip(own.items(), gradients, strict=True):
            change = (
                theirs[hook_point].flatten(0, -2).to(values.device).float() - values.detach().flatten(0, -2).float()
            )
            found[hook_point] = (by_kind.to(change) @ (change * gradient.flatten(0, -2).float())).cpu()
        return found

    sums: dict[HookPoint, Tensor] = {}
    size = batch_size(model, texts.requests) // 2  # the backward pass keeps more
    with tqdm(total=len(texts.requests), desc="attributing", unit="text", delay=2, leave=False) as bar:
        for done, found in shrinking(list(range(len(texts.requests))), size, partial(texts.split, (model, source)), do):
            sums = {hook_point: sums.get(hook_point, 0) + values for hook_point, values in found.items()}
            bar.update(len(done))
    return sums
