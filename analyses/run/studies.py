"""Make a study of an analysis's tables, and refuse tables of the wrong shape."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import pandas as pd

from vestige.analyses.results.study import Study
from vestige.analyses.results.tables import stacked

Table: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame] | None


def make_study(
    analysis: Any, summary: pd.DataFrame, tables: Mapping[str, Table], record: dict[str, Any], roles: Mapping[str, str]
) -> Study:
    name = analysis.name
    summary = _checked_summary(name, summary, roles)
    values = list(summary.columns.drop(["role", "finding"]))
    if not values:
        raise ValueError(f"the summary of the {name} analysis has no column of values")
    usual = {"title": name.replace("_", " ").capitalize(), "headline": values[0], "summary": values}
    display = usual | dict(getattr(analysis, "display", {})) | record.get("display", {})
    if absent := [column for column in (display["headline"], *display["summary"]) if column not in summary]:
        raise ValueError(f"the {name} analysis displays {absent[0]!r}, but its summary has only {', '.join(values)}")
    record = record | {"display": display}
    if not type(analysis).__module__.startswith("vestige."):
        record["analysis"] = type(analysis).__qualname__
    whole = {kind: _as_one(name, kind, table) for kind, table in tables.items()}
    return Study(name, summary, **whole, record=record, drawings=getattr(analysis, "figures", {}))


def _checked_summary(name: str, summary: Any, roles: Mapping[str, str]) -> pd.DataFrame:
    """With the models as its index, their `role` first and their `finding` last."""
    if not isinstance(summary, pd.DataFrame):
        raise ValueError(f"the summary of the {name} analysis must be a DataFrame, not {type(summary).__name__}")
    summary = summary.set_index("model") if "model" in summary else summary.rename_axis("model")
    summary = summary.rename(columns=str)
    known = "role" in summary or summary.index.isin(list(roles)).all()
    if not known or summary.index.has_duplicates or summary.empty:
        raise ValueError(
            f"the summary of the {name} analysis needs one row a model, indexed by name ({', '.join(roles)}): "
            f"got the rows {summary.index[:5].tolist()}"
        )
    for column, values in summary.items():
        if not values.map(pd.api.types.is_scalar).all():
            raise ValueError(f"the summary of the {name} analysis needs one number or text a model in {column!r}")
    summary = summary.assign(role=summary.get("role", summary.index.map(roles)), finding=summary.get("finding", ""))
    return summary[["role", *summary.columns.drop(["role", "finding"]), "finding"]]


def _as_one(name: str, kind: str, table: Table) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    table = {} if table is None else table
    if not isinstance(table, Mapping) or not all(isinstance(part, pd.DataFrame) for part in table.values()):
        raise ValueError(f"the {name} analysis must give `{kind}` as a DataFrame, or a dict of them by model")
    return stacked({model: part for model, part in table.items() if len(part)})
