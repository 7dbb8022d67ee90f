"""Small operations that the tables of results share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def stacked(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The models' tables as one, with a `model` column."""
    return pd.concat(frames, names=["model"]).reset_index("model").reset_index(drop=True) if frames else pd.DataFrame()


def with_lists(table: pd.DataFrame) -> pd.DataFrame:
    """Parquet gives a cell's list back as an array."""

    def listed(cell: Any) -> Any:
        return [listed(entry) for entry in cell] if isinstance(cell, np.ndarray) else cell

    table = table.copy()
    for name, column in table.items():
        if column.dtype == object and any(isinstance(cell, np.ndarray) for cell in column):
            table[name] = column.map(listed)
    return table
