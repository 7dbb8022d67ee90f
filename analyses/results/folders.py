"""A result's folder on disk: its record, tables, figures and report. See docs/formats.md."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from vestige.activations.files.atomic import remove_abandoned, replacing
from vestige.activations.files.hashing import checksum
from vestige.activations.files.ownership import EARLIER, check_writable, is_among, numbered, unused
from vestige.activations.files.redaction import redacted
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.results.exports import as_csv, as_latex
from vestige.analyses.results.tables import with_lists

_VERSION = 1
_LOCK = ".vestige.lock"
_UNFINISHED = "unfinished"  # the record's list of the parts that it lacks, and the folder for such a result
_SUBFOLDERS = ("figures", "tables", "studies")
_BOOKKEEPING = ("format", "version", "complete", "files", "checksums")


def _plain(value: Any) -> Any:
    """An option that JSON has no form for, such as numpy's integer, must not cost the result."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else redacted(str(value))


def _as_json(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, indent=1, default=_plain).encode()


def _seal(record: Mapping[str, Any]) -> str:
    """The record's own checksum, which leaves out the checksums."""
    return checksum(_as_json({key: value for key, value in record.items() if key != "checksums"}))


def _listed(record: Mapping[str, Any]) -> list[str]:
    """The files that a record lists, but none that lies outside its folder."""
    return [name for name in record.get("files", []) if not Path(name).is_absolute() and ".." not in Path(name).parts]


def _is_whole(record: Mapping[str, Any]) -> bool:
    """Whether all the files that it lists are in place, though the run may not have ended."""
    return bool(record.get("complete") or record.get(_UNFINISHED))


def _paths(value: Any) -> Iterator[str]:
    """Every text in some arguments, since any may name a file."""
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping):
        yield from _paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _paths(entry)


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


def save_or_rescue(save: Callable[[Path], Path], folder: str | os.PathLike[str]) -> Path:
    """For the end of a run: if a file has come in the way since its start, the result must not be lost either."""
    try:
        return save(Path(folder))
    except FileExistsError as error:
        report = save(unused(Path(folder) / "new"))
        error.add_note(f"The new result is saved in {report.parent}.")
        raise


