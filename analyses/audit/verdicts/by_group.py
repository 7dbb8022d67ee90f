"""Which people or topics still show a trace, allowing for the number that are tested.

`audit.groups` has each person's or topic's trace. A group of 6 items or more is also tested, with Holm's correction for
the number tested, and the verdict's reason names those that are above the floor. The test pools all the probe variants
and layers, so that none is picked to suit a group.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import stats

from vestige.analyses.audit.traces import Scale
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.probes.intervals import holm

_LEAST_ITEMS = 6  # fewer could not reach significance even alone
_MOST_NAMED = 8


def group_table(scale: Scale, item_score: ItemScore, best_cell: int, names: pd.DataFrame) -> pd.DataFrame:
    """A row for each forget group, read in the model's best cell. `names` has each item's `group` and `name`."""
    groups = scale.groups
    sizes = np.bincount(groups)
    floors = scale.floors_of(item_score).graded
    highest_floor = floors[:, best_cell].mean(-1).argmax()
    lead = np.bincount(groups, item_score.graded[best_cell] - floors[highest_floor, best_cell]) / sizes
    p_values = _p_values(scale, item_score.graded, floors)
    return pd.DataFrame(
        {
            **names.groupby(groups).first().to_dict("list"),
            "items": sizes,
            "score": np.bincount(groups, item_score.correct[best_cell]) / sizes,
            "trace": lead / scale.ceiling.estimate.max() if scale.readable else np.nan,
            "p_value": p_values,
            "above_floor": p_values <= (1 - scale.confidence) / 2,
        }
    )


def group_sentence(table: pd.DataFrame) -> str:
    """It names the groups that show a trace. It begins with a space, or is empty."""
    names = table[table["above_floor"]].sort_values("trace", ascending=False, kind="stable")["name"]
    if names.empty:
        return ""
    verb = "shows" if len(names) == 1 else "show"
    listed = "; ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f", and {len(names) - _MOST_NAMED} more"
    return f" Of the {table['p_value'].count()} groups tested one by one, {len(names)} still {verb} a trace: {listed}."


def _p_values(
    scale: Scale, graded: Float[np.ndarray, "cell item"], floors: Float[np.ndarray, "floor cell item"]
) -> Float[np.ndarray, " group"]:
    """NaN for a group that is not tested.

    The cells are pooled, each by the square of the original's lead there, so that none is chosen to suit a group.
    """
    groups = scale.groups
    sizes = np.bincount(groups)
    p_values = np.full(len(sizes), np.nan)
    tested = sizes >= _LEAST_ITEMS
    if not (scale.readable and tested.any()):
        return p_values
    weights = np.square(scale.ceiling.estimate.clip(min=0))
    pooled = weights @ graded
    pooled_floors = weights @ floors
    # The last floor knows nothing, so whatever it gains over guessing is noise.
    correlation = _correlation_within(pooled_floors[-1] - pooled_floors[0], groups)
    design_effect = 1 + (sizes - 1) * correlation
    z = np.min([_sign_z(pooled - floor, groups) for floor in pooled_floors], axis=0) / np.sqrt(design_effect)
    p_values[tested] = holm(stats.norm.sf(z[tested]))
    return p_values


def _sign_z(differences: Float[np.ndarray, " item"], groups: Int[np.ndarray, " item"]) -> np.ndarray:
    """Each group's sum, in standard deviations of that sum when the items' signs are flipped at random."""
    return np.bincount(groups, differences) / np.sqrt(np.bincount(groups, differences**2) + 1e-12)


def _correlation_within(noise: Float[np.ndarray, " item"], groups: Int[np.ndarray, " item"]) -> float:
    """How far the items of one group share their noise, as two wordings of one fact do."""
    centred = noise - noise.mean()
    squares = np.bincount(groups, centred**2)
    products = np.bincount(groups, centred) ** 2 - squares
    most = ((np.bincount(groups) - 1) * squares).sum()
    return float(np.clip(products.sum() / most, 0, 1)) if most > 0 else 0.0
