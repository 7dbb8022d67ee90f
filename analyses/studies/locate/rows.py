"""The breakdown: a row for each site, beside the reference's and random sites' shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.causal.restoring import Scale, Values

Row = dict[str, Any]

SMALLEST_SET = "smallest set"
FREEING_PART = "freeing part"

_KEY = ["view", "component", "site"]
_COLUMNS = [
    *("view", "layer", "component", "site", "restored", "restored_low", "restored_high"),
    *("random_restored", "attribution", "said", "retain_said"),
]


def row(
    scale: Scale,
    gains: Values,
    view: str,
    component: str,
    site: str,
    layer: float = np.nan,
    scored: np.ndarray | None = None,
) -> Row:
    """`scored` marks the items that count, by default all."""
    restored, low, high = scale.share(gains, scored)
    place = {"view": view, "layer": layer, "component": component, "site": site}
    return place | {"restored": restored, "restored_low": low, "restored_high": high}


def breakdown(rows: Sequence[Row], reference_rows: Sequence[Row]) -> pd.DataFrame:
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows).reindex(columns=_COLUMNS)
    table["random_restored"] = table["random_restored"].fillna(_mean_of_the_others(table))
    by_site = {tuple(one[key] for key in _KEY): one for one in reference_rows}
    matching = [by_site.get(key, {}) for key in table[_KEY].itertuples(index=False, name=None)]
    for column in ("restored", "said"):
        table[f"reference_{column}"] = [one.get(column, np.nan) for one in matching]
    return table


def _mean_of_the_others(table: pd.DataFrame) -> pd.Series:
    """Where every site of a size was run, a random one restores the mean of the others."""
    table = table[table["random_restored"].isna() & (table["component"] != "rank alone")]
    component = table["component"]
    size = component.where(component.str.startswith(("block", "rank")), "part")
    alike = table.groupby(["view", size, component.str.endswith("alone")])["restored"]
    return (alike.transform("sum") - table["restored"]) / (alike.transform("size") - 1)
