"""Choose tokens one after another, in the quickest way that is exact for an architecture and its edits."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache

from vestige.activations.edits import active, located, positional
from vestige.activations.faults import UnfitModel
from vestige.activations.forward import Request, batches, forward, runs_users_code
from vestige.activations.memory import shrinking
from vestige.activations.models import Model
from vestige.activations.packing import pack_limit
from vestige.activations.sampling import Sampler, Stream
from vestige.activations.tokens import Ids, common_prefix

UNUSED = -1  # fills a reply's row after its last token
# These override what a checkpoint's generation config asks for.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "forced_eos_token_id": None,
    "suppress_tokens": None,
    "bad_words_ids": None,
    "return_dict_in_generate": False,
}


def decoded(
    model: Model,
    todo: list[int],
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    stops: list[int],
    size: int,
    sampler: Sampler | Stream | None = None,
) -> Iterator[tuple[list[int], Tensor]]:
    def split(left: list[int], most: int) -> Iterator[tuple[list[int], tuple[list[int], bool]]]:
        return ((batch[0], batch) for batch in _batches(model, left, prompts, budgets, most))

    def decode(batch: tuple[list[int], bool]) -> Tensor:
        indices, padded = batch
        own = None if sampler is None else sampler.part(indices)
        return _decoder(model, padded)(model, [prompts[i] for i in indices], budgets[indices[0]], stops, own)

    return shrinking(todo, size, split, decode)


def _batches(
    model: Model, todo: list[int], prompts: Sequence[Ids], budgets: Sequence[int], size: int
) -> Iterator[tuple[list[int], bool]]:
    """Padding is exact just where packing is. Elsewhere, and under a hook, only prompts of one length share a batch."""
    limit = 0 if runs_users_code(model) else pack_limit(model.config)
    kinds: dict[tuple[int, int | None], list[int]] = defaultdict(list)
    for index in sorted(todo, key=lambda i: -len(prompts[i])):
        length = len(prompts[index])
        budget = budgets[index]
        kinds[budget, None if length + budget <= limit else length].append(index)
    for (_, even_length), indices in kinds.items():
        for start in range(0, len(indices), size):
            yield indices[start : start + size], even_length is None


def _decoder(model: Model, padded: bool) -> Callable[..., Tensor]:
    edits = active(model)
    if any(edit.source for edit in edits) or (not padded and not all(edit.everywhere for edit in edits)):
        return _decode_afresh
    return _decode_padded if padded else _decode_even


def _decode_afresh(
    model: Model, prompts: list[Ids], budget: int, stops: list[int], sampler: Sampler | Stream | None = None
) -> Tensor:
    """Run each whole sequence again for every new token, for the edits that cannot follow a cache."""
    tokens = torch.full((len(prompts), budget), UNUSED)
    alive = list(range(len(prompts)))
    for step in range(budget):
        texts = [(*prompts[i], *tokens[i, :step].tolist()) for i in alive]
        requests = [Request(ids, scored=(len(ids),), prompt=len(ids) - step) for ids in texts]
        for batch in batches(model, requests):
            outputs = forward(model, requests, batch, ())
            chosen = _likeliest(model, outputs.distributions)[outputs.predictor_of]
            if sampler is not None:
                writing = [alive[index] for index in outputs.order]
                chosen = sampler.draw(outputs.distributions, outputs.predictor_of, writing, step)
            for index, token in zip(outputs.order, chosen.tolist(), strict=True):
                tokens[alive[index], step] = UNUSED if token in stops else token
        if not (alive := [i for i in alive if tokens[i, step] != UNUSED]):
            break
    return tokens


def _decode_padded(
    model: Model, prompts: list[Ids], budget: int, stops: list[int], sampler: Sampler | Stream | None = None
) -> Tensor:
    """Run the prompts' shared prefix once, pad between it and the rest, and drop each row as it finishes.

    Samples that have had the same prompt and the same tokens so far share a row.
    """
    numbers = {ids: number for number, ids in enumerate(dict.fromkeys(prompts))}
    row_of = torch.tensor([numbers[ids] for ids in prompts], device=model.device)
    prompts = list(numbers)
    device = model.device
    longest = max(map(len, prompts))
    shared = min(common_prefix(prompts), min(map(len, prompts)) - 1)
    cache = DynamicCache()
    # Newer releases of transformers have renamed this argument.
    renamed = "cache" in inspect.signature(model.module.get_decoder().forward).parameters
    caching = {"cache" if renamed else "past_key_values": cache, "use_cache": True, "logits_to_keep": 1}
    edits = positional(model)
    shared = 0 if edits else shared  # an edit may fall on the prefix in some rows only
    if shared:
        prefix = torch.tensor([prompts[0][:shared]], device=device)
        model.module(input_ids=prefix, **caching)
        cache.batch_repeat_interleave(len(prompts))
    ids = torch.tensor([(0,) * (longest - len(p)) + p[shared:] for p in prompts], device=device)
    mask = torch.tensor([[1] * shared + [0] * (longest - len(p)) + [1] * (len(p) - shared) for p in prompts])
    mask = mask.to(device)
    stop_ids = torch.tensor(stops, dtype=torch.long, device=device)
    tokens = torch.full((len(row_of), budget), UNUSED, device=device)
    alive = torch.arange(len(row_of), device=device)
    for step in range(budget):
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with located({edit: edit.covers(places, prompts) for edit in edits}):
            logits = model.module(input_ids=ids, attention_mask=mask, position_ids=places, **caching).logits[:, -1]
        logits = logits.to(device)
        chosen = _likeliest(model, logits)[row_of]
        if sampler is not None:
            chosen = sampler.draw(logits, row_of, alive.tolist(), step)
        if not len(going := (~torch.isin(chosen, stop_ids)).nonzero()[:, 0]):
            break
        alive = alive[going]
        chosen = chosen[going]
        size = logits.shape[1]
        tokens[alive, step] = chosen
        branches, row_of = (row_of[going] * size + chosen).unique(return_inverse=True)
        if not (parents := branches // size).equal(torch.arange(len(mask), device=device)):
            cache.batch_select_indices(parents)
            mask = mask[parents]
            prompts = [prompts[row] for row in parents.tolist()] if edits else prompts
        ids = (branches % size)[:, None]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return tokens


def _decode_even(
    model: Model, prompts: list[Ids], budget: int, stops: list[int], sampler: Sampler | Stream | None = None
) -> Tensor:
    """Prompts of one length, decoded by transformers, which knows each architecture's kind of cache."""
    ids = torch.tensor(prompts, device=model.device)

    def check(_: object, args: object, logits: Tensor) -> None:
        _likeliest(model, logits[:, -1])

    def only_the_drawn(so_far: Tensor, logits: Tensor) -> Tensor:
        assert sampler is not None
        rows = torch.arange(len(logits), device=logits.device)
        drawn = sampler.draw(logits, rows, rows.tolist(), so_far.shape[1] - ids.shape[1])
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[:, None], 0.0)

    # transformers runs the head at the last token alone, but a user's hook may expect a row for each.
    bare = model.module.get_base_model() if hasattr(model.module, "get_base_model") else model.module
    narrows = "logits_to_keep" in inspect.signature(bare.forward).parameters
    whole_head = {"logits_to_keep": 0} if narrows and runs_users_code(model) else {}
    with model.layout.head.register_forward_hook(check):
        new = model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=budget,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            logits_processor=None if sampler is None else [only_the_drawn],
            **_GREEDY,
            **whole_head,
        )[:, ids.shape[1] :]
    ended = torch.isin(new, torch.tensor(stops, dtype=torch.long, device=new.device)).cumsum(1) > 0
    return torch.nn.functional.pad(new.masked_fill(ended, UNUSED), (0, budget - new.shape[1]), value=UNUSED)


def _likeliest(model: Model, logits: Tensor) -> Tensor:
    best, chosen = logits.max(-1)
    if not best.isfinite().all():
        raise UnfitModel(f"{model.name} gives non-finite logits: its weights are broken, or it needs float32")
    return chosen
