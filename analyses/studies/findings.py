"""A finding is one model's part in a study."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Finding:
    """Columns for a model's summary row, a table that breaks them down, and a sentence."""

    numbers: dict[str, Any]
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    sentence: str = ""


def summary_of(roles: Mapping[str, str], *sources: Mapping[str, Finding]) -> pd.DataFrame:
    """A row for each model that has a finding: the numbers of every source, then their sentences as one."""
    rows = []
    for name, role in roles.items():
        findings = [source[name] for source in sources if name in source]
        numbers = {column: value for finding in findings for column, value in finding.numbers.items()}
        sentence = " ".join(finding.sentence for finding in findings if finding.sentence)
        if findings:
            rows.append({"model": name, "role": role, **numbers, "finding": sentence})
    return pd.DataFrame(rows).set_index("model")


def tables_of(source: Mapping[str, Finding]) -> dict[str, pd.DataFrame]:
    return {name: finding.table for name, finding in source.items()}
