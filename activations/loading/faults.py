"""Errors that a model's own files, shape or numbers are to blame for. An audit may go on without such a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError


class ModelFault(Exception):
    """Always raised as one of the kinds below, each of which is also the built-in error that callers catch."""


class UnfitModel(ModelFault, ValueError):
    """Its shape, settings or numbers rule out what was asked."""


class UnreadableModel(ModelFault, OSError):
    """It cannot be brought into memory, or run there."""


class MissingModel(UnreadableModel, FileNotFoundError):
    """Its folder, or a file that it needs, is not there."""


class NotAModelFolder(UnreadableModel, NotADirectoryError):
    """A file was given in place of its folder."""


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Blame a library's failure on the files that it reads. Keep Vestige's own logic out of the block."""
    try:
        yield
    except (ModelFault, torch.OutOfMemoryError):
        raise
    except ImportError as error:
        raise UnfitModel(f"reading {what} needs a package that is not installed: {error}") from error
    except (ValueError, KeyError, StrictDataclassError) as error:
        raise UnfitModel(f"cannot read {what}: {error}") from error
    except FileNotFoundError as error:
        raise MissingModel(f"cannot read {what}: {error}") from error
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UnreadableModel(f"cannot read {what}: {error}") from error
