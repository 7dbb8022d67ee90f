"""Score the same requests under each of many edits. No block is run twice on the same input."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from vestige.activations.forward.edits import active, positional
from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import pack_limit
from vestige.activations.forward.passes import Request, Work, batch_size, runs_users_code, split_work
from vestige.activations.interventions.replay import wrap_forward
from vestige.activations.loading.models import Model
from vestige.activations.runner import checked_forward

Editing = Callable[[], AbstractContextManager[Any]]


@torch.no_grad()
def under_each(
    model: Model, requests: Sequence[Request], edits: Sequence[Editing]
) -> list[list[Float[Tensor, " token"]]]:
    """For each edit, each request's log-probabilities."""
    alike: dict[str, list[int]] = defaultdict(list)  # edits that fall on the same tokens can share batches
    for number, edit in enumerate(edits):
        with edit():
            alike[repr([e.positions for e in positional(model)])].append(number)

    def split(first: int, left: list[int], tokens: int) -> list[tuple[list[int], Work]]:
        with edits[first]():
            return list(split_work(model, dict(enumerate(requests)), True, left, tokens))

    def do(numbers: list[int], work: Work) -> list[Tensor]:
        outputs: dict[nn.Module, Any] = {}
        found = []
        for number in numbers:
            with edits[number](), _replaying(model, outputs):
                found.append(checked_forward(model, (), work).logprobs.cpu())
        return found

    scores: list[dict[int, Tensor]] = [{} for _ in edits]
    everything = list(range(len(requests)))
    size = batch_size(model, requests)
    with tqdm(total=len(requests) * len(edits), desc="editing", unit="text", delay=2, leave=False) as bar:
        for numbers in alike.values():
            for done, found in shrinking(everything, size, partial(split, numbers[0]), partial(do, numbers)):
                for number, flat in zip(numbers, found, strict=True):
                    scores[number].update(zip(done, flat.split([len(requests[i].scored) for i in done]), strict=True))
                bar.update(len(done) * len(numbers))
    return [[own[index] for index in everything] for own in scores]


@contextmanager
def _replaying(model: Model, outputs: dict[nn.Module, Any]) -> Iterator[None]:
    """The blocks before the first edit give what they gave last time, in the model and in those that it reads.

    Only in the packable architectures, and with no hook of a user's, is a block known to pass on just its output.
    """

    def replay(block: nn.Module, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if block not in outputs:
            outputs[block] = compute(*args, **kwargs)
        return copy.deepcopy(outputs[block])  # a later block may write into it

    models = [] if runs_users_code(model) else [model, *(edit.source for edit in active(model) if edit.source)]
    with ExitStack() as stack:
        for one in models:
            first = min((min(e.layers) + (e.site.name == "resid_post") for e in active(one)), default=one.n_layers)
            for block in one.layout.blocks[:first] if one.wrapper is None and pack_limit(one.config) else ():
                if "forward" not in vars(block):  # accelerate puts one there, to move an offloaded block's inputs
                    wrap_forward(stack, block, partial(replay, block))
        yield
