"""The apostrophe that keeps a spreadsheet from running a text in a CSV as a formula, and how it is taken off again."""

import codecs
import re
import warnings
from pathlib import Path

# A text that already looks guarded is guarded once more, so that taking one apostrophe off is always right.
_NEEDS_GUARD = re.compile(r"'*\s*[=+\-@]")
_GUARDED = re.compile(r"'+\s*[=+\-@]")
_QUOTATION = re.compile(r"'[=+\-@][^']*'(?!\w)")
_BARE_FORMULA = re.compile(r"[=+@]|-(?!(?:[\d.]+(?:e[+-]?\d+)?|inf)$)")


def guard(text: str) -> str:
    return f"'{text}" if _NEEDS_GUARD.match(text) else text


def may_be_export(path: Path) -> bool:
    """Whether this is a CSV that opens with a byte-order mark, as all of `vg.export`'s do."""
    if path.suffix.lower() != ".csv" or not path.expanduser().is_file():
        return False
    with path.expanduser().open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def unguard(rows: list[dict[str, str]], path: Path) -> None:
    """Take the guards off in place. A file that has a formula without a guard was not written by `vg.export`."""
    guarded = [text for row in rows for pair in row.items() for text in pair if _GUARDED.match(text)]
    if not guarded:
        return
    if not may_be_export(path) or any(_BARE_FORMULA.match(text) for row in rows for text in row.values()):
        warnings.warn(
            f"{path}: {guarded[0][:60]!r} keeps its first apostrophe, since the file is not as `vg.export` writes it. "
            "If the apostrophe only guards against a formula, remove it",
            stacklevel=2,
        )
        return
    quoted = next(filter(_QUOTATION.match, guarded), None)
    if quoted:
        warnings.warn(
            f"{path}: the first apostrophe of {quoted[:60]!r} was read as a guard against a formula, and removed. "
            "If it opens a quotation, write it twice",
            stacklevel=2,
        )
    for row in rows:
        plain = {_plain(column): _plain(text) for column, text in row.items()}
        row.clear()
        row.update(plain)


def _plain(text: str) -> str:
    return text[1:] if _GUARDED.match(text) else text
