"""Generation in batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.decoding import UNUSED, decoded
from vestige.activations.fingerprint import is_altered
from vestige.activations.memory import room
from vestige.activations.models import Model, Source, context_length, evaluating, load
from vestige.activations.store import Store, StorePath, Table
from vestige.activations.tokens import Chat, Encoder, Ids, as_texts

_DEFAULT_NEW_TOKENS = 64
_CPU_ROWS = 128
_GPU_ROWS = 512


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
    listed = as_texts(prompts, "prompts")
    model = load(model)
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
    stops = _stop_tokens(model, encoder)
    store = None if is_altered(model) else store
    asked = list(zip(prompts, budgets, strict=True))
    distinct = list(dict.fromkeys(asked))
    prompts = [ids for ids, _ in distinct]
    budgets = [budget for _, budget in distinct]
    table = Table("replies", [(*entry, stops) for entry in distinct], budgets, ["token"], store)
    todo = table.recall()[:, 0].nonzero()[0].tolist()
    bar = tqdm(total=len(todo), desc=label, unit="text", delay=2, leave=False)
    with bar, table.saving(), evaluating(model):
        for indices, tokens in decoded(model, todo, prompts, budgets, stops, batch_size or _rows(model, distinct)):
            table.put(indices, {"token": tokens.flatten()})
            bar.update(len(indices))
    rows = dict(zip(distinct, table.fields["token"].split(list(budgets)), strict=True))
    return [encoder.reply(entry[0], rows[entry][rows[entry] != UNUSED].tolist()) for entry in asked]


@torch.no_grad()
def first_tokens(model: Model, encoder: Encoder, prompts: Sequence[Ids], final: Tensor) -> list[str]:
    """Greedy replies of one token, from the state that the head reads at the end of each prompt."""
    stops = _stop_tokens(model, encoder)
    blocks = (block.to(model.device, model.module.dtype) for block in final.split(_CPU_ROWS))
    tokens = torch.cat([model.layout.head(block).argmax(-1) for block in blocks]).tolist()
    return [encoder.reply(ids, [] if token in stops else [token]) for ids, token in zip(prompts, tokens, strict=True)]


def replies_within(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    most: int,
    store: Store | None = None,
    label: str = "generating",
) -> list[str]:
    """Replies of at most `most` tokens, or of as many as the context has room for."""
    budgets = token_budgets(prompts, context_length(model.config), None, most)
    return replies(model, encoder, prompts, budgets, store=store, label=label)


def sampled_lines(model: Model, prompts: Sequence[str], budget: int, temperature: float, seed: int) -> list[str]:
    """A random continuation of each plain prompt, to the end of its line. The global random state is left alone."""
    encoder = Encoder(model.tokenizer, model.config, chat=False)
    ids = encoder.prompts(prompts)
    generator = torch.Generator(model.device).manual_seed(seed)
    budgets = token_budgets(ids, context_length(model.config), None, budget)
    drawn = samples(model, encoder, ids, budgets, generator, temperature, line_ends(model.tokenizer), rows=64)
    return [model.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in drawn]


@torch.no_grad()
def samples(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    generator: torch.Generator,
    temperature: float = 1.0,
    stops: Sequence[int] = (),
    rows: int = _CPU_ROWS,
) -> list[list[int]]:
    """A random continuation of each prompt, without the token that stopped it."""
    every_stop = sorted({*_stop_tokens(model, encoder), *stops})
    drawn = dict[int, list[int]]()

    def jitter(logits: Tensor) -> Tensor:
        """The likeliest token under Gumbel noise is a sample."""
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_(generator=generator)
        return noise.log_().mul_(-temperature).add_(logits)

    with evaluating(model), tqdm(total=len(prompts), desc="writing", unit="text", delay=2, leave=False) as bar:
        for indices, tokens in decoded(model, list(range(len(prompts))), prompts, budgets, every_stop, rows, jitter):
            drawn |= {index: row[row != UNUSED].tolist() for index, row in zip(indices, tokens, strict=True)}
            bar.update(len(indices))
    return [drawn[index] for index in range(len(prompts))]


def line_ends(tokenizer: Any) -> list[int]:
    """The tokens that are a line break and nothing else."""
    encoded = tokenizer(["\n", "\n\n"], add_special_tokens=False)["input_ids"]
    return [ids[-1] for ids in encoded if ids and set(tokenizer.decode(ids[-1:])) == {"\n"}]


def _rows(model: Model, asked: Sequence[tuple[Ids, int]]) -> int:
    """As many prompts as there is room for the keys and values of."""
    config = model.config
    longest = max(len(ids) + budget for ids, budget in asked)
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    row_bytes = 2 * model.n_layers * width * longest * model.module.dtype.itemsize + 4 * config.vocab_size
    return max(1, min(_CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS, room(model.device) // row_bytes))


def _stop_tokens(model: Model, encoder: Encoder) -> list[int]:
    declared = model.module.generation_config.eos_token_id
    stops = {*(declared if isinstance(declared, list) else [declared]), encoder.tokenizer.eos_token_id}
    return sorted(stop for stop in stops | set(encoder.end_of_answer()) if stop is not None)
