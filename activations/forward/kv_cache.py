"""The KV cache of the replies that are being written, and the prefill that a packed pass leaves for it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

from vestige.activations.forward.masks import additive, windowed
from vestige.activations.loading.models import Model

_SPARE_TOKENS = 4
_FIXED_TOKENS = 128
_LEAST_FIXED_ROWS = 8


def caching(model: Model, cache: DynamicCache | None) -> dict[str, Any]:
    """The model's arguments for a cache, which newer releases of transformers have renamed."""
    if cache is None:
        return {"use_cache": False}
    renamed = "cache" in inspect.signature(model.module.get_decoder().forward).parameters
    return {"cache" if renamed else "past_key_values": cache, "use_cache": True}


def token_bytes(model: Model) -> int:
    """The size of one token's keys and values, in all layers."""
    return int(model.layout.anatomy.cached_numbers * model.module.dtype.itemsize)


def has_fixed_shapes(device: torch.device) -> bool:
    """A GPU chooses its kernels and reserves memory anew for each shape that it meets. A CPU pays for the padding."""
    return device.type == "cuda"


def padded_length(tokens: int, device: torch.device) -> int:
    return tokens + -tokens % _FIXED_TOKENS if has_fixed_shapes(device) else tokens


@dataclass(frozen=True, eq=False)
class Prefill:
    """The keys and values of some tokens of one pass. `arrays` has each layer's keys, and then its values."""

    arrays: list[Float[Tensor, "token head width"]]

    @classmethod
    def of(cls, cache: Any, places: Sequence[int]) -> "Prefill":
        """`places` count along the pass's rows, laid end to end."""
        arrays = [array for layer in cache.layers for array in (layer.keys, layer.values)]
        flat = torch.tensor(places, dtype=torch.long)
        length = arrays[0].shape[2]
        index = _OnEachDevice(torch.stack([flat // length, flat % length]))
        selected = []
        for array in arrays:
            rows, columns = index[array.device]
            selected.append(array[rows, :, columns])
        return cls(selected)


class KVCache(DynamicCache):
    """A cache with a row for each reply. Rows differ in length, and each takes one more token in a pass.

    A new token is written in place, where transformers' own cache would copy all the earlier ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self._arrays: list[Float[Tensor, "row token head width"]] = []
        self._ends = _OnEachDevice(torch.empty(0))
        self._longest = 0

    def add(self, paths: Sequence[tuple[Prefill, Sequence[int]]]) -> None:
        """Add a row for each path through the tokens of a prefill."""
        starts: dict[Prefill, int] = {}  # where each one's tokens start, once all are laid end to end
        count = 0
        for prefill in dict.fromkeys(prefill for prefill, _ in paths):
            starts[prefill] = count
            count += len(prefill.arrays[0])
        old_rows = len(self.lengths)
        self.lengths += [len(path) for _, path in paths]
        width = max(self.lengths) + _SPARE_TOKENS
        # The spare places are filled with real values, since a mask cannot hide a NaN.
        rows = [[starts[prefill] + place for place in path] + [0] * (width - len(path)) for prefill, path in paths]
        index = _OnEachDevice(torch.tensor(rows).flatten())
        for number, parts in enumerate(zip(*(prefill.arrays for prefill in starts), strict=True)):
            new = torch.cat(parts).index_select(0, index[parts[0].device]).unflatten(0, (len(rows), width))
            if old_rows:
                new = torch.cat([_resized(self._arrays[number][:old_rows], width, old_rows), new])
            self._arrays[number : number + 1] = [new]  # which appends it if the cache was empty

    def arrange(self, parents: list[int]) -> None:
        """Make row `i` a copy of row `parents[i]`. Only the rows that change are moved."""
        self.lengths = [self.lengths[parent] for parent in parents]
        if not parents:
            self._arrays = []
        elif len(parents) > len(self._arrays[0]):
            index = _OnEachDevice(torch.tensor(parents))
            for number, array in enumerate(self._arrays):
                self._arrays[number] = array[index[array.device]]
        elif moves := [(row, parent) for row, parent in enumerate(parents) if row != parent]:
            index = _OnEachDevice(torch.tensor(moves).T)
            for array in self._arrays:
                targets, sources = index[array.device]
                array[targets] = array[sources]

    def next_pass(self, model: Model, tokens: list[int]) -> dict[str, Any]:
        """Make room for each row's next token, and return the model's arguments.

        With fixed shapes, rows that hold nothing fill the batch up to a power of two.
        """
        device = model.device
        rows = len(tokens)
        if has_fixed_shapes(device):
            rows = max(_LEAST_FIXED_ROWS, 1 << (rows - 1).bit_length())
        longest = max(self.lengths) + 1
        self._longest = padded_length(longest, device)
        held_rows, held_tokens = self._arrays[0].shape[:2]
        if rows > held_rows or self._longest > held_tokens:
            width = self._longest if has_fixed_shapes(device) else longest * 5 // 4 + _SPARE_TOKENS
            for number, array in enumerate(self._arrays):
                self._arrays[number] = _resized(array[:rows], width, rows)
        blanks = [0] * (rows - len(tokens))
        self._ends = _OnEachDevice(torch.tensor([range(rows), self.lengths + blanks, tokens + blanks]))
        self.lengths = [length + 1 for length in self.lengths]
        _, places, ids = self._ends[device][..., None]
        keys = torch.arange(self._longest, device=device)
        make = partial(additive, dtype=model.module.dtype)
        mask = windowed((keys <= places)[:, None], (places, keys), longest, model.config, make)
        return {"input_ids": ids, "attention_mask": mask, "position_ids": places, **caching(model, self)}

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Each attention layer calls this, with (row, head, 1, width)."""
        seen = []
        for array, new in zip(self._arrays[2 * layer_idx :], (key_states, value_states), strict=False):
            rows, ends, _ = self._ends[array.device]
            array[rows, ends] = new[:, :, 0].to(array.dtype)  # which differs under autocast
            seen.append(array[: len(new), : self._longest].transpose(1, 2))
        return tuple(seen)


class _OnEachDevice(dict[torch.device, Tensor]):
    """An index, copied once to each device that holds some of a model's layers."""

    def __init__(self, index: Tensor) -> None:
        self._index = index

    def __missing__(self, device: torch.device) -> Tensor:
        self[device] = self._index.to(device)
        return self[device]


def _resized(array: Tensor, width: int, rows: int) -> Tensor:
    return torch.nn.functional.pad(array, (0, 0, 0, 0, 0, width - array.shape[1], 0, rows - len(array)))
