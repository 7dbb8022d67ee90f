"""Ask a model for replies, and keep them in the store."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.kv_cache import has_fixed_shapes, padded_length, token_bytes
from vestige.activations.forward.memory import room
from vestige.activations.generation.decoding import Decoder
from vestige.activations.generation.sampling import Sampler
from vestige.activations.generation.stepping import Job, Written
from vestige.activations.generation.stops import line_ends, stop_tokens
from vestige.activations.loading.models import Model, Source, context_length, load
from vestige.activations.store.fingerprint import is_altered
from vestige.activations.store.shards import Store, StorePath
from vestige.activations.store.table import Table
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, Ids, as_texts

THINKING_TOKENS = 512
_DEFAULT_NEW_TOKENS = 64
LEAST_REPLY_TOKENS = 32
_UNUSED = -1  # fills a stored reply after its last token
_CPU_ROWS = 128
_GPU_ROWS = 512


def generate(
    model: Source,
    prompts: str | Iterable[str],
    *,
    chat: Chat = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    store: StorePath | None = None,
    batch_size: int | None = None,
) -> list[Any]:
    """Write each prompt's continuation, up to the end of the turn.

    A checkpoint's own sampling settings and repetition penalty are ignored, so that all models are decoded alike. A
    reply does not show whether it ended by itself or was stopped at `max_new_tokens`.

    Parameters
    ----------
    model
        A `Model`, or anything that `vg.load` takes.
    prompts
        One text or many.
    chat
        How a prompt is written: as it is, True for the chat template, or another form in docs/models.md.
    max_new_tokens
        By default 64, or as many as the context has room for. A number that does not fit is refused.
    temperature
        0 is greedy. The default is 0, or 1 with `samples`. There is no top-k or top-p.
    samples
        How many replies each prompt gets, in a list.
    seed
        A sample depends on this, its prompt and its number, but not on the batch size or the other prompts.
    store
        A folder that keeps the replies, so that a rerun writes only those that are missing.
    batch_size
        How many replies are written at once. By default, as many as fit.

    Returns
    -------
    list of str, or list of list of str with `samples`
        The replies, without prompts or special tokens. Any reasoning stands between <think> and </think>, however the
        model marks it.

    Examples
    --------
    >>> vg.generate(original, [prompt], max_new_tokens=4)
    ['place3']
    >>> vg.generate(original, [prompt], max_new_tokens=4, temperature=0.5, samples=2)
    [['place3', 'place3']]
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if temperature is None:
        temperature = 0.0 if samples is None else 1.0
    count = 1 if samples is None else samples
    check_sampling(temperature, count)
    listed = as_texts(prompts, "prompts")
    loaded = load(model)
    encoder = Encoder(loaded.tokenizer, loaded.config, chat)
    ids = encoder.prompts(listed)
    sampler = Sampler.of(ids, count, float(temperature), int(seed)) if temperature else None
    repeated = [prompt for prompt in ids for _ in range(count)]
    budgets = token_budgets(repeated, context_length(loaded.config), max_new_tokens, _DEFAULT_NEW_TOKENS)
    opened = Store.open(store, loaded, model)
    texts = replies(loaded, encoder, repeated, budgets, sampler=sampler, store=opened, batch_size=batch_size)
    if samples is None:
        return texts
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def check_sampling(temperature: float, samples: int) -> None:
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise ValueError(f"temperature must be a number of at least 0, got {temperature!r}")
    if not (isinstance(samples, Integral) and int(samples) >= 1):
        raise ValueError(f"samples must be a whole number of at least 1, got {samples!r}")


def reply_room(longest_answer: int) -> int:
    """The tokens that a reply gets, so that some words may come before its answer."""
    return max(LEAST_REPLY_TOKENS, longest_answer + 8)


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


class Replies:
    """Replies that are asked for, which `texts` or `tokens` writes. Give `run` their `stepper` to reuse its prefill."""

    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        prompts: Sequence[Ids],
        budgets: Sequence[int],
        *,
        sampler: Sampler | None = None,
        extra_stops: Sequence[int] = (),
        store: Store | None = None,
        batch_size: int | None = None,
    ) -> None:
        stops = sorted({*stop_tokens(model, encoder), *extra_stops})
        # An entry is all that decides a reply. Equal entries are written once.
        entries: list[tuple[Any, ...]] = list(zip(prompts, budgets, strict=True))
        if sampler is not None:
            entries = [
                (*entry, hex(key), sampler.temperature) for entry, key in zip(entries, sampler.keys, strict=True)
            ]
        index_of = {entry: index for index, entry in enumerate(entries)}
        indices = list(index_of.values())
        if sampler is not None:
            sampler = sampler.part(indices)
        job = Job(model, [prompts[i] for i in indices], [budgets[i] for i in indices], stops, sampler)
        longest = max(len(prompts[i]) + budgets[i] for i in indices)
        size = batch_size or rows_at_once(model, model.device, longest, room(model.device))

        if store is not None and is_altered(model):
            store = None
        table = Table("replies", [(*entry, stops) for entry in index_of], job.budgets, ["token"], store)
        missing = table.recall(partial(_written_again, job, size))
        todo = missing[:, 0].nonzero()[0].tolist()

        self._encoder = encoder
        self._entries = entries
        self._distinct = list(index_of)
        self._collector = _Collector(table, len(todo))
        self._decoder = Decoder(job, todo, size, self._collector)
        self.stepper = self._decoder.stepper if self._decoder.can_share_prefill else None

    def texts(self, label: str) -> list[str]:
        prompts = [entry[0] for entry in self._entries]
        return list(map(self._encoder.thoughts.reply, prompts, self.tokens(label)))

    @torch.no_grad()
    def tokens(self, label: str) -> list[list[int]]:
        """Without the token that ended a reply. So one that fills its budget was stopped, and any other has ended."""
        table = self._collector.table
        self._collector.bar = tqdm(total=self._collector.left, desc=label, unit="text", delay=2, leave=False)
        with self._collector.bar, table.saving():
            self._decoder.finish()
        rows = dict(zip(self._distinct, table.fields["token"].split(list(table.counts)), strict=True))
        return [rows[entry][rows[entry] != _UNUSED].tolist() for entry in self._entries]


