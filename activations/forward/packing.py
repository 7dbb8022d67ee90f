"""Arrange token sequences into batches: as prefix trees where that is exact, sorted by length elsewhere.

These architectures are each tested against running one text at a time.

- Llama, Mistral, Mixtral, Qwen 2 and 3 with or without experts, Gemma 1 to 4, gpt-oss, DeepSeek-V3, OLMo 2 and 3,
  OLMoE, Granite, GPT-2, GPT-NeoX, OPT, Phi: as trees, with any sliding window.
- Phi-3, Llama 4: as trees within LongRoPE's short range or one chunk of attention, and as sorted batches beyond.
- GPT-Neo, BLOOM, MPT, Falcon, Mamba, GPT-J: as sorted batches.

Other architectures, flash attention, and texts with under 10% in common also get sorted batches. On a CPU, each block
of a tree's tokens attends only to itself and its ancestors, so one tree can fill a batch, with no padding.

Where texts are packed, so are the prompts for generation. Each reply has its own budget, and a batch is refilled once
half of its replies have ended. In an audit no prompt runs twice: a reply is read off the pass that scores the answers
for as long as it agrees with one of them, and is decoded from that pass's keys and values where it departs. It is still
the greedy reply, though as with any change of batch, rounding can tip a near tie.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from vestige.activations.forward.masks import additive, windowed
from vestige.activations.forward.tree_mask import TreeMask
from vestige.activations.loading.models import Model, context_length, layer_configs
from vestige.activations.text.tokens import Ids, common_prefix

# In these, tokens meet only through the attention mask, and positions come only from `position_ids`. Each is
# tested against a one-text-at-a-time loop. ALiBi, GPT-Neo's local attention and recurrent layers go by a token's
# place in the row, so that a tree would be wrong, often silently.
PACKABLE = frozenset(
    {"deepseek_v3", "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gpt2", "gpt_neox", "gpt_oss"}
    | {"granite", "granitemoe", "llama", "llama4_text", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "opt", "phi"}
    | {"phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
)
# In a row of this many tokens for each unit of the model's width, attention costs as much as all the rest.
_ATTENTION_PARITY = 3
# Where attention costs the same in any row, a parity of this many capacities only keeps the rows alike in length.
_EVEN_ROWS = 64
# A multiple of this, added to an id, keeps it from being shared with the same token elsewhere.
MARK = 1 << 24


@dataclass
class Row:
    """A prefix tree in depth-first order. A plain sequence is a tree with one branch."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # one past each token's last descendant
    paths: dict[int, list[int]] = field(default_factory=dict)  # a sequence's index -> where its tokens lie

    def add(self, index: int, ids: Ids, shared: list[int]) -> list[int]:
        """Add a sequence whose leading tokens already lie at `shared`, and return its path."""
        path = shared + list(range(len(self.tokens), len(self.tokens) + len(ids) - len(shared)))
        self.tokens += ids[len(shared) :]
        self.depths += range(len(shared), len(ids))
        self.ends += [0] * (len(ids) - len(shared))
        for place in path:
            self.ends[place] = len(self.tokens)
        self.paths[index] = path
        return path


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    tree: bool
    ordinary: bool = False  # whole texts of one length, for which the head is run at every token
    head_group: int | None = None  # if its trees get a `TreeMask`, the number of heads that share their keys

    @property
    def length(self) -> int:
        return max(len(row.tokens) for row in self.rows)

    def paths(self) -> dict[int, list[int]]:
        """Where each sequence's tokens lie once the rows are laid end to end."""
        length = self.length
        return {
            index: [number * length + place for place in path]
            for number, row in enumerate(self.rows)
            for index, path in row.paths.items()
        }

    def inputs(self, model: Model) -> dict[str, Any]:
        """The model's arguments. Padding is on the right, where a causal model never looks."""
        length = self.length
        device = model.device

        def padded(lists: list[list[int]]) -> Tensor:
            return torch.tensor([values + [0] * (length - len(values)) for values in lists], device=device)

        ids = padded([[token % MARK for token in row.tokens] for row in self.rows])
        if not self.tree:
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        places = torch.arange(length, dtype=torch.int32, device=device)
        ends = padded([row.ends for row in self.rows]).int().maximum(places + 1)  # so that padding sees itself
        sees = (places[:, None] < rearrange(ends, "row key -> row 1 key")).tril_()
        make = partial(TreeMask.of, group=self.head_group) if self.head_group else additive
        depths = padded([row.depths for row in self.rows])
        longest = 1 + max(max(row.depths) for row in self.rows)
        mask = windowed(sees, (depths, depths), longest, model.config, partial(make, dtype=model.module.dtype))
        return {"input_ids": ids, "attention_mask": mask, "position_ids": depths}


def pack_limit(config: Any) -> float:
    """The longest sequence for which a tree is exact; 0 where none is."""
    if config.model_type not in PACKABLE or config._attn_implementation not in ("sdpa", "eager"):
        return 0
    if getattr(config, "use_bidirectional_attention", False) in (True, "all"):
        return 0
    # A tree's mask replaces Llama 4's chunked one, which is the same only while a text fits in a chunk.
    return min(getattr(config, "attention_chunk_size", None) or float("inf"), _longest_row(config), rope_switch(config))


