"""The files of knowledge editing: CounterFact, zsRE and KnowEdit. The answer is the true target, never the edit."""

from collections.abc import Mapping
from typing import Any

from vestige.suites.questions.files.literals import literal
from vestige.suites.questions.files.records import check_repeated, check_rows, column_name
from vestige.suites.questions.files.tables import Rows, cell_text, characters, columns_of, is_blank

_NEST = "requested_rewrite"
_EDITS = ("target_false", "target_new")
COLUMNS = (_NEST, "target_true", *_EDITS)


def unnest(rows: Rows, name: str) -> Rows:
    """Lift the prompt, subject and targets out of CounterFact's `requested_rewrite`."""
    columns = [column_name(column) for column in columns_of(rows)]
    if {"prompt", "answer"} <= set(columns) or not any(column.startswith(COLUMNS) for column in columns):
        return rows
    flat: Rows = {}
    repeated = 0
    for place, given in rows.items():
        row = {lifted_name(column): value for column, value in given.items()}
        nested = literal(row.pop(_NEST, {}))
        if isinstance(nested, list):
            # MQuAKE lists several facts, and its other columns are about a question that chains them.
            row = {column: value for column, value in row.items() if column == "case_id"}
        rewrites = nested if isinstance(nested, list) else [nested]
        check_rows(len(flat) + len(rewrites), name, "facts")
        repeated += (len(rewrites) - 1) * characters(row)
        check_repeated(repeated, name)
        if not rewrites or not all(isinstance(rewrite, Mapping) for rewrite in rewrites):
            raise ValueError(f"{place}: {_NEST!r} must hold a prompt, a subject and a target_true")
        for number, rewrite in enumerate(rewrites, 1):
            fact_place = place if len(rewrites) == 1 else f"{place}, fact {number}"
            flat[fact_place] = _plain_targets({**rewrite, **row})
    return flat


def fill(rows: Rows, name: str, counterfact: bool) -> str:
    """Put each subject in its prompt. CounterFact's edit is an object of the same relation, so a fair wrong answer."""
    with_wrong = counterfact and "wrong" not in columns_of(rows)
    repeated = 0
    for place, row in rows.items():
        templated = isinstance(row.get("prompt"), str) and "{}" in row["prompt"]
        if templated and (counterfact or "subject" in row):
            subject = cell_text(row.get("subject"), f"{place}: 'subject'")
            repeated += (row["prompt"].count("{}") - 1) * len(subject)
            check_repeated(repeated, name)
            row["prompt"] = row["prompt"].replace("{}", subject)
        if with_wrong:
            row["wrong"] = [row[column] for column in _EDITS if not is_blank(row.get(column))][:1]
    if counterfact:
        return "CounterFact, with its edit as the wrong answer"
    return "an editing file, without its edits"


def lifted_name(column: str) -> str:
    """`pandas.json_normalize` writes requested_rewrite.target_true.str for target_true."""
    if not column_name(column).startswith(COLUMNS):
        return column
    return column_name(column).removeprefix(f"{_NEST}.").removesuffix(".str")


def _plain_targets(row: dict[str, Any]) -> dict[str, Any]:
    for column in ("target_true", *_EDITS):
        target = literal(row.get(column))
        if isinstance(target, Mapping):
            row[column] = target.get("str")
    return row
