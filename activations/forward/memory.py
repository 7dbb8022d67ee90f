"""Size batches from a device's free memory, and go on with smaller ones when it runs out."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import torch

from vestige.activations.loading.faults import UnreadableModel

Work = TypeVar("Work")
Result = TypeVar("Result")

_HOST_BYTES = 384 << 20


def free_bytes(device: torch.device) -> int | None:
    """The free memory of a CUDA device that is on this machine; None for any other device."""
    with suppress(AssertionError, RuntimeError):
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return torch.cuda.mem_get_info(device)[0] + cached
    return None


def room(device: torch.device) -> int:
    """Bytes for one batch's working arrays."""
    return room_within(device, free_bytes(device) or 0)


def room_within(device: torch.device, free: int) -> int:
    """The room, given the free bytes. On a GPU it is a power of two, so that runs seldom differ in batches."""
    if device.type != "cuda":
        return _HOST_BYTES
    half = max(1, free // 2)
    return 2 ** (half.bit_length() - 1)


def shrinking(
    entries: list[int],
    size: int,
    split: Callable[[list[int], int], Iterable[tuple[list[int], Work]]],
    do: Callable[[Work], Result],
) -> Iterator[tuple[list[int], Result]]:
    """Do each batch that `split(entries, size)` gives. If one does not fit, split what is left at half the size."""
    left = dict.fromkeys(entries)
    while left:
        for members, work in split(list(left), size):
            try:
                result = do(work)
            except torch.OutOfMemoryError as error:
                size = halved(1 if len(members) == 1 else size, error)
                break  # the failed pass's tensors are only freed once the error is left behind
            yield members, result
            del result  # or it would be held beside the next
            for member in members:
                del left[member]
        if left:
            torch.cuda.empty_cache()


def halved(size: int, error: torch.OutOfMemoryError) -> int:
    if size == 1:
        raise UnreadableModel("out of memory on a single text: use a smaller dtype, or device_map='auto'") from error
    warnings.warn("out of memory: going on with smaller batches", stacklevel=3)
    return size // 2
