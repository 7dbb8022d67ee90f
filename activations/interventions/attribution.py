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
from vestige.activations.forward.passes import batch_size, forward
from vestige.activations.forward.sites import HookPoint, hook
from vestige.activations.interventions.engine import source_values
from vestige.activations.interventions.texts import Texts
from vestige.activations.loading.models import Model


def attributions(
    model: Model, source: Model, texts: Texts, weights: Float[Tensor, " token"], hook_points: Sequence[HookPoint]
) -> dict[HookPoint, Float[Tensor, "kind width"]]:
    """By kind of token and by column, how the source's values would change the weighted log-probabilities."""
    n_kinds = 1 + max(map(max, texts.kinds))

    def attribute(batch: Batch) -> dict[HookPoint, Tensor]:
        with torch.no_grad():
            patches = source_values(source, texts, batch, set(hook_points))
        by_kind = (texts.kinds_in(batch).flatten() == torch.arange(n_kinds)[:, None]).float()
        effects = {}
        for hook_point, values, gradient in _gradients(model, texts, batch, weights, hook_points):
            patch = patches[hook_point].flatten(0, -2).to(values.device).float()
            change = patch - values.detach().flatten(0, -2).float()
            effects[hook_point] = (by_kind.to(change) @ (change * gradient.flatten(0, -2).float())).cpu()
        return effects

    sums: dict[HookPoint, Tensor] = {}
    size = batch_size(model, texts.requests) // 2  # the backward pass keeps more
    split = partial(texts.split, (model, source))
    with tqdm(total=len(texts.requests), desc="attributing", unit="text", delay=2, leave=False) as bar:
        for done, effects in shrinking(list(range(len(texts.requests))), size, split, attribute):
            sums = {hook_point: sums.get(hook_point, 0) + values for hook_point, values in effects.items()}
            bar.update(len(done))
    return sums


def _gradients(
    model: Model, texts: Texts, batch: Batch, weights: Float[Tensor, " token"], hook_points: Sequence[HookPoint]
) -> list[tuple[HookPoint, Tensor, Tensor]]:
    """Each hook point, the model's values there, and the gradient of the weighted log-probabilities in those."""
    seen: dict[HookPoint, Tensor] = {}

    def keep(hook_point: HookPoint, values: Tensor) -> Tensor:
        seen[hook_point] = values.clone().requires_grad_()
        return seen[hook_point].clone()  # a later step may write into it

    with ExitStack() as stack, torch.enable_grad():
        for hook_point in hook_points:
            stack.enter_context(hook(model, *hook_point, partial(keep, hook_point)))
        outputs = forward(model, texts.requests, batch, ())
        total = outputs.logprobs @ weights[texts.rows(outputs.order)].to(outputs.logprobs)
        gradients = torch.autograd.grad(total, list(seen.values()), materialize_grads=True)
    return list(zip(seen, seen.values(), gradients, strict=True))