def _longest_row(config: Any) -> float:
    """Llama 4 scales a query by its place in the row, from this place on."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else float("inf")


def rope_switch(config: Any) -> float:
    """LongRoPE changes its frequencies for a whole batch once one text in it is longer than this."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else float("inf")


def pack(sequences: dict[int, Ids], capacity: int, parity: float = float("inf")) -> list[Row]:
    """Prefix trees of at most `capacity` tokens; a longer sequence shares a row only with its own prefixes.

    A longer row repeats a shared prefix less often, but a row of `n` tokens costs `n (1 + n / parity)`. The sorted
    sequences are cut into the rows that cost least, by dynamic programming.
    """
    ordered = sorted(sequences.items(), key=lambda entry: entry[1])
    shared = [0, *(common_prefix([a, b]) for (_, a), (_, b) in pairwise(ordered))][: len(ordered)]
    starts = _cheapest_starts([ids for _, ids in ordered], shared, capacity, parity)
    rows = []
    end = len(ordered)
    while end:
        start = starts[end - 1]
        row = Row()
        path = list[int]()
        for (index, ids), n in zip(ordered[start:end], shared[start:end], strict=True):
            path = row.add(index, ids, path[:n])
        rows.append(row)
        end = start
    return rows[::-1]


def _cheapest_starts(ordered: list[Ids], shared: list[int], capacity: int, parity: float) -> list[int]:
    """For each sequence, where the last row starts in the cheapest packing that ends with it.

    `shared` counts the leading tokens that each sequence has in common with the one before it.
    """
    totals = np.cumsum([0, *(len(ids) - n for ids, n in zip(ordered, shared, strict=True))])
    origins = totals[:-1] - shared  # a row of the sequences from i to j has totals[j + 1] - origins[i] tokens
    costs = np.zeros(len(totals))
    starts = []
    first = 0
    for last, ids in enumerate(ordered):
        while totals[last + 1] - origins[first] > max(capacity, len(ids)):
            first += 1
        lengths = totals[last + 1] - origins[first : last + 1]
        options = costs[first : last + 1] + lengths * (1 + lengths / parity)
        costs[last + 1] = options.min()
        starts.append(first + int(options.argmin()))
    return starts


def plan(
    sequences: Sequence[Ids], config: Any, batch_tokens: int, packing: bool = True, blockwise: bool = False
) -> list[Batch]:
    """Batches of about `batch_tokens` tokens that hold every sequence once.

    With `blockwise` attention a long row costs no more for each token, so one tree can fill a batch.
    """
    limit = pack_limit(config) if packing else 0
    short = {index: ids for index, ids in enumerate(sequences) if len(ids) <= limit}
    capacity = int(min(batch_tokens, context_length(config) or batch_tokens, _longest_row(config)))
    head_group = _head_group(config) if blockwise and config._attn_implementation == "sdpa" else None
    parity = _EVEN_ROWS * capacity if head_group else _ATTENTION_PARITY * config.hidden_size
    trees = pack(short, capacity, parity)
    if sum(len(row.tokens) for row in trees) > 0.9 * sum(map(len, short.values())):
        # So little is shared that the masks would cost more than they save.
        short = {}
        trees = []
    planned = [replace(batch, head_group=head_group) for batch in _batches(trees, True, batch_tokens)]
    plain = [_plain_row(index, ids) for index, ids in enumerate(sequences) if index not in short]
    switch = rope_switch(config)
    planned += _batches([row for row in plain if len(row.tokens) <= switch], False, batch_tokens)
    planned += _batches([row for row in plain if len(row.tokens) > switch], False, batch_tokens)
    return planned


def _plain_row(index: int, ids: Ids) -> Row:
    row = Row()
    row.add(index, ids, [])
    return row


def _head_group(config: Any) -> int:
    """How many attention heads share one head's keys, in every layer."""
    if config.model_type in ("gpt2", "gpt_neox", "opt"):  # these ignore the setting
        return 1
    return math.gcd(*(layer.num_attention_heads // _key_heads(layer) for layer in layer_configs(config)))


def _key_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def ordinary_plan(sequences: Sequence[Ids], batch_tokens: int) -> list[Batch]:
    """Batches as a user's hook expects them: a text a row, from its first token to its last, with no padding."""
    by_length: dict[int, list[Row]] = defaultdict(list)
    for index, ids in enumerate(sequences):
        by_length[len(ids)].append(_plain_row(index, ids))
    planned: list[Batch] = []
    for length in sorted(by_length, reverse=True):
        planned += _batches(by_length[length], False, batch_tokens)
    return [replace(batch, ordinary=True) for batch in planned]


def _batches(rows: list[Row], tree: bool, batch_tokens: int) -> Iterator[Batch]:
    """Longest first, so that a batch which does not fit in memory fails at once."""
    batch: list[Row] = []
    padding = 0
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        length = len(batch[0].tokens) if batch else len(row.tokens)
        padding += length - len(row.tokens)
        if batch and ((len(batch) + 1) * length > batch_tokens or padding > batch_tokens // 16):
            yield Batch(batch, tree)
            batch = []
            padding = 0
        batch.append(row)
    if batch:
        yield Batch(batch, tree)
