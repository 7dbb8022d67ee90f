"""Call a loss, and check what it returns."""

from typing import Any

import torch
from torch import Tensor

from vestige.unlearning import losses
from vestige.unlearning.step import Loss, Step


def terms(loss: Loss, name: str, step: Step, retains: bool) -> tuple[Tensor, Tensor | float]:
    """The forget term and the retain term. Unless it `retains`, a run does not pay for the usual retain term."""
    returned: Any = loss(step)
    if not isinstance(returned, tuple) or len(returned) != 2:
        forget_term = _checked(returned, name, "forget")
        return forget_term, losses.nll(torch.cat(step.retain.logprobs)) if retains else 0.0
    forget_term = _checked(returned[0], name, "forget")
    retain_term = returned[1] if _is_zero(returned[1]) else _checked(returned[1], name, "retain")
    return forget_term, retain_term


def _is_zero(term: Any) -> bool:
    is_number = term.ndim == 0 if isinstance(term, Tensor) else isinstance(term, int | float)
    return is_number and bool(term == 0)


def _checked(term: Any, name: str, part: str) -> Tensor:
    if not isinstance(term, Tensor):
        raise ValueError(
            f"the loss {name!r} returned a {type(term).__name__} as its {part} term: "
            "return a tensor that holds one number, or a pair of them as (forget term, retain term)"
        )
    if term.ndim != 0:
        raise ValueError(
            f"the loss {name!r} returned a {part} term of shape {tuple(term.shape)}: "
            "reduce it to one number, such as its mean"
        )
    if term.grad_fn is None:
        raise ValueError(
            f"the loss {name!r} returned a {part} term with no gradient: compute it from step.{part}, "
            "not from `start` alone, and without .item(), .detach() or torch.tensor()"
        )
    return term
