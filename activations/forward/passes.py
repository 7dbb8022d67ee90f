"""One forward pass over one batch, which keeps only the activations and log-probabilities that were asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from vestige.activations.forward.edits import Edit, active, located, positional
from vestige.activations.forward.kv_cache import caching
from vestige.activations.forward.memory import room
from vestige.activations.forward.packing import MARK, Batch, ordinary_plan, pack_limit, plan
from vestige.activations.forward.recording import Recorder
from vestige.activations.forward.sinks import sinks_of_text
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model, evaluating
from vestige.activations.text.tokens import Ids

FINAL: HookPoint = ("final", -1)  # what the output head reads: the last residual, after the final norm

_CPU_TOKENS = 1024
_GPU_TOKENS = 16384
_NORMALISED_ROWS = 8
_PARTS = {"resid_mid": ("resid_pre", "attn_out")}


@dataclass(frozen=True)
class Request:
    """What is wanted of one sequence: activations at `read` (their mean if `pool`), log-probabilities at `scored`."""

    ids: Ids
    read: Ids = ()
    pool: bool = False
    scored: Ids = ()
    prompt: int | None = None  # how many of the ids are the prompt; by default those before the first that is scored
    sinks: bool = False  # whether to find the sequence's attention sinks, which a mean then leaves out

    @property
    def prompt_length(self) -> int:
        return self.prompt or min(self.scored, default=len(self.ids))

    @property
    def needed(self) -> Ids:
        """The tokens that must be run. One that is scored need not be: the token before it predicts it."""
        if self.sinks:
            return self.ids
        return self.ids[: max(max(self.read, default=0) + 1, max(self.scored, default=0))]

    @property
    def n_rows(self) -> int:
        return 1 if self.pool else len(self.read)

    def pooled(self, sinks: Sequence[bool]) -> Ids:
        """The positions that enter its mean. Where only sinks are read, there is nothing else to take."""
        return tuple(position for position in self.read if not sinks[position]) or self.read


@dataclass(frozen=True)
class Outputs:
    """Results for the requests in `order`, one after another, on the model's device.

    A state is in the model's own precision, unless it is a sum or a mean. All else is in at least float32.
    """

    order: list[int]
    states: dict[HookPoint, Float[Tensor, "row width"]]
    logprobs: Float[Tensor, " token"]
    distributions: Float[Tensor, "predictor vocabulary"]  # log-probabilities, once for each distinct prefix
    predictor_of: Int[Tensor, " token"]
    targets: Int[Tensor, " token"]
    predictors: list[int]  # where each distribution's token lies in the batch
    cache: DynamicCache | None
    sinks: Bool[Tensor, " token"]  # for every token of the requests that ask for them, on the CPU
    logits: Float[Tensor, "predictor vocabulary"] | None = None  # only on request, since they are large


Work = tuple[list[Request], Batch]


def runs_users_code(model: Model) -> bool:
    """Whether a user's hook sees this model's batches, in the model itself or in one that it is patched from."""
    sources = [edit.source for edit in active(model) if edit.source]
    return any(is_hooked(one.module) for one in (model, *sources))


def batch_size(model: Model, requests: Sequence[Request]) -> int:
    return tokens_at_once(model.config, model.device, requests, room(model.device))


def tokens_at_once(config: Any, device: torch.device, requests: Sequence[Request], free: int) -> int:
    """Tokens in a batch, by default: what is quick and fits, but enough for long texts to share a prefix."""
    logits = config.vocab_size if any(request.scored for request in requests) else 0
    # In float32: a token's activations at every layer. Its logits may be held in half precision too.
    token_bytes = 4 * config.hidden_size * (config.num_hidden_layers + 16) + 6 * logits
    quickest = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
    longest = max((len(request.ids) for request in requests), default=1)
    return max(min(quickest, free // token_bytes), 2 * longest)


def batches(model: Model, requests: Sequence[Request], tokens: int | None = None, packing: bool = True) -> list[Batch]:
    """Two requests share a token only if every edit in force treats it alike in both."""
    if runs_users_code(model):
        return ordinary_plan([request.ids for request in requests], tokens or batch_size(model, requests))
    sequences = [request.needed for request in requests]
    for number, edit in enumerate(positional(model)):
        for index, request in enumerate(requests):
            edited = _covered(edit, request, len(sequences[index])).tolist()
            marks = [MARK << number if is_edited else 0 for is_edited in edited]
            sequences[index] = tuple(token + mark for token, mark in zip(sequences[index], marks, strict=True))
    sources = [edit.source for edit in active(model) if edit.source]
    packing = packing and all(pack_limit(source.config) >= pack_limit(model.config) for source in sources)
    # A GPU's models are wide enough that attention is a small part, and a bridge has an attention of its own.
    blockwise = model.device.type == "cpu" and model.wrapper is None
    return plan(sequences, model.config, tokens or batch_size(model, requests), packing, blockwise)


def split_work(
    model: Model, requests: dict[int, Request], packing: bool, left: list[int], tokens: int
) -> Iterator[tuple[list[int], Work]]:
    """Batch the requests that are `left`, and say which of them each batch holds."""
    listed = [requests[index] for index in left]
    for batch in batches(model, listed, tokens, packing):
        yield [left[index] for row in batch.rows for index in row.paths], (listed, batch)


def forward(
    model: Model,
    requests: Sequence[Request],
    batch: Batch,
    hook_points: Sequence[HookPoint],
    keep_logits: bool = False,
    cache: DynamicCache | None = None,
    also_at: Sequence[int] = (),
) -> Outputs:
    """Run a batch made from the requests' ids. Gradients flow unless the caller has turned them off.

    An empty `cache` gets the batch's keys and values. `also_at` are further tokens at which to run the head.
    """
    paths = batch.paths()
    device = model.device
    order = list(paths)

    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    read = indices([paths[i][position] for i in order for position in requests[i].read])
    # A position just past the end has a distribution, but no token of its own to score.
    targets = indices([(requests[i].ids[p : p + 1] or (0,))[0] for i in order for p in requests[i].scored])
    scoring = [paths[i][position - 1] for i in order for position in requests[i].scored]
    predictors = sorted({*scoring, *also_at})
    numbers = {place: number for number, place in enumerate(predictors)}
    predictor_of = indices([numbers[place] for place in scoring])
    predictor_index = indices(predictors)

    parts = {(part, layer) for site, layer in hook_points for part in _PARTS.get(site, (site,))}
    finding_sinks = [i for i in order if requests[i].sinks]
    needs_whole_pass = bool(scoring) or cache is not None
    recorder = Recorder(model, parts, read, finds_sinks=bool(finding_sinks), stops_early=not needs_whole_pass)
    masks = {edit: edited_tokens(edit, requests, batch) for edit in positional(model)}
    with evaluating(model), located(masks):
        logits = recorder.watch(partial(_logits_at, model, batch, predictor_index, cache))
    if logits is None:
        distributions = torch.empty(0, model.config.vocab_size, device=device)
    elif keep_logits or logits.requires_grad:
        distributions = logits.log_softmax(-1)
    else:
        distributions = _normalised(logits)

    by_layer = recorder.residual_lengths()
    sinks = {i: sinks_of_text(by_layer[paths[i]]) for i in finding_sinks}
    states = recorder.states
    if any(requests[i].pool for i in order):
        _pool(states, {i: requests[i] for i in order}, sinks)
    for site, layer in hook_points:
        if site == "resid_mid":
            states[site, layer] = widened(states["resid_pre", layer]) + states["attn_out", layer]
    return Outputs(
        order=order,
        states={hook_point: states[hook_point] for hook_point in hook_points},
        logprobs=distributions[predictor_of, targets],
        distributions=distributions,
        predictor_of=predictor_of,
        targets=targets,
        predictors=predictors,
        cache=cache,
        sinks=torch.cat([torch.empty(0, dtype=torch.bool), *sinks.values()]),
        logits=logits if keep_logits else None,
    )


def _logits_at(
    model: Model, batch: Batch, predictors: Int[Tensor, " predictor"], cache: DynamicCache | None
) -> Float[Tensor, "predictor vocabulary"]:
    def narrow_head(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        return (args[0].flatten(0, -2)[predictors.to(args[0].device)][None],)

    arguments = batch.inputs(model) | caching(model, cache)
    if batch.ordinary:
        logits = model.module(**arguments).logits
        logits = logits.flatten(0, 1)[predictors.to(logits.device)]
    else:
        # Narrowing the head's input, rather than calling it ourselves, keeps each model's own scaling and capping.
        with model.layout.head.register_forward_pre_hook(narrow_head):
            logits = model.module(**arguments).logits[0]
    return widened(logits).to(model.device)


def check_site(model: Model, site: str, layers: Sequence[int]) -> None:
    """Refuse a site that the architecture lacks."""
    if site not in ("resid_mid", "attn_out", "mlp_out"):
        return
    layout = model.layout
    layout.check_parts()
    kind = model.config.model_type
    if site == "resid_mid" and any(layout.anatomy.blocks[layer].parallel for layer in layers):
        raise ValueError(f"{kind} runs attention and MLP side by side, so it has no resid_mid")
    has_both = all(layout.attention[layer] is not None and layout.mlp[layer] is not None for layer in layers)
    if has_both and site == "resid_mid":
        has_both = layout.anatomy.streams == 1 and _adds_up(model, layers[0])
    if not has_both:
        raise ValueError(f"a {kind} block is not a sum of attention and MLP, so it has no {site}: use resid_post")


@torch.no_grad()
def _adds_up(model: Model, layer: int) -> bool:
    """Whether, on three tokens, a block's output is its input plus what attention and the MLP give."""
    request = Request(ids=(1, 2, 3), read=(0, 1, 2))
    hook_points = [(part, layer) for part in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
    outputs = []

    def keep(_: Any, __: Any, out: Any) -> None:
        outputs.append((out if isinstance(out, Tensor) else out[0]).clone())  # a user's hook may write into it

    # An edit changes the block's output, so that is read before any edit is.
    with model.layout.blocks[layer].register_forward_hook(keep, prepend=True):
        states = forward(model, [request], plan([request.ids], model.config, 3)[0], hook_points).states
    parts = [widened(states[hook_point]) for hook_point in hook_points[:3]]
    whole = outputs[0][0].to(parts[0])
    tolerance = max(1e-4, 4 * torch.finfo(model.module.dtype).eps) * sum(part.norm() for part in parts)
    return not (sum(parts) - whole).norm() > tolerance  # non-finite values pass here, to be reported as such


def edited_tokens(edit: Edit, requests: Sequence[Request], batch: Batch) -> Tensor:
    edited = torch.zeros(len(batch.rows) * batch.length, dtype=torch.bool)
    for index, path in batch.paths().items():
        edited[path] = _covered(edit, requests[index], len(path))
    return edited.view(len(batch.rows), -1)


def _covered(edit: Edit, request: Request, length: int) -> Tensor:
    return edit.covers(torch.arange(length)[None], [request.ids[: request.prompt_length]])[0]


def _pool(seen: dict[HookPoint, Tensor], requests: dict[int, Request], sinks: dict[int, Tensor]) -> None:
    """In place of the rows of each request that pools, put their mean."""
    counted = []
    counts = []
    for index, request in requests.items():
        kept = set(request.read)
        if request.pool and request.sinks:
            kept = set(request.pooled(sinks[index].tolist()))
        counted += [position in kept for position in request.read]
        if request.pool:
            counts.append(len(kept))
        else:
            counts += [1] * len(request.read)
    rows = torch.tensor(counted).nonzero()[:, 0]
    for hook_point, states in seen.items():
        seen[hook_point] = _means(widened(states[rows.to(states.device)]), counts)


def _means(rows: Tensor, counts: list[int]) -> Tensor:
    place = "cpu" if rows.device.type == "mps" else rows.device  # which has no segment_reduce
    return torch.segment_reduce(rows.to(place), "mean", lengths=torch.tensor(counts, device=place)).to(rows.device)


def _normalised(logits: Tensor) -> Tensor:
    """`log_softmax` in place, since the logits are a pass's largest array."""
    rows = _NORMALISED_ROWS if logits.device.type == "cpu" else 64 * _NORMALISED_ROWS
    for block in logits.split(rows):
        block.copy_(block.log_softmax(-1))
    return logits


def widened(values: Tensor) -> Tensor:
    """In at least float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