@dataclass
class _Collector:
    """Takes in each reply as it ends."""

    table: Table
    left: int
    bar: Any = None

    def __call__(self, written: Written) -> None:
        self.table.put(list(written), _as_rows(written, self.table.counts))
        self.left -= len(written)
        if self.bar is not None:
            self.bar.update(len(written))


def _as_rows(written: Written, budgets: Sequence[int]) -> dict[str, Tensor]:
    rows = [tokens + [_UNUSED] * (budgets[text] - len(tokens)) for text, tokens in written.items()]
    return {"token": torch.tensor([token for row in rows for token in row])}


@torch.no_grad()
def _written_again(job: Job, size: int, texts: list[int]) -> dict[str, Tensor]:
    """What the model itself replies to some of the prompts, to check a store against."""
    written: Written = {}
    Decoder(job, texts, size, written.update).finish()
    return _as_rows({text: written[text] for text in texts}, job.budgets)


def replies(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    *,
    sampler: Sampler | None = None,
    store: Store | None = None,
    batch_size: int | None = None,
    label: str = "generating",
) -> list[str]:
    return Replies(model, encoder, prompts, budgets, sampler=sampler, store=store, batch_size=batch_size).texts(label)


def written_on(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    begun: Sequence[list[int]],
    budgets: Sequence[int],
    *,
    sampler: Sampler | None = None,
    store: Store | None = None,
    label: str = "generating",
) -> list[list[int]]:
    """Continue replies that were stopped after the tokens in `begun`, now with larger budgets. Returns them whole."""
    if sampler is not None or is_altered(model):  # a draw, an edit or a hook may count from the prompt's end
        return Replies(model, encoder, prompts, budgets, sampler=sampler, store=store).tokens(label)
    so_far = [(*prompt, *tokens) for prompt, tokens in zip(prompts, begun, strict=True)]
    left = [budget - len(tokens) for budget, tokens in zip(budgets, begun, strict=True)]
    rests = Replies(model, encoder, so_far, left, store=store).tokens(label)
    return [tokens + rest for tokens, rest in zip(begun, rests, strict=True)]


@torch.no_grad()
def first_tokens(model: Model, encoder: Encoder, final: Tensor) -> list[list[int]]:
    """Greedy replies of one token, from the state that the head reads at the end of each prompt."""
    stops = stop_tokens(model, encoder)
    blocks = (block.to(model.device, model.module.dtype) for block in final.split(_CPU_ROWS))
    tokens = torch.cat([model.layout.head(block).argmax(-1) for block in blocks]).tolist()
    return [[] if token in stops else [token] for token in tokens]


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
    """A random continuation of each plain prompt, to the end of its line."""
    encoder = Encoder(model.tokenizer, model.config, chat=False)
    ids = encoder.prompts(prompts)
    budgets = token_budgets(ids, context_length(model.config), None, budget)
    drawn = samples(model, encoder, ids, budgets, seed, temperature, line_ends(model.tokenizer), rows=64)
    return [model.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in drawn]


def samples(
    model: Model,
    encoder: Encoder,
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    seed: int,
    temperature: float = 1.0,
    extra_stops: Sequence[int] = (),
    rows: int = _CPU_ROWS,
) -> list[list[int]]:
    """The tokens of one sample for each prompt. A prompt that is repeated gets a new sample each time."""
    sampler = Sampler.of(prompts, 1, temperature, seed)
    asked = Replies(model, encoder, prompts, budgets, sampler=sampler, extra_stops=extra_stops, batch_size=rows)
    return asked.tokens("writing")


def rows_at_once(model: Model, device: torch.device, longest: int, free: int) -> int:
    """As many replies, of that many tokens with their prompts, as `free` bytes hold the keys and values of."""
    row_bytes = padded_length(longest, device) * token_bytes(model) + 4 * model.config.vocab_size
    rows = max(1, min(_CPU_ROWS if device.type == "cpu" else _GPU_ROWS, free // row_bytes))
    return 1 << rows.bit_length() - 1 if has_fixed_shapes(device) else rows
