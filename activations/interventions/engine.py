"""The patching engine: score the same texts under each of many variants of a model.

A batch goes once through the unchanged model, and once through the source. Each variant then starts at the first block
that it changes, and while there is room, several that start at one block share a pass.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.edits import Edit, active
from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import Batch
from vestige.activations.forward.passes import Request, batch_size, forward
from vestige.activations.forward.sites import HookPoint, hook
from vestige.activations.interventions.replay import Replay, can_replay
from vestige.activations.interventions.texts import Texts, renumbered
from vestige.activations.interventions.variants import Editing, Reach, Variant
from vestige.activations.loading.models import Model
from vestige.activations.runner import checked_forward


@torch.no_grad()
def scored_variants(
    model: Model, source: Model, texts: Texts, variants: Sequence[Variant], label: str = "patching"
) -> Float[Tensor, "variant token"]:
    """The log-probabilities of all the requests' scored tokens. The patches take their values from the `source`."""
    reaches = [Reach.of(model, variant) for variant in variants]
    edits = [edit for reach in reaches for edit in reach.edits]
    texts = texts.under([*edits, *active(source)])
    read = {patch.hook_point for variant in variants for patch in variant.patches if patch.constant is None}
    depths = _depths(model, edits)
    models = [model, source, *(one for one, _ in depths)]
    replayed = []
    if len(variants) > 1 and can_replay(model):
        replayed = [(one, depth) for one, depth in depths if can_replay(one)]
    size = batch_size(model, texts.requests)
    logprobs = torch.empty(len(variants), sum(texts.sizes))
    bar = tqdm(total=len(texts.requests) * len(variants), desc=label, unit="text", delay=2, leave=False)

    def score(batch: Batch) -> None:
        replays = [Replay.of(one, texts, batch, depth, with_mlps=one is model) for one, depth in replayed]
        shared = _Shared(model, texts, batch, source_values(source, texts, batch, read), replays)
        room = 1 if batch.ordinary else max(1, size // (len(batch.rows) * batch.length))
        rows = texts.rows(batch.paths())
        for numbers in _passes(reaches, room):
            scores = shared.run([variants[number] for number in numbers], [reaches[number] for number in numbers])
            logprobs[torch.tensor(numbers)[:, None], rows] = scores
            bar.update(len(numbers) * len(batch.paths()))

    with bar:
        list(shrinking(list(range(len(texts.requests))), size, partial(texts.split, models), score))
    return logprobs


def under_each(model: Model, requests: Sequence[Request], edits: Sequence[Editing]) -> Float[Tensor, "edit token"]:
    """`scored_variants`, where each variant is an edit."""
    return scored_variants(model, model, Texts.plain(requests), [Variant(edit=edit) for edit in edits], "editing")


def source_values(
    source: Model, texts: Texts, batch: Batch, hook_points: Collection[HookPoint]
) -> dict[HookPoint, Float[Tensor, "row token width"]]:
    values: dict[HookPoint, Tensor] = {}
    if not hook_points:
        return values

    def keep(hook_point: HookPoint, seen: Tensor) -> None:
        values[hook_point] = seen.reshape(len(batch.rows), batch.length, -1).clone()

    with ExitStack() as stack:
        for hook_point in hook_points:
            stack.enter_context(hook(source, *hook_point, partial(keep, hook_point)))
        forward(source, texts.unscored, batch, [("resid_post", max(layer for _, layer in hook_points))])
    return values


def _depths(model: Model, edits: Sequence[Edit]) -> list[tuple[Model, int]]:
    """The model and those that the edits read, each once, with the number of its blocks that are run."""
    depths = {model.layout.blocks[0]: (model, model.n_layers)}
    for edit in sorted(edits, key=lambda edit: max(edit.layers), reverse=True):
        if edit.source is not None:
            depths.setdefault(edit.source.layout.blocks[0], (edit.source, max(edit.layers) + 1))
    return list(depths.values())


def _passes(reaches: Sequence[Reach], room: int) -> Iterator[list[int]]:
    """The numbers of the variants in each pass, which has `room` for so many copies of the batch."""
    by_start: dict[int, list[int]] = defaultdict(list)
    for number, reach in enumerate(reaches):
        if reach.can_share_a_pass:
            by_start[reach.start].append(number)
        else:
            yield [number]
    for numbers in by_start.values():
        for first in range(0, len(numbers), room):
            yield numbers[first : first + room]


@dataclass(eq=False)
class _Shared:
    """What all the variants share on one batch."""

    model: Model
    texts: Texts
    batch: Batch
    source_values: Mapping[HookPoint, Tensor]
    replays: Sequence[Replay]

    @cached_property
    def _kinds(self) -> Int[Tensor, "row token"]:
        return self.texts.kinds_in(self.batch)

    def run(self, variants: Sequence[Variant], reaches: Sequence[Reach]) -> Float[Tensor, "variant token"]:
        """One pass, with a copy of the batch for each variant."""
        requests = list(self.texts.requests)
        count = len(requests)
        copies = [renumbered(self.batch, range(n * count, (n + 1) * count)) for n in range(len(variants))]
        stacked = replace(self.batch, rows=[row for copy in copies for row in copy.rows])
        changed_mlps = {layer for reach in reaches for layer in reach.mlps}
        with ExitStack() as stack:
            stack.enter_context(variants[0].in_force(self.model))
            for replay in self.replays:
                stack.enter_context(replay.playing(reaches[0].start, changed_mlps))
            for hook_point in {patch.hook_point for variant in variants for patch in variant.patches}:
                stack.enter_context(hook(self.model, *hook_point, partial(self._patched, hook_point, variants)))
            logprobs = checked_forward(self.model, (), (requests * len(variants), stacked)).logprobs
        return logprobs.view(len(variants), -1).float().cpu()

    def _patched(self, hook_point: HookPoint, variants: Sequence[Variant], old: Tensor) -> Tensor:
        new = old.reshape(len(variants), *self._kinds.shape, -1).clone()
        for states, variant in zip(new, variants, strict=True):
            for patch in variant.patches:
                if patch.hook_point == hook_point:
                    patch.write(self.model, states, self._kinds, self.source_values)
        return new.view(old.shape)
