"""Decode states with a model's output head, or with a copy of it that outlives the model."""

from dataclasses import dataclass

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.forward.sites import hook
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model, evaluating

_ROWS = 512


@torch.no_grad()
def unembed(model: Model, states: Float[Tensor, "row width"]) -> Float[Tensor, "row vocabulary"]:
    """The logit lens: log-probabilities if `states` were the last block's output.

    They are put in that place in a real forward pass, so that each architecture applies its own norm, scale and cap.
    """

    rows = len(states) if is_hooked(model.module) else 1  # a hook may compare the ids' shape with the states'
    ids = torch.zeros(rows, 1, dtype=torch.long, device=model.device)
    with hook(model, "resid_post", -1, lambda old: states[:, None].to(old)), evaluating(model):
        logits = model.module(input_ids=ids, use_cache=False).logits
    return logits[:, 0].float().log_softmax(-1).cpu()


@dataclass(frozen=True)
class Head:
    """The head's rows for some tokens only. Probabilities are normalised among those, at a fraction of the cost."""

    weight: Float[Tensor, "token width"]
    bias: Float[Tensor, " token"]
    cap: float | None

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, tokens: Int[Tensor, " token"]) -> "Head":
        head = model.layout.head
        cap = model.layout.anatomy.logit_cap
        scale = model.layout.anatomy.logit_scale

        def rows(parameter: Tensor) -> Tensor:
            return parameter.detach()[tokens.to(parameter.device)].float().cpu() * scale

        if not head.weight.is_floating_point() or hasattr(head, "base_layer"):
            # A quantised or adapted head is not its `weight`, so it is read off from what it does.
            basis = torch.eye(head.in_features + 1, head.in_features, dtype=model.module.dtype, device=model.device)
            images = rows(head(basis).T)
            return cls(images[:, :-1] - images[:, -1:], images[:, -1], cap)
        with align_module_device(head):
            bias = torch.zeros(len(tokens)) if head.bias is None else rows(head.bias)
            return cls(rows(head.weight), bias, cap)

    def to(self, device: torch.device) -> "Head":
        return Head(self.weight.to(device), self.bias.to(device), self.cap)

    def part(self, rows: Int[Tensor, " token"]) -> "Head":
        return Head(self.weight[rows], self.bias[rows], self.cap)

    def logprobs(
        self, final: Float[Tensor, "state width"], tokens: Int[Tensor, " row"], state_of: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        """Of each token, after its state. `tokens` count among this head's own rows."""
        logprobs = final.new_empty(len(tokens))
        for number, states in enumerate(final.split(_ROWS)):
            logits = torch.nn.functional.linear(states, self.weight, self.bias)
            if self.cap:
                logits = (logits / self.cap).tanh() * self.cap
            here = state_of // _ROWS == number
            logprobs[here] = logits.log_softmax(-1)[state_of[here] % _ROWS, tokens[here]]
        return logprobs
