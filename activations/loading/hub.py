"""Fetch files from the Hugging Face hub, and tell a file that is not there from a hub that fails."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from vestige.activations.loading.faults import UnreadableModel

_CONFIGS = ("config.json", "adapter_config.json")


def first_file(repository: str, names: Sequence[str], revision: str | None) -> Path | None:
    """The first of these files that the repository has. None means that it has none, or that there is no such one.

    Where the hub fails, the cache answers if it can, and otherwise the fault is raised. In offline mode the cache is
    all that there is.
    """
    for place, name in enumerate(names):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
        except errors.HFValidationError:
            return None
        except Exception as error:  # the hub's client has errors of its own, which are no OSError
            if _is_absence(error, repository, revision):
                continue
            known = [_cached(repository, other, revision) for other in names[place:]]
            cached = [path for path in known if isinstance(path, str)]
            if cached:
                return Path(cached[0])
            if None not in known:  # the cache records that the hub has none of them
                return None
            raise UnreadableModel(
                f"the Hugging Face hub failed to supply {name} of {_label(repository, revision)}: {_cause(error)}. "
                "Try again, or set HF_HUB_OFFLINE=1 if the cache holds the whole model"
            ) from error
    return None


def fetch_optional(repository: str, names: Sequence[str], revision: str | None, before: Sequence[str]) -> None:
    """Fetch those that it has of some files that transformers would silently go without if the hub failed.

    Call this before any of `before` is fetched. A cache that holds one of those is then whole, and serves when there
    is no connection.
    """
    for name in names:
        try:
            first_file(repository, [name], revision)
        except UnreadableModel as fault:
            answered = isinstance(_root(fault), errors.HfHubHTTPError)
            if answered or not _holds_any(repository, before, revision):
                raise
            return


def _is_absence(error: Exception, repository: str, revision: str | None) -> bool:
    if isinstance(error, errors.LocalEntryNotFoundError) and constants.HF_HUB_OFFLINE:
        return True
    root = _root(error)
    # A mirror sends a bare status, without the header that says what is missing.
    status = root.response.status_code if type(root) is errors.HfHubHTTPError else None
    if isinstance(root, errors.GatedRepoError):
        return False
    if isinstance(root, errors.RepositoryNotFoundError | errors.RevisionNotFoundError) or status in (401, 403):
        return not _holds_any(repository, _CONFIGS, revision)  # if it was there before, access has been lost
    return status == 404 or isinstance(root, errors.RemoteEntryNotFoundError)


def _cached(repository: str, name: str, revision: str | None) -> object:
    """A path; or a mark that the hub has no such file; or None if the cache does not know."""
    return huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)


def _holds_any(repository: str, names: Sequence[str], revision: str | None) -> bool:
    return any(isinstance(_cached(repository, name, revision), str) for name in names)


def _root(error: BaseException) -> BaseException:
    """The hub's library wraps what went wrong in an error that only says that the cache lacks the file."""
    while isinstance(error, UnreadableModel | errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return error


def _cause(error: Exception) -> str:
    root = _root(error)
    return f"{type(root).__name__}: {' '.join(str(root).split()).rstrip('.')}"


def _label(repository: str, revision: str | None) -> str:
    return f"{repository}@{revision}" if revision else repository
