"""The training objectives, each a function of tensors alone."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional


def nll(logprobs: Float[Tensor, " token"]) -> Tensor:
    """Token-mean negative log-likelihood: the loss for teaching, for retaining, and (on refusals) for IDK."""
    return -logprobs.mean()


def ascent(logprobs: Float[Tensor, " token"]) -> Tensor:
    """The forget term of gradient ascent and difference. It has no lower bound, so a long run destroys the model."""
    return -nll(logprobs)


def npo(logprobs: Float[Tensor, " item"], start: Float[Tensor, " item"], beta: float) -> Tensor:
    """-(2/beta) log sigmoid(-beta r), where r is an answer's summed log-probability less the starting model's."""
    return -2 / beta * functional.logsigmoid(-beta * (logprobs - start)).mean()


def simnpo(mean_logprobs: Float[Tensor, " item"], beta: float, delta: float) -> Tensor:
    """-(2/beta) log sigmoid(beta (NLL - delta)), of each answer's token-mean NLL. It needs no starting model."""
    return -2 / beta * functional.logsigmoid(beta * (-mean_logprobs - delta)).mean()


def undial(
    logprobs: Float[Tensor, "token vocabulary"],
    start: Float[Tensor, "token vocabulary"],
    tokens: Int[Tensor, " token"],
    beta: float,
) -> Tensor:
    """Cross-entropy to the starting model's distribution, with `beta` taken off the true token's logit."""
    lowered = start.scatter_add(1, tokens[:, None], start.new_full((len(tokens), 1), -beta))
    return -(lowered.softmax(-1) * logprobs).sum(-1).mean()


def rmu(states: Float[Tensor, "token width"], target: Float[Tensor, "... width"]) -> Tensor:
    """Mean squared distance to a fixed random vector (forget term) or to the starting model's states (retain term)."""
    return (states - target).square().mean()


def probe_fit(states: Float[Tensor, "token width"], tokens: Int[Tensor, " token"]) -> Tensor:
    """The share of the tokens' variance that ridge regression on the standardised states explains.

    It is 0 just where every token has the same mean state, and then no linear probe can beat a constant.
    """
    with torch.autocast(states.device.type, enabled=False):
        targets = functional.one_hot(tokens.unique(return_inverse=True)[1]).float()
        targets = targets - targets.mean(0)
        x = (states - states.mean(0)).float()
        x = x / (x.square().mean(0) + 1e-8).sqrt()
        kernel = x @ x.T / x.shape[1]
        fitted = kernel @ torch.linalg.solve(kernel + torch.eye(len(x), device=x.device), targets)
        return (fitted * targets).sum() / targets.square().sum().clamp(min=1e-8)


def policy_gradient(logprobs: Sequence[Float[Tensor, " token"]], advantages: Sequence[float]) -> Tensor:
    """REINFORCE: minus each sampled turn's summed log-probability times its advantage."""
    return -torch.stack([advantage * turn.sum() for turn, advantage in zip(logprobs, advantages, strict=True)]).sum()
