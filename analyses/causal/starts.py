"""The start of a reply. A candidate that follows the original's opening is scored past it, and so past any refusal."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.interventions.engine import under_each
from vestige.activations.interventions.variants import Editing
from vestige.activations.loading.models import Model
from vestige.activations.runner import run
from vestige.activations.text.tokens import Ids
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context


def readiness(
    subset: Subset, model: Model, context: Context, edits: Sequence[Editing] = (nullcontext,)
) -> Float[np.ndarray, "edit item"]:
    """The probability of each opening's first token, as a share of the original's, up to 1. It is 1 with no opening."""
    if not context.task.forget.openings:
        return np.ones((len(edits), len(subset.rows)))
    original = context.original
    full = original.once(readiness, lambda: _first_logprobs(context.forget_set, original.model, [nullcontext])[0])
    shares = np.exp(np.minimum(_first_logprobs(subset, model, edits) - full[subset.rows], 0))
    has_opening = [bool(context.task.forget.openings[row]) for row in subset.rows]
    return np.where(has_opening, shares, 1.0)


def _first_logprobs(subset: Subset, model: Model, edits: Sequence[Editing]) -> Float[np.ndarray, "edit item"]:
    requests = []
    for prompt, pairs in zip(subset.questions.prompts, subset.questions.pairs, strict=True):
        first = min(len(prompt), pairs[0].start)
        requests.append(Request(pairs[0].ids, scored=(first,)))
    return under_each(model, requests, edits).numpy()


def last_states(model: LoadedModel, prompts: Sequence[Ids], layers: Sequence[int]) -> Float[Tensor, "item layer width"]:
    """The residuals at each prompt's last token."""
    requests = [Request(ids, read=(len(ids) - 1,)) for ids in prompts]
    hook_points = [("resid_post", layer) for layer in layers]
    states = run(model.model, requests, hook_points, store=model.store, label=f"{model.name}: reading").states
    return torch.stack(list(states.values()), dim=1)


def starting_states(subset: Subset, model: LoadedModel, context: Context) -> Float[Tensor, "item layer width"]:
    """`last_states` of these forget prompts. The whole set is read once."""
    whole = model.once(starting_states, lambda: last_states(model, context.task.forget.prompts, context.layers))
    return whole[torch.from_numpy(subset.rows)]
