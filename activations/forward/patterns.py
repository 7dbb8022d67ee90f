"""Read attention patterns. They have a column for each key, so they are neither packed nor stored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.edits import located, positional
from vestige.activations.forward.packing import ordinary_plan
from vestige.activations.forward.passes import Request, batch_size, edited_tokens
from vestige.activations.loading.models import Model, evaluating


@torch.no_grad()
def attention_patterns(
    model: Model, requests: Sequence[Request], layers: Sequence[int]
) -> Float[Tensor, "row layer head key"]:
    """A row is one of the tokens that are read, or their mean. The keys are filled with 0 beyond a text's end."""
    heads = getattr(model.config, "num_attention_heads", None)
    if heads is None:
        raise ValueError(f"a {model.config.model_type} model has no attention patterns")
    starts = np.cumsum([0, *(request.n_rows for request in requests)])
    longest = max(len(request.ids) for request in requests)
    values = torch.zeros(int(starts[-1]), len(layers), heads, longest)
    # Every layer's patterns are held at once.
    tokens = batch_size(model, requests) * model.config.hidden_size // (heads * longest + model.config.hidden_size)
    planned = ordinary_plan([request.ids for request in requests], max(tokens, 1))
    with evaluating(model), _eager(model):
        for batch in tqdm(planned, desc="capturing", delay=2, leave=False):
            inputs = batch.inputs(model)
            with located({edit: edited_tokens(edit, requests, batch) for edit in positional(model)}):
                patterns = _patterns(model, inputs, layers)
            for number, index in enumerate(batch.paths()):
                request = requests[index]
                read = torch.stack([patterns[layer][number][:, list(request.read)].float().cpu() for layer in layers])
                if request.pool:
                    read = read.mean(2, keepdim=True)
                values[starts[index] : starts[index + 1], :, :, : batch.length] = read.permute(2, 0, 1, 3)
    return values


def _patterns(model: Model, inputs: dict[str, Tensor], layers: Sequence[int]) -> dict[int, Tensor]:
    """A TransformerLens bridge computes attention itself, and shows it only at its own hook points."""
    patterns: dict[int, Tensor] = {}

    def keep(layer: int, _: object, __: object, pattern: Tensor) -> None:
        patterns[layer] = pattern

    points = getattr(model.wrapper, "hook_dict", {})
    with ExitStack() as stack:
        for layer in layers:
            point = points.get(f"blocks.{layer}.attn.hook_pattern")
            if point is not None:
                stack.enter_context(point.register_forward_hook(partial(keep, layer)))
        outputs = model.module(**inputs, use_cache=False, output_attentions=True)
    given = getattr(outputs, "attentions", None) or ()
    if len(given) == model.n_layers:
        patterns = dict(enumerate(given)) | patterns
    if any(patterns.get(layer) is None for layer in layers):
        raise ValueError(f"this {model.config.model_type} model does not give a pattern for each layer")
    return patterns


@contextmanager
def _eager(model: Model) -> Iterator[None]:
    """The fused kernels never form the pattern."""
    before = model.config._attn_implementation
    if before != "eager":
        model.module.set_attn_implementation("eager")
    try:
        yield
    finally:
        if before != model.config._attn_implementation:
            model.module.set_attn_implementation(before)
