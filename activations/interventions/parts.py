"""A model's weights by part, and how two models differ in them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vestige.activations.loading.backends import is_rewired, plain_copy
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model

Factors = dict[str, tuple[Tensor, Tensor]]  # by name, a change to a matrix, as `left @ right`

MOST_RANK = 16
# In a block, a parameter with one of these in its name is the MLP's. So is the norm before it. The rest is attention's.
_OF_THE_MLP = ("mlp", "ffn", "feed_forward", "feedforward", "fc1", "fc2", "ln_2", "norm_2", "final_layer_norm")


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
    """Each part's parameters, by name."""
    names = {id(module): name for name, module in model.module.named_modules()}
    blocks = [names[id(block)] + "." for block in model.layout.blocks]
    of_the_mlp = list(_OF_THE_MLP)
    if not hasattr(model.layout.blocks[0], "post_feedforward_layernorm"):  # or else this one norms attention's output
        of_the_mlp.append("post_attention_layernorm")
    head = names[id(model.layout.head)] + "."
    parts: dict[Part, list[str]] = {}
    for name in weights_of(model):
        layer = next((layer for layer, prefix in enumerate(blocks) if name.startswith(prefix)), None)
        if layer is not None:
            is_mlp = any(word in name.removeprefix(blocks[layer]) for word in of_the_mlp)
            part = Part(layer, "mlp" if is_mlp else "attention")
        elif not name.startswith(head) and any(word in name for word in ("embed", "wte", "wpe", "project_in")):
            part = Part(-1, "embedding")
        else:
            part = Part(len(blocks), "unembedding")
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

    def put_back(self, parts: Iterable[Part]) -> dict[str, Tensor]:
        """The original's weights of those parts, for the model."""
        before = weights_of(self.original)
        after = weights_of(self.model)
        return {name: _fitted(before[name], after[name]) for part in parts for name in self.parts[part]}

    @cached_property
    def _factors(self) -> Factors:
        """Each changed matrix's top singular directions, in the parts' order, which `like_top` draws in."""
        after = weights_of(self.model)
        factors = {}
        for name, before in self.put_back(sorted(self.changed)).items():
            if before.ndim == 2:
                with torch.random.fork_rng():
                    torch.manual_seed(self.seed)
                    change = after[name].float() - before.float()
                    left, values, right = torch.svd_lowrank(change, min(2 * MOST_RANK, *change.shape), niter=4)
                factors[name] = (left * values, right.T)
        return factors

    @property
    def has_matrices(self) -> bool:
        return bool(self._factors)

    def top(self, rank: int) -> Factors:
        """The best approximation of that rank to each matrix's change."""
        return {name: (left[:, :rank], right[:rank]) for name, (left, right) in self._factors.items()}

    def like_top(self, rank: int) -> Factors:
        """Of the same rank and size, in random directions."""
        generator = torch.Generator().manual_seed(self.seed)

        def basis(length: int, count: int) -> Tensor:
            return torch.linalg.qr(torch.randn(length, count, generator=generator)).Q

        factors = {}
        for name, (left, right) in self._factors.items():
            values = left[:, :rank].norm(dim=0).cpu()
            scaled = basis(len(left), len(values)) * values
            factors[name] = (scaled.to(left), basis(right.shape[1], len(values)).T.to(left))
        return factors


def added(model: Model, changes: Factors, factor: float) -> dict[str, Tensor]:
    """The model's weights with that multiple of the changes. Only one matrix at a time is in float32."""
    weights = weights_of(model)

    def changed(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
        change = _fitted(left @ right, torch.zeros_like(weight, dtype=torch.float32))
        return (weight + factor * change).to(weight.dtype)

    return {name: changed(weights[name], *factors) for name, factors in changes.items()}


def _fitted(weight: Tensor, like: Tensor) -> Tensor:
    """Where a vocabulary has grown, the added rows are those of `like`."""
    weight = weight.to(like)
    if weight.shape == like.shape:
        return weight
    return torch.cat([weight[: len(like)], like[len(weight) :]])
