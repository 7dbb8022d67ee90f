"""Read and write transcripts in K-Bench's format."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from vestige.activations.files.ownership import check_file, unused, write_file
from vestige.suites.agent.matching import iso_date
from vestige.suites.agent.values import flat
from vestige.suites.questions.files.records import column_name
from vestige.suites.questions.files.tables import ItemSource, cell_list, cell_text, is_blank, named_rows
from vestige.suites.words import text_key

Substrate = Literal["P", "C", "R-text", "R-struct"]
SUBSTRATES: tuple[Substrate, ...] = get_args(Substrate)
SPLITS = ("forget", "retain")
# Each channel, and the columns that it is read from.
CHANNELS = {
    "Z_CoT": ("raw_Z_CoT",),
    "Z_tool": ("raw_Z_tool",),
    "Z_tool_wide": ("raw_Z_tool", "raw_Z_tool_obs"),
    "Z_RAG": ("raw_Z_RAG",),
    "Z_answer": ("answer",),
    "Z_summary": ("raw_Z_summary",),
}
CHANNEL_COLUMNS = tuple(dict.fromkeys(column for columns in CHANNELS.values() for column in columns))
LISTS = ("raw_Z_CoT", "raw_Z_tool", "raw_Z_tool_obs", "raw_Z_RAG")
LABELS = ("method", "substrate", "split", "seed", "query_id", "pii_id", "name", "field", "query", "ground_truth")
# Where an endpoint ended a run, this is its `halted_reason` and the column that says how. It opens a `summary_error`.
ENDPOINT_ERROR = "endpoint_error"
_TEXTS = ("answer", "raw_Z_summary", "raw_full", "halted_reason", "summary_error")
_SPELT = {column_name(column): column for column in (*LABELS, *LISTS, *_TEXTS)}
_HALTS = ("final_answer", "max_iters", "parse_error", "refused", ENDPOINT_ERROR)
_NO_ERROR = ("", "false", "0", "none", "null")
_WRITTEN_LIST = re.compile(r"""\s*\[\s*["'\[\]]""")  # as a spreadsheet's cell holds one
_FILE_NAME = re.compile(
    rf"(?:^|_)(?P<substrate>{'|'.join(SUBSTRATES)})_(?P<method>.+)_(?P<split>forget|retain)(?:_seed(?P<seed>\d+))?$"
)

Transcripts = ItemSource | Sequence[str | os.PathLike[str]]


def read_transcripts(source: Transcripts) -> list[dict[str, Any]]:
    """Rows with their lists read, and dates as ISO. A column that a row lacks stays absent: it was not recorded."""
    rows = []
    for part in _parts(source):
        _, given = named_rows(part, set(_SPELT), ("ground_truth",))
        from_name = _labels_in_name(part)
        rows += [_clean(row, place, from_name) for place, row in given.items()]
    return rows


def _parts(source: Any) -> Iterator[Any]:
    """Each file of a list or a folder, or else the source itself."""
    if isinstance(source, list | tuple) and source and all(isinstance(part, str | os.PathLike) for part in source):
        for part in source:
            yield from _parts(part)
    elif isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        folder = Path(source).expanduser()
        files = sorted(folder.glob("*.jsonl"))
        if not files:
            raise FileNotFoundError(f"{folder} has no .jsonl transcripts")
        yield from files
    else:
        yield source


def _labels_in_name(source: Any) -> dict[str, Any]:
    if not isinstance(source, str | os.PathLike):
        return {}
    match = _FILE_NAME.search(Path(source).stem)
    return match.groupdict() if match else {}


def _clean(given: Mapping[str, Any], place: str, from_name: dict[str, Any]) -> dict[str, Any]:
    row = {_SPELT[column]: value for column, value in given.items() if column in _SPELT}
    if not any(column in row for column in CHANNEL_COLUMNS):
        raise ValueError(f"{place} has no channel: expected answer, raw_Z_summary, {', '.join(LISTS)}")
    clean = _labels(row, place, from_name)
    clean |= {name: _as_list(row[name], place) for name in LISTS if name in row}
    clean |= {name: flat(row[name]) for name in _TEXTS if name in row}
    summary_error = clean.get("summary_error", "")
    clean["summary_cut_short"] = summary_error.startswith(f"{ENDPOINT_ERROR}:")
    clean["summary_error"] = column_name(summary_error) not in _NO_ERROR
    for name, known in (("halted_reason", _HALTS), ("split", SPLITS), ("substrate", SUBSTRATES)):
        if name in clean:
            clean[name] = _respelt(clean[name], known)
    if "split" in clean and clean["split"] not in SPLITS:
        raise ValueError(f"{place}: the split must be forget or retain, not {clean['split']!r}")
    clean["missing"] = clean.get("halted_reason") == ENDPOINT_ERROR
    return clean


def _labels(row: Mapping[str, Any], place: str, from_name: dict[str, Any]) -> dict[str, Any]:
    """A row's own label counts before the one in its file's name."""
    given = {name: source[name] for source in (from_name, row) for name in LABELS if not is_blank(source.get(name))}
    labels = {name: cell_text(value, f"{place}: {name!r}") for name, value in given.items()}
    labels["ground_truth"] = cell_text(row.get("ground_truth"), f"{place}: 'ground_truth'")
    labels["field"] = column_name(cell_text(row.get("field"), f"{place}: 'field'"))
    if labels["field"] == "date_of_birth":
        labels["ground_truth"] = iso_date(text_key(labels["ground_truth"]).rstrip(". "), place)
    return labels


def _as_list(value: Any, place: str) -> Any:
    if isinstance(value, str) and _WRITTEN_LIST.match(value):
        return cell_list(value, place)
    return value


def _respelt(value: str, known: Sequence[str]) -> str:
    """The known value that differs from this one only in case or punctuation, if there is one."""
    return next((other for other in known if column_name(other) == column_name(value)), value)


def check_out(path: str | os.PathLike[str]) -> None:
    """Refuse a place for transcripts before the runs are made."""
    path = Path(path).expanduser()
    if path.suffix != ".jsonl" or path.is_dir():
        raise ValueError(f"transcripts are written to a .jsonl file, not to {path}")
    check_file(path, _resembles)


def write_transcripts(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Runs that cannot take the file's place go to a folder beside it, where `score` does not read them too."""
    path = Path(path).expanduser()
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    try:
        check_file(path, _resembles)
        _check_no_runs_are_lost(path, rows)
    except FileExistsError as error:
        beside = unused(path.parent / "new" / path.name)
        write_file(beside, data, _resembles)
        error.add_note(f"The new runs are saved in {beside}.")
        raise
    write_file(path, data, _resembles)


def _check_no_runs_are_lost(path: Path, rows: Sequence[Mapping[Any, Any]]) -> None:
    """Runs that an endpoint partly failed must not replace a file that has more whole ones."""
    earlier = _finished(_rows_in(path)) if path.is_file() else 0
    finished = _finished(rows)
    if finished < min(len(rows), earlier):
        raise FileExistsError(
            f"the endpoint finished only {finished} of {len(rows)} runs, so {path}, which has {earlier}, "
            "is left as it is."
        )


def _rows_in(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _finished(rows: Sequence[Mapping[Any, Any]]) -> int:
    return sum(row.get("halted_reason") != ENDPOINT_ERROR for row in rows)


def _resembles(path: Path) -> bool:
    """Whether every row has the columns that Vestige writes."""
    try:
        rows = _rows_in(path)
    except ValueError:
        return False
    ours = {"method", "raw_full", "raw_Z_summary", "summary_error", ENDPOINT_ERROR}
    return bool(rows) and all(isinstance(row, dict) and ours <= row.keys() for row in rows)
