"""Go on with smaller batches when a device runs out of memory."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

Work = TypeVar("Work")
Result = TypeVar("Result")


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
                if len(members) == 1 or size == 1:
                    raise OSError(
                        "out of memory on a single text: use a smaller dtype, or device_map='auto'"
                    ) from error
                break  # the failed pass's tensors are only freed once the error is left behind
            yield members, result
            for member in members:
                del left[member]
        if left:
            size = max(1, size // 2)
            warnings.warn("out of memory: going on with smaller batches", stacklevel=2)
            torch.cuda.empty_cache()
