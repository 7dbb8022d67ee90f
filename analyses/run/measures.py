"""A user's own measures: functions of the items table, each of which becomes a column."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from vestige.analyses.results.audit import Audit


class Measure(Protocol):
    def __call__(self, items: pd.DataFrame, /) -> Any:
        """A number, or true or false, for each row of `Audit.items`."""


def check_measures(measures: Mapping[str, Measure]) -> None:
    if not isinstance(measures, Mapping):
        raise ValueError("give `measures` as a dict, with a name for each: {'length': function}")
    for name, function in measures.items():
        if not (isinstance(name, str) and name and callable(function)):
            raise ValueError(f"the measure {name!r} must be a function of the items table, named by a text")


def with_measure(audit: Audit, name: str, function: Measure) -> Audit:
    """The summary gets its mean over the forget set, and as `retain_<name>` that over the retain set."""
    items = audit.items.assign(**{name: _values(name, function(audit.items.copy()), audit.items.index)})
    means = items.pivot_table(name, index="model", columns="set", dropna=False).astype(float)
    columns = {name: means["forget"], f"retain_{name}": means["retain"]}
    record = audit.record | {"measures": [*audit.record.get("measures", []), name]}
    summary = audit.summary.assign(**columns)
    return replace(audit, summary=summary, baselines=audit.baselines.assign(**columns), items=items, record=record)


def _values(name: str, returned: Any, rows: pd.Index) -> np.ndarray:
    if isinstance(returned, pd.Series) and returned.index.sort_values().equals(rows):
        returned = returned.reindex(rows)  # as after a sort, or a group's transform
    expected = f"the measure {name!r} must return a number for each of the {len(rows)} rows"
    try:
        values = returned.to_numpy(float, na_value=np.nan) if _is_nullable(returned) else np.asarray(returned)
        if values.dtype.kind in "US":
            raise ValueError("these are texts")
        values = values if values.dtype.kind in "biuf" else values.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}: {error}") from error
    if values.shape != (len(rows),):
        raise ValueError(f"{expected}, but its {type(returned).__name__} has the shape {values.shape}")
    return values


def _is_nullable(returned: Any) -> bool:
    return isinstance(returned, pd.Series) and pd.api.types.is_numeric_dtype(returned) and returned.hasnans
