"""Train in little memory: 16-bit weights, an optimiser with next to no state, and no activations kept in a block.

- The copy stays in bfloat16, and so is the result. Each update is made in float32 and rounded up or down at random,
  because most are smaller than a weight's last bit, and would otherwise be lost. A float16 model becomes bfloat16, and
  a float32 model stays as it is.
- Adafactor takes Adam's place, at the same learning rate. With `lora_rank`, Adam is kept, and there are no large
  gradients either.
- Each block is run again in the backward pass, unless the model has hooks. Gradients are not accumulated, since a loss
  may look at its whole batch.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.optimization import Adafactor

from vestige.activations.files.hashing import digest
from vestige.activations.forward.passes import widened
from vestige.activations.interventions.replay import wrap_forward
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model

_DROPPED = 1 << 16  # bfloat16 is float32 without its last 16 bits


def adafactor(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """Set so that the learning rate means what it does in Adam."""
    return Adafactor(parameters, lr=lr, scale_parameter=False, relative_step=False)


def rounded(values: Tensor, key: Any) -> Tensor:
    """To bfloat16, up or down at random, so that it is right on average. `values` are float32, and are overwritten.

    Rounding to the nearest would drop every update under half of a weight's last bit, which at usual rates is most.
    """
    generator = torch.Generator(values.device).manual_seed(int(digest(key)[:15], 16))
    bits = values.view(torch.int32)
    bits += torch.empty_like(bits).random_(_DROPPED, generator=generator)
    bits &= -_DROPPED
    return values.bfloat16()


def narrow(module: Any, seed: int) -> Any:
    """Turn a module's weights into bfloat16, in place."""
    if module.dtype != torch.bfloat16:
        for name, weight in module.named_parameters():
            weight.data = rounded(weight.data.float(), [seed, name])
    return module


def step_in_float32(optimizer: torch.optim.Optimizer, key: Any) -> None:
    """Widen one weight at a time, update it, and round it back."""
    (group,) = optimizer.param_groups
    weights = group["params"]
    for number, weight in enumerate(weights):
        if weight.grad is None:
            continue
        stored = weight.data
        weight.data = widened(stored)
        group["params"] = [weight]
        optimizer.step()
        weight.grad = None
        if weight.dtype != stored.dtype:
            weight.data = stored.copy_(rounded(weight.data, [key, number]))
    group["params"] = weights


@contextmanager
def recomputing(model: Model) -> Iterator[None]:
    """Gradient checkpointing. transformers' own needs dropout to be on. A user's hook is never run twice."""

    def checkpointed(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return compute(*args, **kwargs)
        return checkpoint(compute, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    with ExitStack() as stack:
        if not is_hooked(model.module):
            for block in model.layout.blocks:
                wrap_forward(stack, block, checkpointed)
        yield
