"""The built-in methods. Each but RepSelect is a function of the step, as a user's loss is.

The loss is `forget_weight * forget term + retain_weight * retain term`, on answer tokens only. Except in RMU, the
retain term is the mean negative log-likelihood (NLL) of the retain answers' tokens.

- `gradient_ascent`, `gradient_difference`. Forget term: `-NLL`. Ascent has no retain term.
- `npo`. Forget term: `-(2/β) log sigmoid(-β r)`. `r` is the answer's summed log-probability less the starting model's.
  `beta` is 0.1.
- `simnpo`. Forget term: `-(2/β) log sigmoid(β (mean NLL - δ))`. `beta` is 4.5, `delta` is 0 and `forget_weight` is
  0.125.
- `undial`. Forget term: the cross-entropy to `softmax(starting logits - β onehot(answer))`. `beta` is 10.
- `idk`. Forget term: the NLL of one of four refusals.
- `rmu`. Forget term: the mean squared error between the residual after `layer` and a fixed random vector. The vector is
  `scale` times the residual's median length. The retain term is the squared error to the starting model.
- `probe`. Forget term: the variance of the answers' tokens that ridge regression explains from the standardised states,
  averaged over all layers. The probe is fitted anew on each batch, so use large ones.
- `repselect`. Forget term: none: it steps along one direction. It has no retain term, and `keep` is 0.9.

RepSelect (arXiv 2606.17168) tunes a LoRA on the forget set for one epoch, and sums the forget gradient of each MLP
matrix under it. It damps that gradient's top singular directions on both sides, and steps along what is left. Our
choices are an eighth of the directions, Adam for the LoRA, and a `learning_rate` that is the share by which a step
changes the matrices; try 0.02. To confine any method to located layers, give them as `Training(layers=...)`.

RMU trains the MLP output matrices of its layer and the two before it, unless you give `training.layers`.

The losses are the published ones, with two details of our own. Forget terms leave out the end-of-turn token, so that a
model still learns to stop, and RMU acts on the positions that predict the answer, apart from attention sinks. Where a
template needs an empty thought before the answer, as Qwen3's does, that thought is taught but never pushed down.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from vestige.activations.forward.sinks import outsized
from vestige.activations.loading.layout import resolve_layers
from vestige.unlearning import losses
from vestige.unlearning.options import Training
from vestige.unlearning.step import Answers, Loss, Step

Method = Literal[
    "gradient_ascent", "gradient_difference", "npo", "simnpo", "idk", "undial", "rmu", "probe", "repselect"
]


def gradient_ascent(step: Step) -> tuple[Tensor, float]:
    return gradient_difference(step), 0.0


def gradient_difference(step: Step) -> Tensor:
    return losses.ascent(torch.cat(step.forget.logprobs))


def idk(step: Step) -> Tensor:
    """For this method, the forget items' answers have been replaced with refusals."""
    return losses.nll(torch.cat(step.forget.logprobs))


def npo(step: Step, beta: float) -> Tensor:
    start = torch.stack([answer.sum() for answer in step.forget.start.logprobs])
    current = torch.stack([answer.sum() for answer in step.forget.logprobs])
    return losses.npo(current, start, beta)


def simnpo(step: Step, beta: float, delta: float) -> Tensor:
    return losses.simnpo(torch.stack([answer.mean() for answer in step.forget.logprobs]), beta, delta)


def undial(step: Step, beta: float) -> Tensor:
    start = torch.cat(step.forget.start.logits).log_softmax(-1)
    current = torch.cat(step.forget.logits).log_softmax(-1)
    return losses.undial(current, start, torch.cat(step.forget.tokens), beta)


def probe(step: Step) -> Tensor:
    """The mean over the layers of what a probe, fitted anew on this batch, reads of the answers' tokens."""
    tokens = torch.cat(step.forget.tokens)
    return torch.stack([losses.probe_fit(torch.cat(states), tokens) for states in step.forget.every_layer()]).mean()