@dataclass(frozen=True)
class Format:
    """The files of one kind of result, and how they are written and read without losing anyone's work.

    The record lists each file with its checksum. Only a file that still has its checksum is ever deleted.
    """

    kind: str  # "audit" or "study"
    tables: tuple[str, ...]  # saved as Parquet
    spreadsheets: tuple[str, ...]  # those that are saved as CSV too
    optional: tuple[str, ...] = ()  # tables that are saved only if they have rows
    figures: tuple[str, ...] = ()  # those that any result of this kind may have

    @property
    def _record_file(self) -> str:
        return f"{self.kind}.json"

    @property
    def _waiting(self) -> str:
        """The folder in which a result waits until all of it is written."""
        return f".vestige-next-{self.kind}"

    def patterns(self, figures: Iterable[str] = (), prefix: str = "") -> list[str]:
        """Globs for what `files` may give, for a result with these figures."""
        names = ["summary.tex", *(f"{name}.csv" for name in self.spreadsheets)]
        names += [f"tables/{name}.parquet" for name in (*self.tables, *self.optional)]
        names += [f"tables/{name}.csv" for name in self.optional]
        stems = [re.sub(r"[^\w-]+", "-", name) for name in (*self.figures, *figures)]
        endings = (".png", ".pdf", "_[0-9]*_*.png", "_[0-9]*_*.pdf")  # a figure of one model has its number and name
        names += [f"figures/{stem}{ending}" for stem in stems for ending in endings]
        return [prefix + name for name in names]

    def check(self, folder: str | os.PathLike[str] | None, patterns: Iterable[str] = (), inputs: Any = ()) -> None:
        """Refuse a folder in which saving would replace anything but an earlier result of this kind, as it was saved.

        `patterns` are globs for further files that will be written. `inputs` are arguments that may name files to read.
        """
        if folder is None:
            return
        folder = Path(folder)
        check_writable(folder)
        with FileLock(folder / _LOCK) if (folder / _LOCK).exists() else nullcontext():
            self._settle(folder)
            existing = [path for pattern in (*self.patterns(), *patterns) for path in folder.glob(pattern)]
            self._refuse(folder, [path.relative_to(folder).as_posix() for path in existing])
            replaced = [folder / name for name in _listed(self._record(folder) or {})]
        endings = tuple({path.name for path in replaced})
        for given in _paths(inputs):
            if given.endswith(endings) and Path(given).expanduser().resolve() in map(Path.resolve, replaced):
                raise FileExistsError(f"{given} is an input, and this run would replace it: choose another folder")

    def _refuse(self, folder: Path, names: Collection[str]) -> None:
        """Raise if a file of the earlier result was edited, or if another's file has one of these `names`."""
        record = self._record(folder)
        taken = {part for name in names for part in Path(name).parents if (folder / part).is_file()}
        taken |= {Path(name) for name in names if os.path.lexists(folder / name)}
        if record is None:
            taken |= {
                Path(name) for name in (self._record_file, "report.html", *_SUBFOLDERS) if (folder / name).exists()
            }
        listed = _listed(record or {})
        checksums = (record or {}).get("checksums", {})
        for name in sorted(taken - set(map(Path, listed))):
            if not is_among(folder / name, checksums.values()):  # as where the file system ignores case
                raise FileExistsError(
                    f"{folder} holds a {name.as_posix()} that no {self.kind} wrote: move it, or choose another folder"
                )
        for path in (folder / name for name in listed if name in checksums):
            if os.path.lexists(path) and not is_among(path, checksums.values()):
                raise FileExistsError(f"{path} has changed since Vestige wrote it: move it, or choose another folder")

    def files(self, result: Any, drawn: Sequence[Drawn], prefix: str = "") -> dict[str, bytes]:
        """A result's tables and figures, by their paths within the folder."""
        files = {f"figures/{figure.name}.{kind}": data for figure in drawn for kind, data in figure.files.items()}
        files |= {f"tables/{name}.parquet": getattr(result, name).to_parquet() for name in self.tables}
        for name in self.optional:
            table = getattr(result, name)
            if len(table):
                files |= {f"tables/{name}.parquet": table.to_parquet(), f"tables/{name}.csv": as_csv(table)}
        filled = [name for name in self.spreadsheets if len(getattr(result, name))]
        files |= {f"{name}.csv": as_csv(getattr(result, name)) for name in filled}
        files["summary.tex"] = as_latex(result.headline)
        return {prefix + name: data for name, data in files.items()}

    def place_for_unfinished(self, folder: Path) -> Path:
        """Where a run that has not ended may be saved: in place of no finished result, and of no finished study."""
        record = self._record(folder) or {}
        if not (record.get("complete") or record.get("studies")):
            return folder
        for place in numbered(folder / _UNFINISHED):
            record = self._record(place) or {}
            if not os.path.lexists(place) or (record.get(_UNFINISHED) and not record.get("studies")):
                break
        return place

    def write(self, folder: Path, files: Mapping[str, bytes], record: Mapping[str, Any]) -> None:
        """One save at a time writes to a folder. The earlier result is not touched until all of this one is on disk."""
        books = {"format": f"vestige-{self.kind}", "version": _VERSION, "complete": not record.get(_UNFINISHED)}
        whole = json.loads(_as_json({**books, "files": sorted(files), **record}))
        whole["checksums"] = {self._record_file: _seal(whole)} | {name: checksum(data) for name, data in files.items()}
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            self._settle(folder)
            self._refuse(folder, files)
            for place in (folder, *self._subfolders(folder)):
                remove_abandoned(place)
            try:
                for name, data in (*files.items(), (self._record_file, _as_json(whole))):
                    with replacing(folder / self._waiting / name) as scratch:
                        scratch.write_bytes(data)
            finally:
                self._settle(folder)
            if whole["complete"]:
                self._remove_unfinished(folder)

    def _settle(self, folder: Path) -> None:
        """Put a waiting result in place if it is all there, or else discard it. A save that was killed ends here."""
        waiting = folder / self._waiting
        record = self._record(waiting)
        if record is not None:
            names = [name for name in _listed(record) if (waiting / name).exists()]
            self._make_way(folder, names, keep=set(_listed(record)) - set(names))
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(waiting / name, folder / name)
            (waiting / self._record_file).replace(folder / self._record_file)
        shutil.rmtree(waiting, ignore_errors=True)

    def _make_way(self, folder: Path, names: Iterable[str], keep: set[str]) -> None:
        """Remove the earlier result's files. Whatever has no checksum to vouch for it is moved to EARLIER instead."""
        record = self._record(folder) or {}
        checksums = record.get("checksums", {})
        aside = unused(folder / EARLIER)
        if _is_whole(record):
            if checksums.get(self._record_file) != _seal(record):
                aside.mkdir()
                shutil.copy(folder / self._record_file, aside)
            with replacing(folder / self._record_file) as scratch:
                scratch.write_bytes(_as_json(record | {"complete": False, _UNFINISHED: []}))
        for name in sorted({*_listed(record), *names} - keep):
            if is_among(folder / name, checksums.values()):
                (folder / name).unlink()
            elif os.path.lexists(folder / name):
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(folder / name, aside / name)
        _remove_empty({folder / part for name in _listed(record) for part in Path(name).parents[:-1]})
        if aside.exists():
            warnings.warn(f"the earlier {self.kind} may have been edited, so it is kept in {aside}", stacklevel=2)

    def _remove_unfinished(self, folder: Path) -> None:
        """What stopped reruns left now has a finished successor. One that the user has edited stays."""
        for place in [place for place in folder.iterdir() if re.fullmatch(rf"{_UNFINISHED}(-\d+)?", place.name)]:
            with suppress(OSError, ValueError):
                self._settle(place)
                record = self._record(place) or {}
                if record.get(_UNFINISHED) or list(place.iterdir()) == [place / _LOCK]:
                    self._refuse(place, ())
                    for name in (self._record_file, *_listed(record), _LOCK):
                        (place / name).unlink(missing_ok=True)
                    _remove_empty([place, *self._subfolders(place)])

    @staticmethod
    def _subfolders(folder: Path) -> list[Path]:
        return [place for name in _SUBFOLDERS for place in (folder / name).glob("**") if place.is_dir()]

    @contextmanager
    def reading(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Yield the record. A reader holds no lock, so afterwards it checks that no save has come between."""

        def stamp() -> tuple[int, int] | None:
            path = folder / self._record_file
            return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None

        if (folder / self._waiting / self._record_file).exists() and os.access(folder, os.W_OK):
            with FileLock(folder / _LOCK):
                self._settle(folder)
        before = stamp()
        record = self._record(folder)
        if record is None:
            raise FileNotFoundError(f"{folder} holds no {self.kind}: it has no readable {self._record_file}")
        if not _is_whole(record):
            raise ValueError(f"the {self.kind} in {folder} was not saved whole: run it again")
        yield {key: value for key, value in record.items() if key not in _BOOKKEEPING}
        if stamp() != before:
            raise OSError(f"the {self.kind} in {folder} was saved again while it was being read: open it again")

    def read_tables(self, folder: Path) -> dict[str, pd.DataFrame]:
        paths = {name: folder / "tables" / f"{name}.parquet" for name in (*self.tables, *self.optional)}
        tables = {name: pd.read_parquet(path) for name, path in paths.items() if name in self.tables or path.is_file()}
        return tables | {"items": with_lists(tables["items"])}

    def _record(self, folder: Path) -> dict[str, Any] | None:
        try:
            record = json.loads((folder / self._record_file).read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        if not isinstance(record, dict) or record.get("format") != f"vestige-{self.kind}":
            return None
        if record.get("version") != _VERSION:
            raise ValueError(f"the {self.kind} in {folder} has format version {record.get('version')}: upgrade Vestige")
        return record
