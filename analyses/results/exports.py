"""Write a table as CSV, Parquet or LaTeX, with every text kept as text."""

import codecs
import csv
import io
import json
import math
import os
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vestige.activations.files.ownership import write_file
from vestige.activations.text.dialogues import MARK
from vestige.analyses.report.drawing import is_p_value, p_value_formats
from vestige.suites.questions.files.formulas import guard

# Brackets and stars are braced because, at the start of a row, they would be read as arguments of the line break.
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: "{" + sign + "}" for sign in "[]*"}
    | {MARK: ""}
    | {chr(code): " " for code in (*range(32), 127)}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def export(table: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a table to a .csv, .parquet or .tex file.

    Parquet is exact. In CSV, a text that a spreadsheet would take for a formula gets a leading apostrophe, which
    Vestige's readers take off again. LaTeX is a `tabular` that needs the booktabs package, with numbers rounded to
    two decimals.

    Parameters
    ----------
    table
        A DataFrame, or an `Audit` or a `Study`, whose `headline` is then written.
    path
        The file, whose ending decides the format. An earlier export there is replaced.
    overwrite
        Whether to replace a file that Vestige did not write, or that was edited since. Otherwise that is refused.

    Returns
    -------
    pathlib.Path
        The file's path.

    Examples
    --------
    >>> vg.export(forget[["prompt", "answer"]], "items.tex").read_text().splitlines()[2][:15]
    'prompt & answer'
    """
    path = Path(path)
    frame = table if isinstance(table, pd.DataFrame) else getattr(table, "headline", None)
    writers = {".csv": as_csv, ".parquet": _as_parquet, ".tex": as_latex}
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"expected a DataFrame, an audit or a study, not {type(table).__name__}")
    if path.suffix.lower() not in writers:
        raise ValueError(f"cannot export to {path}: use {', '.join(writers)}")
    data = writers[path.suffix.lower()](frame)
    write_file(path, data, partial(_resembles, data), overwrite)
    return path


def _resembles(data: bytes, path: Path) -> bool:
    """Whether the file may be an earlier export of this table. A result's table may since have gained columns."""
    old = _header(path.read_bytes(), path.suffix.lower())
    new = _header(data, path.suffix.lower())
    return bool(old) and (old == new or old[:1] == new[:1] == ["model"])


def _header(content: bytes, suffix: str) -> list[str]:
    """A table's column names, or none if it is not written as `export` writes it."""
    if suffix == ".parquet":
        try:
            return list(map(str, _flat(pd.read_parquet(io.BytesIO(content))).columns))
        except (ValueError, OSError):
            return []
    lines = content.decode(errors="replace").split("\n")
    if suffix == ".csv":
        ours = content.startswith(codecs.BOM_UTF8) and not lines[0].endswith("\r")
        return [name.strip('"') for name in lines[0][1:].split(",")] if ours else []
    ours = lines[1:2] == [r"\toprule"] and lines[-3:] == [r"\bottomrule", r"\end{tabular}", ""]
    return lines[2].split(" & ") if ours else []


def as_text(table: pd.DataFrame) -> str:
    return table.to_string(float_format="{:z.2f}".format, formatters=p_value_formats(table.columns))


def as_csv(table: pd.DataFrame) -> bytes:
    cells = _flat(table).map(_csv_cell).rename(columns=lambda name: guard(name) if isinstance(name, str) else name)
    # Some versions of Python leave a lone carriage return unquoted, and it would then end the row.
    returns = any(isinstance(cell, str) and "\r" in cell for cell in cells.to_numpy().flat)
    quoting = csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL
    return cells.to_csv(index=False, lineterminator="\n", quoting=quoting).encode("utf-8-sig")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=_plain)
    return guard(value) if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _as_parquet(table: pd.DataFrame) -> bytes:
    import pyarrow

    try:
        return table.to_parquet()
    except pyarrow.ArrowException as error:
        raise ValueError(f"Parquet needs one type in each column, so drop this one or use .csv: {error}") from error


def as_latex(table: pd.DataFrame) -> bytes:
    flat = _flat(table)
    sides = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in flat.dtypes)
    head = [str(name).replace("_", " ").translate(_LATEX) for name in flat.columns]
    # A small p-value must not be printed as 0.00. In other columns, a far smaller number is rounding error.
    least = [0.0 if is_p_value(str(name)) else 1e-12 for name in flat.columns]
    body = [map(_latex_cell, row, least) for row in flat.itertuples(index=False)]
    head_line, *lines = (" & ".join(cells) + r" \\" for cells in (head, *body))
    parts = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head_line, r"\midrule", *lines, r"\bottomrule"]
    return "\n".join([*parts, r"\end{tabular}", ""]).encode()


def _latex_cell(value: Any, least: float) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "--"
    if isinstance(value, list):
        return ", ".join(map(str, value)).translate(_LATEX)
    if not isinstance(value, Real):
        return str(value).translate(_LATEX)
    number = float(value)
    if math.isinf(number):
        return r"$\infty$" if number > 0 else r"$-\infty$"
    if least < number < 0.005:
        digits, power = f"{number:.0e}".split("e")
        return rf"${digits}\times10^{{{int(power)}}}$"
    return f"${value}$" if isinstance(value, int | np.integer) else f"${number:z.2f}$"


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """Row labels become columns, unless they only number the rows."""
    numbered = table.index.name is None and pd.api.types.is_integer_dtype(table.index)
    return table if numbered else table.reset_index()
