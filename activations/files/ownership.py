"""Replace only what Vestige wrote, and let one run at a time work in a folder.

What happens depends on what lies at the place to be written.

- An earlier result, as Vestige saved it: It is replaced once the new one is finished. Your other files in its folder
  stay.
- A file that Vestige did not write, one that was edited since, or an input of this run: `FileExistsError` names the
  file. `vg.export` takes `overwrite=True`.
- Such a file, put there during the run: The file stays, the result is saved in `new/`, and the error says so. A trained
  model waits in its folder, for a rerun to move it into place.
- A result, export or transcript with no checksums, as earlier releases wrote them: It may have been edited, so it is
  moved to `earlier/`, with a warning.
- An audit with finished work, when a rerun is stopped or an analysis fails: It stays. The rerun's part is in
  `unfinished/`, then `unfinished-2/` and so on, which the next finished audit removes.
- Transcripts with more finished runs than a rerun whose endpoint failed: They stay, the new runs are saved in `new/`,
  and the error says so.
- A folder in which another audit, study or training is running: `BlockingIOError`. The lock file is
  `.vestige-run.lock`, and a killed run does not keep the lock.

An export or a transcript `NAME` has a receipt beside it, the hidden file `.NAME.vestige`. It is JSON with `format`,
`version` (1) and the XXH3-128 `checksums` of what Vestige wrote there.
"""

import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vestige.activations.files.atomic import replacing
from vestige.activations.files.hashing import checksum

EARLIER = "earlier"  # the folder for what seems to be Vestige's, but may have been edited
_RECEIPT = {"format": "vestige-receipt", "version": 1}
_RUN_LOCK = ".vestige-run.lock"


def is_among(path: Path, checksums: Iterable[str]) -> bool:
    known = set(checksums)
    return bool(known) and path.is_file() and checksum(path) in known


def numbered(path: Path) -> Iterator[Path]:
    """The path, and then its name with -2, -3 and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def unused(path: Path) -> Path:
    return next(place for place in numbered(path) if not os.path.lexists(place))


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"cannot write to {folder}: no permission")


@contextmanager
def working_in(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Hold a folder for one run. A second run is refused, since it would replace the first one's result."""
    with ExitStack() as stack:
        if folder is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(Path(folder) / _RUN_LOCK, timeout=0))
            except Timeout:
                raise BlockingIOError(
                    f"another run is writing to {folder}: wait for it to end, or choose another folder"
                ) from None
            except NotImplementedError:
                warnings.warn(f"the file system of {folder} has no locks, so start no other run there", stacklevel=3)
        yield


def receipt_of(path: Path) -> Path:
    """A hidden file with the checksums of what Vestige wrote at `path`, for formats that have no room for them."""
    return path.with_name(f".{path.name}.vestige")


def read_receipt(receipt: Path) -> list[str]:
    try:
        record = json.loads(receipt.read_bytes())
        is_ours = all(record[key] == value for key, value in _RECEIPT.items())
        return list(record["checksums"]) if is_ours else []
    except (OSError, ValueError, KeyError, TypeError):
        return []


def write_receipt(receipt: Path, checksums: Iterable[str]) -> None:
    with replacing(receipt) as scratch:
        scratch.write_text(json.dumps(_RECEIPT | {"checksums": sorted(set(checksums))}), encoding="utf-8")


def check_file(path: Path, resembles: Callable[[Path], bool]) -> None:
    """Refuse a path that `write_file` would refuse. `resembles` knows the files of releases that left no receipt."""
    check_writable(path.parent)
    if not os.path.lexists(path):
        return
    if written := read_receipt(receipt_of(path)):
        if not is_among(path, written):
            raise FileExistsError(f"{path} has changed since Vestige wrote it: move it, or choose another name")
    elif not (path.is_file() and resembles(path)):
        raise FileExistsError(f"{path} exists, and Vestige did not write it: move it, or choose another name")


def write_file(path: Path, data: bytes, resembles: Callable[[Path], bool], overwrite: bool = False) -> None:
    """Write a single file, in place of one of Vestige's own. One that only `resembles` those is kept in EARLIER."""
    if is_among(path, [checksum(data)]):
        return
    written = read_receipt(receipt_of(path))
    if not overwrite:
        check_file(path, resembles)
    with replacing(path) as scratch:
        scratch.write_bytes(data)
        if path.is_file() and not written and not overwrite:
            kept = unused(path.parent / EARLIER / path.name)
            with replacing(kept) as copy:
                copy.write_bytes(path.read_bytes())
            warnings.warn(f"Vestige cannot tell whether {path} was edited, so it is kept as {kept}", stacklevel=3)
        # Until the file is renamed, the one before it must still count as Vestige's.
        before = [checksum(path)] if is_among(path, written) else []
        write_receipt(receipt_of(path), [*before, checksum(data)])
