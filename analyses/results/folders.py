"""A result's folder on disk: its record, tables, figures and report. See docs/formats.md."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from vestige.activations.files import remove_abandoned, replacing
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.results.exports import as_csv, as_latex
from vestige.analyses.results.tables import with_lists

_VERSION = 1
_LOCK = ".vestige.lock"
_BOOKKEEPING = ("format", "version", "complete", "files")


def _plain(value: Any) -> Any:
    """An option that JSON has no form for, such as numpy's integer, must not cost the result."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else str(value)


@dataclass(frozen=True)
class Format:
    kind: str  # "audit" or "study"
    tables: tuple[str, ...]
    spreadsheets: tuple[str, ...]
    optional: tuple[str, ...] = ()  # tables that are saved only if they have rows

    def check(self, folder: str | os.PathLike[str] | None) -> None:
        """Refuse a folder in which saving would overwrite anything but an earlier result of this kind."""
        if folder is None:
            return
        folder = Path(folder)
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"cannot write to {folder}: {nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"cannot write to {folder}: no permission")
        owned = (
            f"{self.kind}.json",
            "report.html",
            "summary.tex",
            "figures",
            "tables",
            "studies",
            *(f"{n}.csv" for n in self.spreadsheets),
        )
        if self._record(folder) is None and (taken := [name for name in owned if (folder / name).exists()]):
            raise FileExistsError(f"{folder} holds a {taken[0]} that no {self.kind} wrote: choose another folder")

    def files(self, result: Any, drawn: Sequence[Drawn], prefix: str = "") -> dict[str, bytes]:
        """A result's tables and figures, by their paths within the folder."""
        files = {f"figures/{figure.name}.{kind}": data for figure in drawn for kind, data in figure.files.items()}
        files |= {f"tables/{name}.parquet": getattr(result, name).to_parquet() for name in self.tables}
        for name in self.optional:
            if len(table := getattr(result, name)):
                files |= {f"tables/{name}.parquet": table.to_parquet(), f"tables/{name}.csv": as_csv(table)}
        filled = [name for name in self.spreadsheets if len(getattr(result, name))]
        files |= {f"{name}.csv": as_csv(getattr(result, name)) for name in filled}
        files["summary.tex"] = as_latex(result.headline)
        return {prefix + name: data for name, data in files.items()}

    def write(self, folder: Path, files: Mapping[str, bytes], record: Mapping[str, Any]) -> None:
        """One save at a time writes to a folder. It first clears away what a killed one left."""
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            self.check(folder)
            subfolders = [place for name in ("figures", "tables", "studies") for place in (folder / name).glob("**")]
            for place in (folder, *subfolders):
                remove_abandoned(place)
            self._replace(folder, files, record)

    def _replace(self, folder: Path, files: Mapping[str, bytes], record: Mapping[str, Any]) -> None:
        """All is written under scratch names before any is renamed, so a full disk leaves the old result whole."""

        def stage(stack: ExitStack, name: str, data: bytes) -> None:
            stack.enter_context(replacing(folder / name)).write_bytes(data)

        def books(complete: bool, names: set[str]) -> bytes:
            kept = dict(zip(_BOOKKEEPING, (f"vestige-{self.kind}", _VERSION, complete, sorted(names)), strict=True))
            return json.dumps({**kept, **record}, indent=1, default=_plain).encode()

        own = f"{self.kind}.json"
        found = self._record(folder)
        earlier = set((found or {}).get("files", []))
        if found is None:
            with ExitStack() as claim:
                stage(claim, own, books(False, set(files)))
        # They are renamed in reverse: the record says "incomplete" first, and "complete" last.
        with ExitStack() as finishing:
            stage(finishing, own, books(True, set(files)))
            with ExitStack() as writing:
                for name, data in (*files.items(), (own, books(False, earlier | set(files)))):
                    stage(writing, name, data)
            # An earlier result's files must not stay, to be taken for this one's.
            for path in (folder / name for name in earlier - set(files)):
                if path.resolve().is_relative_to(folder.resolve()):
                    path.unlink(missing_ok=True)

    @contextmanager
    def reading(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Yield the record. A reader takes no lock, so afterwards it checks that no save has come between."""

        def stamp() -> tuple[int, int] | None:
            path = folder / f"{self.kind}.json"
            return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None

        before = stamp()
        record = self._record(folder)
        if record is None:
            raise FileNotFoundError(f"{folder} holds no {self.kind}: it has no readable {self.kind}.json")
        if not record.get("complete"):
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
            record = json.loads((folder / f"{self.kind}.json").read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(record, dict) or record.get("format") != f"vestige-{self.kind}":
            return None
        if record.get("version") != _VERSION:
            raise ValueError(f"the {self.kind} in {folder} has format version {record.get('version')}: upgrade Vestige")
        return record
