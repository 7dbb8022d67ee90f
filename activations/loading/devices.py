"""Read the names of devices and dtypes, and choose a model's device where its caller names none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal, get_args

import torch

Device = str | int | torch.device
Precision = Literal["float32", "bfloat16", "float16", "float64"]

_CHOSEN: ContextVar[Device | None] = ContextVar("device", default=None)


@contextmanager
def chosen(device: Device | None) -> Iterator[None]:
    """Within a run, the judges and writers that it loads go to the run's device."""
    token = _CHOSEN.set(device)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def default_device() -> torch.device:
    device = _CHOSEN.get()
    if device is not None:
        with suppress(ValueError):  # the chosen one may be on a cluster's workers alone
            return available(device)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def named_device(device: Device) -> torch.device:
    """It need not be on this machine."""
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device {str(device)!r} is not available: {error}") from error


def available(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=named_device(device)).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {str(device)!r} is not available: {error}") from error


def named_dtype(dtype: Precision | torch.dtype | None) -> torch.dtype | None:
    if not isinstance(dtype, str):
        return dtype
    if dtype not in get_args(Precision):
        raise ValueError(f"unknown dtype {dtype!r}: choose from {', '.join(get_args(Precision))}")
    return getattr(torch, dtype)
