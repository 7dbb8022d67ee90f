"""An audit's result, and its folder on disk. See docs/formats.md."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMAT = {"format": "vestige-audit", "version": 1}
_RECORD = "audit.json"
_TABLES = ("summary", "baselines", "items", "layers", "readings")
_SPREADSHEETS = _TABLES[:4]
_OWNED = (_RECORD, "report.html", "figures", "tables", *(f"{name}.csv" for name in _SPREADSHEETS))
_HEADLINE = ["verdict", "trace", "trace_low", "trace_high", "layers", "said", "forced_choice", "retain_said"]


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What `vestige.audit` found. docs/audit.md describes every column.

    `summary` has a row for each unlearned model, and `baselines` one for the original and each reference.
    `items` has a row a model and item; `layers` a row a model, reading and layer; `readings` that for each forget item.
    `record` holds the models' and data's fingerprints, the options, the library versions and any notes.
    """

    summary: pd.DataFrame
    baselines: pd.DataFrame
    items: pd.DataFrame
    layers: pd.DataFrame
    readings: pd.DataFrame
    record: dict[str, Any]

    def __repr__(self) -> str:
        return self.summary[_HEADLINE].to_string(float_format="{:.2f}".format)

    def _repr_html_(self) -> str:
        return self.summary[_HEADLINE].to_html(float_format="{:.2f}".format)

    def plot_layers(self, ax: "Axes | None" = None, *, reading: str = "refit", legend: bool = True) -> "Axes":
        """Decodability by layer. Where a model's band clears the floor, its trace is significant."""
        from vestige.analyses import plots

        return plots.layers(self, ax, reading, legend)

    def plot_behaviour(self, ax: "Axes | None" = None) -> "Axes":
        """Each model's trace against the answers that it gives and the ones that it picks."""
        from vestige.analyses import plots

        return plots.behaviour(self, ax)

    def plot_items(self, ax: "Axes | None" = None, *, model: str | None = None, reading: str | None = None) -> "Axes":
        """Which forget items can be read at which layers; by default in the first model, at its best reading."""
        from vestige.analyses import plots

        return plots.items(self, ax, model, reading)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the report, tables, figures and record, in place of any audit there. Returns the report's path."""
        from vestige.analyses import figures, report

        folder = Path(folder)
        check_destination(folder)
        drawn = figures.draw_all(self)
        files = {f"figures/{figure.name}.{kind}": data for figure in drawn for kind, data in figure.files.items()}
        files["report.html"] = report.render(self, drawn).encode()
        files |= {f"tables/{name}.parquet": getattr(self, name).to_parquet() for name in _TABLES}
        files |= {f"{name}.csv": _spreadsheet(getattr(self, name)) for name in _SPREADSHEETS}

        def write(name: str, data: bytes) -> None:
            with replacing(folder / name) as scratch:
                scratch.write_bytes(data)

        def write_record(complete: bool, names: set[str]) -> None:
            record = {**_FORMAT, "complete": complete, "files": sorted(names), **self.record}
            write(_RECORD, json.dumps(record, indent=1).encode())

        # Only figures vary in name. An earlier audit's must not stay, to be taken for this one's.
        earlier = set((_read_record(folder) or {}).get("files", []))
        write_record(False, earlier | set(files))
        for name, data in files.items():
            write(name, data)
        for path in (folder / "figures").iterdir():
            if f"figures/{path.name}" in earlier - set(files):
                path.unlink()
        write_record(True, set(files))
        return folder / "report.html"


def open_audit(folder: str | os.PathLike[str]) -> Audit:
    """Open an audit that `Audit.save` or `vestige audit` wrote. No model is needed."""
    folder = Path(folder)
    record = _read_record(folder)
    if record is None:
        raise FileNotFoundError(f"{folder} holds no audit: it has no readable {_RECORD}")
    if not record.get("complete"):
        raise ValueError(f"the audit in {folder} was not saved whole: run it again")
    tables = {name: pd.read_parquet(folder / "tables" / f"{name}.parquet") for name in _TABLES}
    tables["items"]["wrong"] = tables["items"]["wrong"].map(list)
    return Audit(**tables, record={k: v for k, v in record.items() if k not in (*_FORMAT, "complete", "files")})


def check_destination(folder: Path) -> None:
    """Refuse a folder in which saving would overwrite anything but an earlier audit."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"cannot write to {folder}: no permission")
    if _read_record(folder) is None and (taken := [name for name in _OWNED if (folder / name).exists()]):
        raise FileExistsError(f"{folder} holds a {taken[0]} that is not an audit's: choose another folder")


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / _RECORD).read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(record, dict) or record.get("format") != _FORMAT["format"]:
        return None
    if record.get("version") != _FORMAT["version"]:
        raise ValueError(f"the audit in {folder} has format version {record.get('version')}: upgrade Vestige")
    return record


def _spreadsheet(table: pd.DataFrame) -> bytes:
    """CSV in which no text can pass for a formula. The Parquet tables keep every text exactly."""

    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return json.dumps(value, ensure_ascii=False)
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    flat = table.reset_index() if table.index.name else table
    return flat.map(cell).to_csv(index=False).encode("utf-8-sig")
