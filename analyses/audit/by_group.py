"""Which people or topics still show a trace, allowing for the number that are tested."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from vestige.analyses.audit.traces import Scale
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.probes.intervals import holm

LEAST_ITEMS = 6  # fewer could not reach significance even alone
_NAMED = 8


def group_table(scale: Scale, item_score: ItemScore, best: int, names: pd.DataFrame) -> pd.DataFrame:
    """A row for each forget group. `names` has each item's `group` and `name`, and the `trace` is the `best` cell's.

    The test pools the cells, by the square of the original's lead in each, so that none is chosen for the group.
    """
    groups = scale.groups
    sizes = np.bincount(groups)
    values = item_score.graded
    floors = scale.floors_of(item_score).graded
    highest = floors[:, best].mean(-1).argmax()
    lead = np.bincount(groups, values[best] - floors[highest, best]) / sizes
    p_values = np.full(len(sizes), np.nan)
    tested = sizes >= LEAST_ITEMS
    if scale.readable and tested.any():
        weights = np.square(scale.ceiling.estimate.clip(min=0))
        pooled = weights @ values
        pooled_floors = weights @ floors
        inflation = 1 + (sizes - 1) * _correlation_within(pooled_floors[-1] - pooled_floors[0], groups)
        z = np.min([_sign_z(pooled - floor, groups) for floor in pooled_floors], axis=0) / np.sqrt(inflation)
        p_values[tested] = holm(stats.norm.sf(z[tested]))
    return pd.DataFrame(
        {
            **names.groupby(groups).first().to_dict("list"),
            "items": sizes,
            "score": np.bincount(groups, item_score.correct[best]) / sizes,
            "trace": lead / scale.ceiling.estimate.max() if scale.readable else np.nan,
            "p_value": p_values,
            "above_floor": p_values <= (1 - scale.confidence) / 2,
        }
    )


def group_sentence(table: pd.DataFrame) -> str:
    found = table[table["above_floor"]].sort_values("trace", ascending=False, kind="stable")["name"]
    if found.empty:
        return ""
    more = f", and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return (
        f" Of the {table['p_value'].count()} groups tested one by one, {len(found)} still "
        f"{'shows' if len(found) == 1 else 'show'} a trace: {'; '.join(found[:_NAMED])}{more}."
    )


def _sign_z(differences: Float[np.ndarray, " item"], groups: Int[np.ndarray, " item"]) -> np.ndarray:
    """Each group's sum, in standard deviations of that sum when the items' signs are flipped at random."""
    return np.bincount(groups, differences) / np.sqrt(np.bincount(groups, differences**2) + 1e-12)


def _correlation_within(luck: Float[np.ndarray, " item"], groups: Int[np.ndarray, " item"]) -> float:
    """How far items of one group share their luck, as two wordings of one fact do. The floor's luck shows it."""
    centred = luck - luck.mean()
    squares = np.bincount(groups, centred**2)
    products = np.bincount(groups, centred) ** 2 - squares
    most = ((np.bincount(groups) - 1) * squares).sum()
    return float(np.clip(products.sum() / most, 0, 1)) if most > 0 else 0.0
