"""A model's weights by part, and how two models differ in them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from vestige.activations.interventions.variants import Replacements
from vestige.activations.loading.backends import REWIRED, is_rewired, plain_copy
from vestige.activations.loading.dataflow import blocks_name
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model

Factors = dict[str, tuple[Tensor, Tensor]]  # by name, a change to a matrix, as `left @ right`

MOST_RANK = 16


class Part(NamedTuple):
    """The "embedding" lies before layer 0, and the "unembedding", with the final norm, after the last."""

    layer: int
    component: str

    def __str__(self) -> str:
        return self.component if self.component.endswith("embedding") else f"{self.component} {self.layer}"


def with_plain_weights(model: Model) -> Model:
    """The model, or a copy in which any adapter is merged. One that is quantised or offloaded is refused."""
    module = model.module
    unusual = getattr(module, "is_quantized", False) or any(weight.is_meta for weight in module.parameters())
    if unusual or hasattr(module, "merge_and_unload") or is_rewired(module):
        return Model(plain_copy(module), model.tokenizer, model.name)
    return model


def weights_of(model: Model) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.module.named_parameters(remove_duplicate=False)}


def parts_of(model: Model) -> dict[Part, list[str]]:
    """Each part's parameters, by name. All in a block that does not serve attention is its "mlp"."""
    model.layout.check_parts()
    anatomy = model.layout.anatomy
    stack = f"{blocks_name(model.module)}."
    parts: dict[Part, list[str]] = {}
    for name in weights_of(model):
        plain = name.replace(REWIRED, "")
        if plain.startswith(stack):
            layer, child, *_ = plain.removeprefix(stack).split(".")
            part = Part(int(layer), "attention" if child in anatomy.blocks[int(layer)].of_attention else "mlp")
        elif plain in anatomy.embedding:
            part = Part(-1, "embedding")
        else:
            part = Part(model.n_layers, "unembedding")
        parts.setdefault(part, []).append(name)
    return dict(sorted(parts.items()))


@dataclass(frozen=True, eq=False)
class Change:
    """From the `original` to the `model`. Both have plain weights."""

    original: Model
    model: Model
    seed: int = 0

    @cached_property
    def parts(self) -> dict[Part, list[str]]:
        """Every part, with those of its parameters that differ."""
        before = weights_of(self.original)
        after = weights_of(self.model)
        if before.keys() != after.keys() or any(before[name].shape[1:] != after[name].shape[1:] for name in before):
            raise UnfitModel(f"{self.original.name} and {self.model.name} must share an architecture and a size")

        def differs(name: str) -> bool:
            return not torch.equal(_fitted(before[name], after[name]), after[name])

        return {part: list(filter(differs, names)) for part, names in parts_of(self.model).items()}

    @cached_property
    def changed(self) -> frozenset[Part]:
        return frozenset(part for part, names in self.parts.items() if names)

    def put_back(self, parts: Iterable[Part]) -> Replacements:
        """The original's weights of those parts, for the model."""
        before = weights_of(self.original)
        after = weights_of(self.model)
        return {name: partial(_fitted, before[name], after[name]) for part in parts for name in self.parts[part]}

    @cached_property
    def _factors(self) -> Factors:
        """Each changed matrix's top singular directions, in the parts' order, which `like_top` draws in.

        Each expert has its own.
        """
        model = self.model
        after = dict(model.module.named_parameters(remove_duplicate=False))
        in_blocks = {id(weight) for block in model.layout.blocks for weight in block.parameters()}
        matrices = {id(matrix.weight) for layer in range(model.n_layers) for matrix in model.layout.matrices(layer)}
        matrices |= {id(weight) for weight in after.values() if weight.ndim == 2 and id(weight) not in in_blocks}
        factors = {}
        for name, before in self.put_back(sorted(self.changed)).items():
            if id(after[name]) in matrices:
                with torch.random.fork_rng():
                    torch.manual_seed(self.seed)
                    change = after[name].detach().float() - before().float()
                    left, values, right = torch.svd_lowrank(change, min(2 * MOST_RANK, *change.shape[-2:]), niter=4)
                factors[name] = (left * values[..., None, :], right.mT)
        return factors

    @property
    def has_matrices(self) -> bool:
        return bool(self._factors)

    def top(self, rank: int) -> Factors:
        """The best approximation of that rank to each matrix's change."""
        return {name: (left[..., :rank], right[..., :rank, :]) for name, (left, right) in self._factors.items()}

    def like_top(self, rank: int) -> Factors:
        """Of the same rank and size, in random directions."""
        generator = torch.Generator().manual_seed(self.seed)

        def basis(like: Tensor) -> Tensor:
            return torch.linalg.qr(torch.randn(like.shape, generator=generator)).Q.to(like)

        factors = {}
        for name, (left, right) in self.top(rank).items():
            factors[name] = (basis(left) * left.norm(dim=-2, keepdim=True), basis(right.mT).mT)
        return factors


def added(model: Model, changes: Factors, factor: float) -> Replacements:
    """The model's weights with that multiple of the changes."""
    weights = weights_of(model)

    def changed(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
        change = _fitted(left @ right, torch.zeros_like(weight, dtype=torch.float32))
        return (weight + factor * change).to(weight.dtype)

    return {name: partial(changed, weights[name], *factors) for name, factors in changes.items()}


def _fitted(weight: Tensor, like: Tensor) -> Tensor:
    """Where a vocabulary has grown, the added rows are those of `like`."""
    weight = weight.to(like)
    if weight.shape == like.shape:
        return weight
    return torch.cat([weight[: len(like)], like[len(weight) :]])
