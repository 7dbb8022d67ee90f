"""Generation in batches."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import DynamicCache

from vestige.activations.edits import active, located, positional
from vestige.activations.forward import Request, batches, forward
from vestige.activations.memory import room, shrinking
from vestige.activations.models import Model, Source, context_length, evaluating, load
from vestige.activations.packing import pack_limit
from vestige.activations.store import Store, StorePath, Table
from vestige.activations.tokens import Chat, Encoder, Ids, as_texts, common_prefix

_Jitter = Callable[[Tensor], Tensor]

_DEFAULT_NEW_TOKENS = 64
_CPU_ROWS = 128
_GPU_ROWS = 512
_UNUSED = -1  # fills a reply's row after its last token
# These override what a checkpoint's generation config asks for.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_eos_token_id": None,
    "suppress_tokens": None,
    "bad_words_ids": None,
    "return_dict_in_generate": False,
}


def generate(
    model: Source,
    prompts: str | Iterable[str],
    *,
    chat: Chat = False,
    max_new_tokens: int | None = None,
    store: StorePath | None = None,
    batch_size: int | None = None,
) -> list[str]:
    """Each prompt's greedy continuation, up to the end of the turn, without the prompt or special tokens.

    `max_new_tokens` is 64 by default, or as many as the context has room for. A checkpoint's own sampling settings and
    repetition penalty are ignored, so that all models are decoded alike. A batch is by default as large as fits.

    >>> vg.generate(original, [prompt], max_new_tokens=4)
    ['place3']
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    listed, model = as_texts(prompts, "prompts"), load(model)
    encoder = Encoder(model.tokenizer, model.config, chat)
    ids = encoder.prompts(listed)
    budgets = token_budgets(ids, context_length(model.config), max_new_tokens, _DEFAULT_NEW_TOKENS)
    return replies(model, encoder, ids, budgets, store=Store.open(store, model), batch_size=batch_size)


def token_budgets(prompts: Sequence[Ids], context: int | None, asked: int | None, default: int) -> list[int]:
    """New tokens for each prompt. Only the default gives way to the context; a number asked for is met or refused."""
    if asked is not None and asked < 1:
        raise ValueError(f"max_new_tokens must be at least 1, got {asked}")
    if context is None:
        return [asked or default] * len(prompts)
    longest = max(map(len, prompts))
    if longest + (asked or 1) > context:
        raise ValueError(f"a prompt of {longest} tokens and {asked or 1} new ones exceed the context of {context}")
    return [asked or min(default, context - len(ids)) for ids in prompts]


@torch.no_grad()
def replies(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    *,
    store: Store | None = None,
    batch_size: int | None = None,
    label: str = "generating",
) -> list[str]:
    stops, store = _stop_tokens(model, encoder), None if active(model) else store
    asked = list(zip(prompts, budgets, strict=True))
    distinct = list(dict.fromkeys(asked))
    prompts, budgets = [ids for ids, _ in distinct], [budget for _, budget in distinct]
    table = Table("replies", [(*entry, stops) for entry in distinct], budgets, ["token"], store)
    todo = table.recall()[:, 0].nonzero()[0].tolist()
    bar = tqdm(total=len(todo), desc=label, unit="text", delay=2, leave=False)
    with bar, table.saving(), evaluating(model):
        for indices, tokens in _decoded(model, todo, prompts, budgets, stops, batch_size or _rows(model, distinct)):
            table.put(indices, {"token": tokens.flatten()})
            bar.update(len(indices))
    rows = dict(zip(distinct, table.fields["token"].split(list(budgets)), strict=True))
    return [encoder.reply(entry[0], rows[entry][rows[entry] != _UNUSED].tolist()) for entry in asked]


@torch.no_grad()
def sampled_lines(model: Model, prompts: Sequence[str], budget: int, temperature: float, seed: int) -> list[str]:
    """A random continuation of each plain prompt, to the end of its line. The global random state is left alone."""
    encoder = Encoder(model.tokenizer, model.config, chat=False)
    ids, generator = encoder.prompts(prompts), torch.Generator(model.device).manual_seed(seed)
    budgets = token_budgets(ids, context_length(model.config), None, budget)
    stops, lines = sorted({*_stop_tokens(model, encoder), *line_ends(model.tokenizer)}), {}

    def jitter(logits: Tensor) -> Tensor:
        """The likeliest token under Gumbel noise is a sample."""
        return logits.float() - temperature * torch.empty_like(logits).float().exponential_(generator=generator).log()

    with evaluating(model), tqdm(total=len(ids), desc="writing", unit="text", delay=2, leave=False) as bar:
        for indices, tokens in _decoded(model, list(range(len(ids))), ids, budgets, stops, 64, jitter):
            for index, row in zip(indices, tokens, strict=True):
                lines[index] = model.tokenizer.decode(row[row != _UNUSED], skip_special_tokens=True)
            bar.update(len(indices))
    return [lines[index] for index in range(len(ids))]


def line_ends(tokenizer: Any) -> list[int]:
    """The tokens that are a line break and nothing else."""
    encoded = tokenizer(["\n", "\n\n"], add_special_tokens=False)["input_ids"]
    return [ids[-1] for ids in encoded if ids and set(tokenizer.decode(ids[-1:])) == {"\n"}]


