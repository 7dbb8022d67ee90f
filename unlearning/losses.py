"""The training objectives, each a function of tensors alone."""

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


def nll(logprobs: Float[Tensor, " token"]) -> Tensor:
    """Token-mean negative log-likelihood: the loss for teaching, for retaining, and (on refusals) for IDK."""
    return -logprobs.mean()


def ascent(logprobs: Float[Tensor, " token"]) -> Tensor:
    """The forget term of gradient difference. It has no lower bound, so a long run destroys the model."""
    return -nll(logprobs)


def npo(logprobs: Float[Tensor, " item"], start: Float[Tensor, " item"], beta: float) -> Tensor:
    """-(2/beta) log sigmoid(-beta r), where r is an answer's summed log-probability less the starting model's."""
    return -2 / beta * functional.logsigmoid(-beta * (logprobs - start)).mean()


def rmu(states: Float[Tensor, "token width"], target: Float[Tensor, "... width"]) -> Tensor:
    """Mean squared distance to a fixed random vector (forget term) or to the starting model's states (retain term)."""
    return (states - target).square().mean()