@dataclass
class RMU:
    """Pushes the forget states after `layer` to one random vector, and holds the retain states where they were."""

    layer: int
    scale: float
    seed: int
    target: Tensor | None = None

    def __call__(self, step: Step) -> tuple[Tensor, Tensor]:
        if self.target is None:
            self.target = self._random_vector(self._without_sinks(step.retain.whole_set))
        start = torch.cat(step.retain.start.states[self.layer])
        forget_term = losses.rmu(self._without_sinks(step.forget), self.target)
        retain_term = losses.rmu(torch.cat(step.retain.states[self.layer]), start)
        return forget_term, retain_term

    def _without_sinks(self, answers: Answers) -> Tensor:
        """Every text relies on its sinks, so to scramble those would break the model and remove nothing."""
        states = torch.cat(answers.states[self.layer])
        sinks = outsized(states) | (torch.cat(answers.positions) == 0)
        return states if sinks.all() else states[~sinks]

    def _random_vector(self, states: Tensor) -> Tensor:
        norm = states.norm(dim=-1).median()
        direction = torch.randn(states.shape[-1], generator=torch.Generator().manual_seed(self.seed)).to(norm)
        return self.scale * norm * direction / direction.norm()


@dataclass(frozen=True)
class Settings:
    """The arguments of `unlearn` that a built-in method may read, with their defaults filled in."""

    forget_weight: float
    retain_weight: float
    beta: float
    delta: float
    layer: int
    scale: float
    seed: int

    def __post_init__(self) -> None:
        if not self.beta > 0:
            raise ValueError(f"beta must be above 0, got {self.beta}")


@dataclass(frozen=True)
class BuiltIn:
    """How to make a method's loss, the settings that it reads beside `forget_weight`, and its usual values."""

    make: Callable[[Settings], Loss]
    reads: tuple[str, ...]
    beta: float = 0.1
    forget_weight: float = 1.0


BUILT_IN: dict[Method, BuiltIn] = {
    "gradient_ascent": BuiltIn(lambda _: gradient_ascent, ()),
    "gradient_difference": BuiltIn(lambda _: gradient_difference, ("retain_weight",)),
    "npo": BuiltIn(lambda settings: partial(npo, beta=settings.beta), ("retain_weight", "beta")),
    "simnpo": BuiltIn(
        lambda settings: partial(simnpo, beta=settings.beta, delta=settings.delta),
        ("retain_weight", "beta", "delta"),
        beta=4.5,
        forget_weight=0.125,
    ),
    "idk": BuiltIn(lambda _: idk, ("retain_weight",)),
    "undial": BuiltIn(lambda settings: partial(undial, beta=settings.beta), ("retain_weight", "beta"), beta=10.0),
    "rmu": BuiltIn(
        lambda settings: RMU(settings.layer, settings.scale, settings.seed), ("retain_weight", "layer", "scale")
    ),
    "probe": BuiltIn(lambda _: probe, ("retain_weight",)),
    "repselect": BuiltIn(lambda _: gradient_ascent, ()),  # whose gradient it takes once: see repselect.py
}


def settings_of(method: Method, given: Mapping[str, Any], n_layers: int, seed: int) -> Settings:
    """The settings that were `given`, and the method's usual values for the rest."""
    usual = BUILT_IN[method]
    (layer,) = resolve_layers(given.get("layer", n_layers // 4), n_layers)
    return Settings(
        forget_weight=given.get("forget_weight", usual.forget_weight),
        retain_weight=given.get("retain_weight", 1.0),
        beta=given.get("beta", usual.beta),
        delta=given.get("delta", 0.0),
        layer=layer,
        scale=given.get("scale", 2.0),
        seed=seed,
    )


def rmu_training(training: Training, layer: int, n_layers: int) -> Training:
    """Unless other layers are named, RMU trains the MLP output matrices of its `layer` and the two before it."""
    if training.layers is not None:
        if min(resolve_layers(training.layers, n_layers)) > layer:
            raise ValueError(f"RMU acts on layer {layer}, which the later layers in training.layers cannot change")
        return training
    if training.weights not in (None, "mlp_out"):
        warnings.warn(
            f"rmu trains 'mlp_out', not weights={training.weights!r}, unless training.layers is given too", stacklevel=3
        )
    return replace(training, weights="mlp_out", layers=tuple(range(max(0, layer - 2), layer + 1)))
