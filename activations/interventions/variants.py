"""Score the same texts under many variants of a model: with activations or weights taken from another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from tqdm.auto import tqdm

from vestige.activations.forward.edits import active
from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import MARK, Batch, ordinary_plan, pack_limit, plan
from vestige.activations.forward.passes import HookPoint, Request, batch_size, forward, runs_users_code
from vestige.activations.forward.sites import Site, hook
from vestige.activations.interventions.replay import Replay, can_replay
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model
from vestige.activations.runner import checked_forward


@dataclass(frozen=True, eq=False)
class Patch:
    """It puts in the source's values, or else a `constant`, at the tokens of those `kinds`; by default at all."""

    site: Site
    layer: int
    kinds: tuple[int, ...] | None = None
    constant: Float[Tensor, " width"] | None = None

    @property
    def hook_point(self) -> HookPoint:
        return self.site.name, self.layer


@dataclass(frozen=True, eq=False)
class Variant:
    """`weights` take the place of the parameters of those names."""

    patches: Sequence[Patch] = ()
    weights: Mapping[str, Tensor] = field(default_factory=dict)


@contextmanager
def with_weights(model: Model, weights: Mapping[str, Tensor]) -> Iterator[Model]:
    """The model's own tensors are set aside and never written to, so one of two tied weights can change alone."""
    with ExitStack() as stack:
        for name, weight in weights.items():
            path, _, leaf = name.rpartition(".")
            owner = model.module.get_submodule(path)
            own = getattr(owner, leaf)
            stack.callback(setattr, owner, leaf, own)
            setattr(owner, leaf, nn.Parameter(weight.detach().to(own), requires_grad=False))
        yield model


@dataclass(frozen=True, eq=False)
class Texts:
    """`kinds` has a small number for each token of each request. Only tokens of one kind are ever shared."""

    requests: Sequence[Request]
    kinds: Sequence[Sequence[int]]
    _plans: dict[Any, list[Batch]] = field(default_factory=dict)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(request.scored) for request in self.requests)])

    def rows(self, order: Sequence[int]) -> Int[Tensor, " token"]:
        """Where these requests' scored tokens lie among all."""
        return torch.from_numpy(np.concatenate([np.arange(self._starts[i], self._starts[i + 1]) for i in order]))

    def split(self, models: Sequence[Model], left: list[int], tokens: int) -> Iterator[tuple[list[int], Batch]]:
        ordinary = any(map(runs_users_code, models))
        config = min((model.config for model in models), key=pack_limit)
        if (key := (ordinary, pack_limit(config), tokens, tuple(left))) not in self._plans:
            if ordinary:
                planned = ordinary_plan([self.requests[i].ids for i in left], tokens)
            else:
                pairs = (zip(self.requests[i].needed, self.kinds[i], strict=False) for i in left)
                planned = plan([tuple(token + MARK * kind for token, kind in own) for own in pairs], config, tokens)
            self._plans[key] = [_renumbered(batch, left) for batch in planned]
        return ((list(batch.paths()), batch) for batch in self._plans[key])

    def kinds_in(self, batch: Batch) -> Int[Tensor, "row token"]:
        """-1 for padding."""
        kinds = np.full(len(batch.rows) * batch.length, -1)
        for index, path in batch.paths().items():
            kinds[path] = self.kinds[index][: len(path)]
        return torch.from_numpy(kinds).view(len(batch.rows), -1)


def _renumbered(batch: Batch, numbers: Sequence[int]) -> Batch:
    rows = [replace(row, paths={numbers[index]: path for index, path in row.paths.items()}) for row in batch.rows]
    return replace(batch, rows=rows)


