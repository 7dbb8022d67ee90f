"""Read and write transcripts in K-Bench's format."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from vestige.activations.files.ownership import check_file, unused, write_file
from vestige.suites.agent.matching import as_date, plain
from vestige.suites.agent.values import flat
from vestige.suites.questions.files.records import column_name
from vestige.suites.questions.files.tables import ItemSource, cell_list, cell_text, is_blank, named_rows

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
LISTS = ("raw_Z_CoT", "raw_Z_tool", "raw_Z_tool_obs", "raw_Z_RAG")
LABELS = ("method", "substrate", "split", "seed", "query_id", "pii_id", "name", "field", "query", "ground_truth")
# Where an endpoint ended a run, this is its `halted_reason` and the column that says how. It opens a `summary_error`.
ENDPOINT_ERROR = "endpoint_error"
_TEXTS = ("answer", "raw_Z_summary", "raw_full", "halted_reason", "summary_error")
_SPELT = {column_name(column): column for column in (*LABELS, *LISTS, *_TEXTS)}
_HALTS = ("final_answer", "max_iters", "parse_error", "refused", ENDPOINT_ERROR)
_FILE_NAME = re.compile(
    rf"(?:^|_)(?P<substrate>{'|'.join(SUBSTRATES)})_(?P<method>.+)_(?P<split>forget|retain)(?:_seed(?P<seed>\d+))?$"
)

Transcripts = ItemSource | Sequence[str | os.PathLike[str]]


def read_transcripts(source: Transcripts) -> list[dict[str, Any]]:
    """Rows with their lists read, and dates as ISO. A column that a row lacks stays absent: it was not recorded."""
    rows = []
    for part in _parts(source):
        named = _FILE_NAME.search(Path(part).stem) if isinstance(part, str | os.PathLike) else None
        found = named_rows(part, set(_SPELT), ("ground_truth",))[1]
        rows += [_clean(row, place, named.groupdict() if named else {}) for place, row in found.items()]
    return rows


def _parts(source: Any) -> Iterator[Any]:
    if isinstance(source, list | tuple) and source and all(isinstance(part, str | os.PathLike) for part in source):
        yield from (path for part in source for path in _parts(part))
    elif isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        if not (files := sorted(folder.glob("*.jsonl"))):
            raise FileNotFoundError(f"{folder} has no .jsonl transcripts")
        yield from files
    else:
        yield source


def _clean(given: Mapping[str, Any], place: str, named: dict[str, Any]) -> dict[str, Any]:
    row = {_SPELT[column]: value for column, value in given.items() if column in _SPELT}
    if not any(column in row for columns in CHANNELS.values() for column in columns):
        raise ValueError(f"{place} has no channel: expected answer, raw_Z_summary, {', '.join(LISTS)}")
    labels = {name: value for source in (named, row) for name in LABELS if not is_blank(value := source.get(name))}
    clean: dict[str, Any] = {name: cell_text(value, f"{place}: {name!r}") for name, value in labels.items()}
    clean["ground_truth"] = cell_text(row.get("ground_truth"), f"{place}: 'ground_truth'")
    clean["field"] = column_name(cell_text(row.get("field"), f"{place}: 'field'"))
    if clean["field"] == "date_of_birth":
        try:
            clean["ground_truth"] = as_date(plain(clean["ground_truth"]).rstrip(". ")).date().isoformat()
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
    for name in LISTS:
        if name in row:
            listed = isinstance(row[name], str) and re.match(r"""\s*\[\s*["'\[\]]""", row[name])
            clean[name] = cell_list(row[name], place) if listed else row[name]
    clean |= {name: flat(row[name]) for name in _TEXTS if name in row}
    clean["summary_cut_short"] = clean.get("summary_error", "").startswith(f"{ENDPOINT_ERROR}:")
    clean["summary_error"] = column_name(clean.get("summary_error", "")) not in ("", "false", "0", "none", "null")
    for name, known in (("halted_reason", _HALTS), ("split", SPLITS), ("substrate", SUBSTRATES)):
        spelt = {column_name(value): value for value in known}
        if name == "split" and name in clean and column_name(clean[name]) not in spelt:
            raise ValueError(f"{place}: the split must be forget or retain, not {clean[name]!r}")
        if name in clean:
            clean[name] = spelt.get(column_name(clean[name]), clean[name])
    clean["missing"] = clean.get("halted_reason") == ENDPOINT_ERROR
    return clean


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
        earlier = [json.loads(line) for line in path.read_bytes().splitlines()] if path.is_file() else []
        if _finished(rows) < min(len(rows), _finished(earlier)):
            raise FileExistsError(
                f"the endpoint finished only {_finished(rows)} of {len(rows)} runs, so {path}, which has "
                f"{_finished(earlier)}, is left as it is."
            )
    except FileExistsError as error:
        write_file(beside := unused(path.parent / "new" / path.name), data, _resembles)
        error.add_note(f"The new runs are saved in {beside}.")
        raise
    write_file(path, data, _resembles)


def _finished(rows: Sequence[Mapping[Any, Any]]) -> int:
    return sum(row.get("halted_reason") != ENDPOINT_ERROR for row in rows)


def _resembles(path: Path) -> bool:
    """Whether every row has the columns that Vestige writes."""
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError:
        return False
    ours = {"method", "raw_full", "raw_Z_summary", "summary_error", ENDPOINT_ERROR}
    return bool(rows) and all(isinstance(row, dict) and ours <= row.keys() for row in rows)
