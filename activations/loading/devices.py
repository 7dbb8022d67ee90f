"""Which device a model goes to, where its caller names none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch

Device = str | int | torch.device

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
    with suppress(ValueError):  # the chosen one may be on a cluster's workers alone
        if (device := _CHOSEN.get()) is not None:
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
