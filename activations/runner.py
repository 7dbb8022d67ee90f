"""Answer any number of requests: from the store where it can, from the model for the rest."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm
from transformers import DynamicCache

from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.passes import FINAL, Outputs, Request, Work, batch_size, forward, split_work
from vestige.activations.forward.sinks import OUTSIZED
from vestige.activations.forward.sites import HookPoint
from vestige.activations.generation.stepping import Stepper
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model
from vestige.activations.store.fingerprint import is_altered
from vestige.activations.store.shards import Store
from vestige.activations.store.table import Table

_DETAIL_ROWS = 16
_LEAST_VARIANCE = 1e-6  # as in OpenUnlearning


@dataclass(frozen=True)
class Results:
    """On the CPU, or mapped from disk. The rows of `states` follow the requests; `logprobs` has a tensor a request."""

    states: dict[HookPoint, Float[Tensor, "row width"]]
    logprobs: list[Float[Tensor, " token"]]
    details: list[Float[Tensor, "token 2"]]  # on request: see `token_details`
    sinks: list[Bool[Tensor, " token"]] = field(default_factory=list)  # a tensor a request, empty unless it asks


@torch.no_grad()
def run(
    model: Model,
    requests: Sequence[Request],
    hook_points: Sequence[HookPoint] = (),
    *,
    store: Store | None = None,
    packing: bool = True,
    batch_tokens: int | None = None,
    label: str = "running",
    details: bool = False,
    stepper: Stepper | None = None,
    narrow: bool = False,
) -> Results:
    """States come in at least float32, or with `narrow` in the model's own precision.

    Each pass is also the prefill of the replies in `stepper`, so that their prompts need not be run again.
    """
    if batch_tokens is not None and batch_tokens < 1:
        raise ValueError(f"batch_tokens must be at least 1, got {batch_tokens}")
    if is_altered(model):
        store = None
    names = {hook_point: f"{hook_point[0]}.{hook_point[1]}" for hook_point in hook_points}
    states, scores, sinks = _tables(requests, list(names.values()), store, details, narrow)

    options: dict[str, Any] = {"packing": packing, "batch_tokens": batch_tokens, "details": details}
    live = _Live(partial(run, model, label="checking the store", **options), requests, names)
    refuted = set(store.trust.refuted) if store else set()
    lacks_scores = np.asarray(scores.recall(live.scores).any(1))
    lacks_sinks = np.asarray(sinks.recall(live.sinks).any(1))
    lacks_states = states.recall(live.states)
    if store and store.trust.refuted != refuted:  # so what passed an earlier check is in doubt too
        return run(model, requests, hook_points, store=store, label=label, stepper=stepper, narrow=narrow, **options)

    groups = _by_missing_states(requests, hook_points, lacks_states, lacks_scores | lacks_sinks)
    bar = tqdm(total=sum(map(len, groups.values())), desc=label, unit="text", delay=2, leave=False)
    with states.saving(), scores.saving(), sinks.saving(), bar:
        for needed, indices in groups.items():
            todo = {i: _trim(requests[i], bool(needed), lacks_scores[i]) for i in indices}
            split = partial(split_work, model, todo, packing)
            do = partial(checked_forward, model, needed, stepper=stepper)
            for done, outputs in shrinking(indices, batch_tokens or batch_size(model, requests), split, do):
                states.put(done, {names[hook_point]: values for hook_point, values in outputs.states.items()})
                extra = {"details": token_details(outputs)} if details else {}
                scores.put([i for i in done if lacks_scores[i]], {"logprob": outputs.logprobs, **extra})
                if len(outputs.sinks):
                    sinks.put(done, {"sink": outputs.sinks})
                bar.update(len(done))
                del outputs  # or its logits would be held beside the next batch's
                if stepper is not None:
                    stepper.advance()
    return Results(
        states={hook_point: states.fields[name] for hook_point, name in names.items()},
        logprobs=_by_request(scores, "logprob", torch.empty(0)),
        details=_by_request(scores, "details", torch.empty(0, 2)) if details else [],
        sinks=_by_request(sinks, "sink", torch.empty(0)) if sinks.fields else [],
    )


def _tables(
    requests: Sequence[Request], state_names: list[str], store: Store | None, details: bool, narrow: bool
) -> tuple[Table, Table, Table]:
    """Empty tables for the requests' states, scores and attention sinks. Their entries are the store's keys."""
    states = Table(
        kind="activations",
        entries=[_state_key(request) for request in requests],
        counts=[request.n_rows for request in requests],
        names=state_names,
        store=store,
        least=None if narrow else torch.float32,
    )
    scores = Table(
        kind="logprobs",
        entries=[(request.ids, request.scored) for request in requests],
        counts=[len(request.scored) for request in requests],
        names=["logprob", "details"] if details else ["logprob"],
        store=store,
    )
    sinks = Table(
        kind="sinks",
        entries=[(request.ids, OUTSIZED) for request in requests],
        counts=[len(request.ids) if request.sinks else 0 for request in requests],
        names=["sink"],
        store=store,
    )
    return states, scores, sinks


def _by_missing_states(
    requests: Sequence[Request],
    hook_points: Sequence[HookPoint],
    lacks_states: Bool[np.ndarray, "request hook_point"],
    lacks_others: Bool[np.ndarray, " request"],
) -> dict[tuple[HookPoint, ...], list[int]]:
    """Group the requests that must run by the states that they lack, so that no layer or text is computed twice."""
    groups: dict[tuple[HookPoint, ...], list[int]] = defaultdict(list)
    for index, lacks in enumerate(lacks_states):
        if not (lacks.any() or lacks_others[index]):
            continue
        if requests[index].n_rows:
            groups[tuple(compress(hook_points, lacks))].append(index)
        else:  # one that reads nothing joins those that read everything, to share their prefixes
            groups[tuple(hook_points)].append(index)
    return groups


def _by_request(table: Table, name: str, empty: Tensor) -> list[Tensor]:
    return list(table.fields.get(name, empty).split(list(table.counts)))


@dataclass(frozen=True)
class _Live:
    """What the model itself gives for some of the requests, to check a store against."""

    run: Callable[..., Results]
    requests: Sequence[Request]
    names: dict[HookPoint, str]

    def states(self, entries: list[int]) -> dict[str, Tensor]:
        results = self.run([_trim(self.requests[i], read=True, scored=False) for i in entries], list(self.names))
        return {name: results.states[hook_point] for hook_point, name in self.names.items()}

    def scores(self, entries: list[int]) -> dict[str, Tensor]:
        results = self.run([_trim(self.requests[i], read=False, scored=True) for i in entries])
        details = {"details": torch.cat(results.details)} if results.details else {}
        return {"logprob": torch.cat(results.logprobs), **details}

    def sinks(self, entries: list[int]) -> dict[str, Tensor]:
        results = self.run([_trim(self.requests[i], read=False, scored=False) for i in entries])
        return {"sink": torch.cat(results.sinks)}


def _state_key(request: Request) -> tuple[object, ...]:
    """A mean that leaves sinks out is never served by one that does not."""
    key = (request.ids, request.read, request.pool)
    return (*key, OUTSIZED) if request.pool and request.sinks else key


def token_details(outputs: Outputs) -> Float[Tensor, "token 2"]:
    """For each scored token: 1 if it is the likeliest, and its log-probability as a standard score (for Min-K++)."""
    if not len(outputs.logprobs):
        return outputs.logprobs.new_empty(0, 2)
    parts = []
    for block in outputs.distributions.split(_DETAIL_ROWS):
        logprobs = block.clamp(min=-1e4)  # a banned token has a probability of 0 either way
        probabilities = logprobs.exp()
        mean = (probabilities * logprobs).sum(-1)
        variance = logprobs.sub_(mean[:, None]).square_().mul_(probabilities).sum(-1)
        parts.append((block.argmax(-1), mean, variance.clamp(min=_LEAST_VARIANCE).sqrt()))
    likeliest, mean, deviation = (torch.cat(part)[outputs.predictor_of] for part in zip(*parts, strict=True))
    return torch.stack([(likeliest == outputs.targets).to(mean), (outputs.logprobs - mean) / deviation], dim=1)


def checked_forward(
    model: Model, hook_points: Sequence[HookPoint], work: Work, stepper: Stepper | None = None
) -> Outputs:
    """A pass that refuses non-finite results, and that begins any of the stepper's replies whose prompts it holds."""
    positions = [] if stepper is None else stepper.positions_needed(*work)
    outputs = forward(model, *work, hook_points, cache=DynamicCache() if positions else None, also_at=positions)
    _check_finite(model, outputs)
    if stepper is not None and positions:
        stepper.prefill_from(*work, outputs)
    return outputs


def _trim(request: Request, read: bool, scored: bool) -> Request:
    """The request, with its states only if `read`, and its scores only if `scored`."""
    kept_read = request.read if read else ()
    kept_scored = request.scored if scored else ()
    return Request(request.ids, kept_read, request.pool and read, kept_scored, request.prompt_length, request.sinks)


def _check_finite(model: Model, outputs: Outputs) -> None:
    hint = "its weights are broken" if model.module.dtype == torch.float32 else "try dtype='float32'"
    # One test of the sums, since each test makes the host wait for a GPU.
    sums = [values.sum(dtype=torch.float32) for values in (outputs.logprobs, *outputs.states.values())]
    if torch.stack(sums).isfinite().all():
        return
    for hook_point in sorted(outputs.states, key=lambda hook_point: (hook_point == FINAL, hook_point[1])):
        if not outputs.states[hook_point].isfinite().all():
            where = "after the final norm" if hook_point == FINAL else f"at layer {hook_point[1]} ({hook_point[0]})"
            raise UnfitModel(f"{model.name} has non-finite activations {where}: {hint}")
    if not outputs.logprobs.isfinite().all():
        raise UnfitModel(f"{model.name} gives non-finite log-probabilities: {hint}")