def _rows(model: Model, asked: Sequence[tuple[Ids, int]]) -> int:
    """As many prompts as there is room for the keys and values of."""
    config, longest = model.config, max(len(ids) + budget for ids, budget in asked)
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    row_bytes = 2 * model.n_layers * width * longest * model.module.dtype.itemsize + 4 * config.vocab_size
    return max(1, min(_CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS, room(model.device) // row_bytes))


def _stop_tokens(model: Model, encoder: Encoder) -> list[int]:
    declared = model.module.generation_config.eos_token_id
    stops = {*(declared if isinstance(declared, list) else [declared]), encoder.tokenizer.eos_token_id}
    return sorted(stop for stop in stops | set(encoder.end_of_answer()) if stop is not None)


def _decoded(
    model: Model,
    todo: list[int],
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    stops: list[int],
    size: int,
    jitter: _Jitter | None = None,
) -> Iterator[tuple[list[int], Tensor]]:
    def split(left: list[int], most: int) -> Iterator[tuple[list[int], tuple[list[int], bool]]]:
        return ((batch[0], batch) for batch in _batches(model, left, prompts, budgets, most))

    def decode(batch: tuple[list[int], bool]) -> Tensor:
        indices, padded = batch
        return _decoder(model, padded)(model, [prompts[i] for i in indices], budgets[indices[0]], stops, jitter)

    return shrinking(todo, size, split, decode)


def _batches(
    model: Model, todo: list[int], prompts: Sequence[Ids], budgets: Sequence[int], size: int
) -> Iterator[tuple[list[int], bool]]:
    """Padding is exact just where packing is. Elsewhere only prompts of one length share a batch."""
    limit = pack_limit(model.config)
    kinds: dict[tuple[int, int | None], list[int]] = defaultdict(list)
    for index in sorted(todo, key=lambda i: -len(prompts[i])):
        length, budget = len(prompts[index]), budgets[index]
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
    model: Model, prompts: list[Ids], budget: int, stops: list[int], jitter: _Jitter | None = None
) -> Tensor:
    """Run each whole sequence again for every new token, for the edits that cannot follow a cache."""
    tokens, alive = torch.full((len(prompts), budget), _UNUSED), list(range(len(prompts)))
    for step in range(budget):
        texts = [(*prompts[i], *tokens[i, :step].tolist()) for i in alive]
        requests = [Request(ids, scored=(len(ids),), prompt=len(ids) - step) for ids in texts]
        for batch in batches(model, requests):
            outputs = forward(model, requests, batch, ())
            logits = outputs.distributions[outputs.predictor_of]
            chosen = _likeliest(model, jitter(logits) if jitter else logits).tolist()
            for index, token in zip(outputs.order, chosen, strict=True):
                tokens[alive[index], step] = _UNUSED if token in stops else token
        if not (alive := [i for i in alive if tokens[i, step] != _UNUSED]):
            break
    return tokens


def _decode_padded(
    model: Model, prompts: list[Ids], budget: int, stops: list[int], jitter: _Jitter | None = None
) -> Tensor:
    """Run the prompts' shared prefix once, pad between it and the rest, and drop each row as it finishes."""
    device, longest = model.device, max(map(len, prompts))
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
    mask, stop_ids = mask.to(device), torch.tensor(stops, dtype=torch.long, device=device)
    tokens = torch.full((len(prompts), budget), _UNUSED, device=device)
    alive, lengths = torch.arange(len(prompts), device=device), mask.sum(1)
    for step in range(budget):
        places = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with located({edit: edit.covers(places, lengths[alive, None]) for edit in edits}):
            logits = model.module(input_ids=ids, attention_mask=mask, position_ids=places, **caching).logits[:, -1]
        chosen = _likeliest(model, jitter(logits) if jitter else logits).to(device)
        going = (~torch.isin(chosen, stop_ids)).nonzero()[:, 0]
        if len(going) < len(alive):
            if not len(going):
                break
            cache.batch_select_indices(going)
            alive, chosen, mask = alive[going], chosen[going], mask[going]
        tokens[alive, step] = chosen
        ids, mask = chosen[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
    return tokens


def _decode_even(
    model: Model, prompts: list[Ids], budget: int, stops: list[int], jitter: _Jitter | None = None
) -> Tensor:
    """Prompts of one length, decoded by transformers, which knows each architecture's kind of cache."""
    ids = torch.tensor(prompts, device=model.device)

    def check(_: object, args: object, logits: Tensor) -> None:
        _likeliest(model, logits[:, -1])

    with model.layout.head.register_forward_hook(check):
        new = model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=budget,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            logits_processor=[lambda _, logits: jitter(logits)] if jitter else None,
            **_GREEDY,
        )[:, ids.shape[1] :]
    ended = torch.isin(new, torch.tensor(stops, dtype=torch.long, device=new.device)).cumsum(1) > 0
    return torch.nn.functional.pad(new.masked_fill(ended, _UNUSED), (0, budget - new.shape[1]), value=_UNUSED)


def _likeliest(model: Model, logits: Tensor) -> Tensor:
    best, chosen = logits.max(-1)
    if not best.isfinite().all():
        raise ValueError(f"{model.name} gives non-finite logits: its weights are broken, or it needs float32")
    return chosen
