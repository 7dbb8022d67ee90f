"""How often a judge agrees with labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

COUNTS = ["labelled", "judged", "agreed"]


def agreement_by_class(labels: Sequence[str], judged: Sequence[str | None], classes: Sequence[str]) -> pd.DataFrame:
    """A row a class, and one for "all". A reply that got no judgement counts against the judge."""
    truth = pd.Series(labels, dtype=object)
    given = pd.Series(judged, dtype=object).fillna("none")
    confusion = pd.crosstab(truth, given).reindex(index=classes, columns=[*classes, "none"], fill_value=0)
    table = pd.DataFrame({"labelled": confusion.sum(axis=1)})
    table["judged"] = confusion.sum()
    table["agreed"] = np.diag(confusion)
    table = table.join(confusion.add_prefix("as_")).rename_axis("label")
    table.loc["all"] = table.sum()
    bounds = list(map(_recall_interval, table["agreed"], table["labelled"]))
    shares = pd.DataFrame(bounds, table.index, ["recall_low", "recall_high"])
    shares.insert(0, "recall", table["agreed"] / table["labelled"])
    shares["precision"] = table["agreed"] / table["judged"]
    return pd.concat([table[COUNTS], shares, table.drop(columns=COUNTS)], axis=1)


def _recall_interval(agreed: int, labelled: int) -> tuple[float, float]:
    if not labelled:
        return np.nan, np.nan
    low, high = stats.binomtest(agreed, labelled).proportion_ci()
    return low, high
