"""A variant of a model has some activations patched, some weights replaced, or an edit in force."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from vestige.activations.forward.edits import Edit, active
from vestige.activations.forward.sites import HookPoint, Site
from vestige.activations.interventions.replay import wrap_forward
from vestige.activations.loading.models import Model

Editing = Callable[[], AbstractContextManager[Any]]  # such as `partial(steer, model, direction)`
Replacements = Mapping[str, Callable[[], Tensor]]  # by a parameter's name, how to make what takes its place

_IN_THE_MLP = ("neurons", "mlp_out")


@dataclass(frozen=True, eq=False)
class Patch:
    """Puts the source's values into a site, at the tokens of those `kinds`, or by default at all.

    A `constant` takes the source's place: one vector, or a row for each kind of token.
    """

    site: Site
    layer: int
    kinds: tuple[int, ...] | None = None
    constant: Float[Tensor, "*kind width"] | None = None

    @property
    def hook_point(self) -> HookPoint:
        return self.site.name, self.layer

    def write(
        self,
        model: Model,
        states: Float[Tensor, "row token width"],
        kinds: Int[Tensor, "row token"],
        source_values: Mapping[HookPoint, Tensor],
    ) -> None:
        """Patch the states in place."""
        if self.constant is None:
            values = source_values[self.hook_point]
        elif self.constant.ndim == 1:
            values = self.constant
        else:
            values = self.constant[kinds]
        columns = self.site.columns(model, states.shape[-1])
        values = values[..., columns].to(states)
        if self.kinds is not None:
            chosen = torch.isin(kinds, torch.tensor(self.kinds)).to(states.device)
            values = torch.where(chosen[..., None], values, states[..., columns])
        states[..., columns] = values


@dataclass(frozen=True, eq=False)
class Variant:
    """`weights` take the place of the parameters of those names. An `edit` may only steer, ablate or patch."""

    patches: Sequence[Patch] = ()
    weights: Replacements = field(default_factory=dict)
    edit: Editing = nullcontext

    @contextmanager
    def in_force(self, model: Model) -> Iterator[None]:
        """Its weights and its edit. Its patches are left to the caller, which has the source's values."""
        with with_weights(model, self.weights), self.edit():
            yield


@dataclass(frozen=True)
class Reach:
    """Where a variant acts, which says what of the unchanged model's pass still holds."""

    start: int  # the first block that must be run
    mlps: frozenset[int]  # the layers whose MLP it changes
    edits: Sequence[Edit]  # all that are in force under it, a caller's too
    can_share_a_pass: bool  # weights and edits hold for a whole pass, and patches only for their own rows

    @classmethod
    def of(cls, model: Model, variant: Variant) -> "Reach":
        with variant.edit():
            edits = active(model)
        hook_points = [patch.hook_point for patch in variant.patches]
        hook_points += [(edit.site.name, layer) for edit in edits for layer in edit.layers]
        reweighted = _layers_of(model, variant.weights)
        starts = [layer + 1 if site == "resid_post" else layer for site, layer in hook_points]
        mlps = [layer for site, layer in hook_points if site in _IN_THE_MLP]
        start = min([*starts, *reweighted], default=model.n_layers)
        return cls(start, frozenset([*mlps, *reweighted]), edits, can_share_a_pass=not edits and not reweighted)


def _layers_of(model: Model, weights: Replacements) -> list[int]:
    """The head's weights lie past the last block, and all others outside the blocks count as the first's."""
    if not weights:
        return []
    layers = _layers_by_module(model)
    layers[id(model.layout.head)] = model.n_layers
    return [layers.get(id(_owner(model, name)), 0) for name in weights]


@contextmanager
def with_weights(model: Model, weights: Replacements) -> Iterator[Model]:
    """A block's new weights exist only while it runs, so that no second copy of the model is ever held."""
    by_block: dict[int, dict[str, Callable[[], Tensor]]] = defaultdict(dict)
    blocks = _layers_by_module(model)
    for name, make in weights.items():
        by_block[blocks.get(id(_owner(model, name)), -1)][name] = make

    def run_block(own: Replacements, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _replaced(model, own):
            return compute(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(_replaced(model, by_block.pop(-1, {})))
        for layer, own in by_block.items():
            wrap_forward(stack, model.layout.blocks[layer], partial(run_block, own))
        yield model


def _layers_by_module(model: Model) -> dict[int, int]:
    """The layer of each module in the blocks, by its `id`."""
    return {id(part): layer for layer, block in enumerate(model.layout.blocks) for part in block.modules()}


def _owner(model: Model, name: str) -> nn.Module:
    return model.module.get_submodule(name.rpartition(".")[0])


@contextmanager
def _replaced(model: Model, weights: Replacements) -> Iterator[None]:
    """The model's own tensors are set aside and never written to, so one of two tied weights can change alone."""
    with ExitStack() as stack:
        for name, make in weights.items():
            owner = _owner(model, name)
            leaf = name.rpartition(".")[2]
            before = getattr(owner, leaf)
            stack.callback(setattr, owner, leaf, before)
            setattr(owner, leaf, nn.Parameter(make().detach().to(before), requires_grad=False))
        yield