@torch.no_grad()
def scored_variants(
    model: Model, source: Model, texts: Texts, variants: Sequence[Variant], label: str = "patching"
) -> Float[Tensor, "variant token"]:
    """The log-probabilities of all the requests' scored tokens.

    A batch goes through the source once. Each variant starts at the first block that it changes, and while there is
    room, several that start at one block share a pass.
    """
    if active(model) or active(source):
        raise UnfitModel("a model that is being steered, ablated or patched cannot be taken apart")
    found = torch.empty(len(variants), sum(len(request.scored) for request in texts.requests))
    size = batch_size(model, texts.requests)
    starts = [_first_block(model, variant) for variant in variants]
    order = sorted(range(len(variants)), key=lambda number: (starts[number], bool(variants[number].weights)))
    hook_points = {patch.hook_point for variant in variants for patch in variant.patches if patch.constant is None}
    replays = len(variants) > 1 and can_replay(model)
    bar = tqdm(total=len(texts.requests) * len(variants), desc=label, unit="text", delay=2, leave=False)

    def do(batch: Batch) -> None:
        shared = _Shared(model, texts, batch, source_values(source, texts, batch, hook_points))
        if replays:
            shared.record()
        room = 1 if batch.ordinary else max(1, size // (len(batch.rows) * batch.length))
        for (start, alone), same in groupby(order, lambda number: (starts[number], bool(variants[number].weights))):
            numbers = list(same)
            for first in range(0, len(numbers), step := 1 if alone else room):
                stack = numbers[first : first + step]
                found[torch.tensor(stack)[:, None], shared.rows] = shared.run([variants[n] for n in stack], start)
                bar.update(len(stack) * len(batch.paths()))

    with bar:
        list(shrinking(list(range(len(texts.requests))), size, partial(texts.split, (model, source)), do))
    return found


def source_values(
    source: Model, texts: Texts, batch: Batch, hook_points: set[HookPoint]
) -> dict[HookPoint, Float[Tensor, "row token width"]]:
    values: dict[HookPoint, Tensor] = {}

    def keep(hook_point: HookPoint, seen: Tensor) -> None:
        values[hook_point] = seen.reshape(len(batch.rows), batch.length, -1).clone()

    with ExitStack() as stack:
        for hook_point in hook_points:
            stack.enter_context(hook(source, *hook_point, partial(keep, hook_point)))
        if hook_points:  # with nothing to score, the pass ends at the last layer that is read
            unscored = [Request(request.ids) for request in texts.requests]
            forward(source, unscored, batch, [("resid_post", max(layer for _, layer in hook_points))])
    return values


def _first_block(model: Model, variant: Variant) -> int:
    starts = [patch.layer + (patch.site.name == "resid_post") for patch in variant.patches]
    return min([*starts, *_layers(model, variant)], default=0)


def _layers(model: Model, variant: Variant) -> list[int]:
    """Where its weights lie. The head's lie past the last block, and all others outside the blocks count as first."""
    if not variant.weights:
        return []
    places = {id(part): layer for layer, block in enumerate(model.layout.blocks) for part in block.modules()}
    places[id(model.layout.head)] = model.n_layers
    return [places.get(id(model.module.get_submodule(name.rpartition(".")[0])), 0) for name in variant.weights]


@dataclass(eq=False)
class _Shared:
    """What all the variants share on one batch."""

    model: Model
    texts: Texts
    batch: Batch
    theirs: dict[HookPoint, Tensor]
    replay: Replay | None = None

    def record(self) -> None:
        requests = self.texts.requests
        predicts = torch.zeros(self._kinds.numel(), dtype=torch.bool)
        predicts[
            [path[place - 1] for index, path in self.batch.paths().items() for place in requests[index].scored]
        ] = True
        self.replay = Replay(self.model, predicts)
        with self.replay.recording():
            forward(self.model, requests, self.batch, ())

    @cached_property
    def rows(self) -> Tensor:
        return self.texts.rows(list(self.batch.paths()))

    @cached_property
    def _kinds(self) -> Tensor:
        return self.texts.kinds_in(self.batch)

    def run(self, variants: Sequence[Variant], start: int) -> Float[Tensor, "variant token"]:
        requests = self.texts.requests
        copies = [
            _renumbered(self.batch, range(n * len(requests), (n + 1) * len(requests))) for n in range(len(variants))
        ]
        stacked = replace(self.batch, rows=[row for copy in copies for row in copy.rows])
        with ExitStack() as stack:
            stack.enter_context(with_weights(self.model, variants[0].weights))
            hook_points = {patch.hook_point for variant in variants for patch in variant.patches}
            if self.replay is not None:
                touched = {layer for site, layer in hook_points if site in ("neurons", "mlp_out")} | set(
                    _layers(self.model, variants[0])
                )
                stack.enter_context(self.replay.playing(start, touched))
            for hook_point in hook_points:
                stack.enter_context(hook(self.model, *hook_point, partial(self._patched, hook_point, variants)))
            logprobs = checked_forward(self.model, (), (list(requests) * len(variants), stacked)).logprobs
        return logprobs.view(len(variants), -1).float().cpu()

    def _patched(self, hook_point: HookPoint, variants: Sequence[Variant], old: Tensor) -> Tensor:
        new = old.reshape(len(variants), *self._kinds.shape, -1).clone()
        for own, variant in zip(new, variants, strict=True):
            for patch in (patch for patch in variant.patches if patch.hook_point == hook_point):
                columns = patch.site.columns(self.model, own.shape[-1])
                values = (self.theirs[hook_point] if patch.constant is None else patch.constant)[..., columns].to(own)
                if patch.kinds is not None:
                    chosen = torch.isin(self._kinds, torch.tensor(patch.kinds)).to(own.device)
                    values = torch.where(chosen[..., None], values, own[..., columns])
                own[..., columns] = values
        return new.view(old.shape)
