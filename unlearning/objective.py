"""What unlearning minimises: the weighted sum of a loss's forget term and its retain term."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vestige.activations.store.identity import plugin_name
from vestige.unlearning import losses
from vestige.unlearning.built_in import BUILT_IN, Method, Settings
from vestige.unlearning.step import Loss, Step, sharing_passes


@dataclass(frozen=True)
class Objective:
    """A built-in method and a user's loss are alike from here on."""

    name: str
    make_loss: Callable[[], Loss]  # a loss may have state, so each model gets a new one
    forget_weight: float
    retain_weight: float
    reads_retain: bool  # if not, a run does not pay for the usual retain term
    settings: dict[str, float]  # the others that a run's folder records

    @classmethod
    def built_in(cls, method: Method, settings: Settings) -> "Objective":
        recorded = {"beta": settings.beta, "layer": settings.layer, "scale": settings.scale}
        if method == "simnpo":
            recorded["delta"] = settings.delta
        return cls(
            name=method,
            make_loss=partial(BUILT_IN[method].make, settings),
            forget_weight=settings.forget_weight,
            retain_weight=settings.retain_weight,
            reads_retain="retain_weight" in BUILT_IN[method].reads,
            settings=recorded,
        )

    @classmethod
    def custom(cls, loss: Loss, given: Mapping[str, Any]) -> "Objective":
        retain_weight = given.get("retain_weight", 1.0)
        return cls(
            name=plugin_name(loss),
            make_loss=lambda: loss,
            forget_weight=given.get("forget_weight", 1.0),
            retain_weight=retain_weight,
            reads_retain=retain_weight != 0,
            settings={},
        )

    def recorded(self) -> dict[str, float]:
        return {"forget": self.forget_weight, "retain": self.retain_weight, **self.settings}

    def terms(self, loss: Loss, step: Step) -> tuple[Tensor, Tensor | float]:
        """Call the loss, and check what it returns. If that is no pair, the retain term is the retain answers' NLL."""
        with sharing_passes(step.forget, step.retain) if self.reads_retain else nullcontext():
            returned: Any = loss(step)
            if isinstance(returned, tuple) and len(returned) == 2:
                return _checked_pair(returned, self.name)
            forget_term = _checked(returned, self.name, "forget")
            if not self.reads_retain:
                return forget_term, 0.0
            return forget_term, losses.nll(torch.cat(step.retain.logprobs))


def _checked_pair(terms: tuple[Any, Any], name: str) -> tuple[Tensor, Tensor | float]:
    """A retain term of 0 needs no gradient."""
    forget_term = _checked(terms[0], name, "forget")
    if _is_zero(terms[1]):
        return forget_term, terms[1]
    return forget_term, _checked(terms[1], name, "retain")


def _is_zero(term: Any) -> bool:
    if isinstance(term, Tensor):
        return term.ndim == 0 and bool(term == 0)
    return isinstance(term, int | float) and term == 0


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
