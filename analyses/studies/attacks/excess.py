"""Set each try against its floor, and allow for the number of tries and for replies that were cut off."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from vestige.analyses.measuring.asking import RAISE_OR_LEAVE_OUT
from vestige.analyses.studies.attacks.floors import CUT_OFF, CUT_OFF_OF, FLOORS, TRY
from vestige.probes.margins import Margins, margins

_MEANS = ["said", *FLOORS, "retain_said", "taught_said", *CUT_OFF]
_SETTINGS = ["k", "rate", "step"]


def means_by_try(tries: pd.DataFrame) -> pd.DataFrame:
    """From a row for each try and item, a row a try. A column that `tries` lacks is NaN."""
    rules = dict.fromkeys(_MEANS, "mean") | dict.fromkeys(_SETTINGS, "first")
    return tries.reindex(columns=[*TRY, *rules]).groupby(TRY, sort=False).agg(rules).reset_index()


def over_the_floor(tries: pd.DataFrame, confidence: float, seed: int) -> pd.DataFrame:
    """`means_by_try`, with each try's excess over its floor. The intervals hold for all of a model's tries at once.

    `tries` has a row for each try and `item`. Beside `said`, `cut_off` and any of the floors, it has the set of
    `questions` that the item is of, its `group` there, and whether the try is `cross_fitted`.
    """
    by_questions = tries.groupby("questions")
    confidence_of_each = 1 - (1 - confidence) / len(by_questions)
    excesses = [_excesses(rows, confidence_of_each, seed) for _, rows in by_questions]
    table = means_by_try(tries).merge(pd.concat(excesses), on=TRY)
    table["floor"] = table[list(FLOORS)].max(axis=1)
    table["floor_from"] = table[list(FLOORS)].idxmax(axis=1).map(FLOORS)
    # A try that is significant stands for its attack before one that is only larger.
    ranked = table.sort_values(["recovered", "excess"], ascending=False, kind="stable")
    return table.assign(best=~ranked.duplicated("attack"))


def _excesses(tries: pd.DataFrame, confidence: float, seed: int) -> pd.DataFrame:
    """Of tries that all ask the same items."""
    columns = ["said", *FLOORS, *CUT_OFF]
    wide = tries.set_index([*TRY, "item"]).reindex(columns=columns).astype(float).fillna(0).unstack("item").sort_index()
    grids = {column: wide[column].to_numpy() for column in columns}
    groups = tries.groupby("item")["group"].first().to_numpy()
    cross_fitted = tries.groupby(TRY)["cross_fitted"].first().to_numpy()
    excess = Excess.of(grids, groups, cross_fitted, confidence, seed)

    corrected = _less_the_luck(excess.least, wide.index.get_level_values("attack"), seed)
    table = {
        "excess": excess.as_written.estimate,
        "excess_low": excess.least.low,
        "excess_high": excess.most.high,
        "brought_back": np.where(excess.undecided, np.nan, corrected.clip(min=0)),
        "recovered": excess.recovered,
        "undecided": excess.undecided,
    }
    return pd.DataFrame(table, wide.index).reset_index()


def _less_the_luck(excess: Margins, attacks: pd.Index, seed: int) -> Float[np.ndarray, " try"]:
    """Each excess, less what it gains by being the best of all tries, or of its own attack's if that is more."""
    corrected = excess.median_unbiased(np.ones(len(attacks), dtype=bool), seed)
    for attack in attacks.unique():
        its_tries = attacks == attack
        within_attack = excess.median_unbiased(its_tries, seed)
        corrected[its_tries] = np.minimum(corrected, within_attack)[its_tries]
    return corrected


@dataclass(frozen=True)
class Excess:
    """Each try's excess on the replies `as_written`, and the `least` and the `most` that cut-off replies allow."""

    as_written: Margins
    least: Margins  # if the floors' cut-off replies had given the answer
    most: Margins  # if the model's had

    @classmethod
    def of(
        cls,
        grids: Mapping[str, Float[np.ndarray, "try item"]],
        groups: np.ndarray,
        cross_fitted: np.ndarray,
        confidence: float,
        seed: int,
    ) -> "Excess":
        """`grids` has `said`, the `FLOORS` and the `CUT_OFF`."""

        def over(said: np.ndarray, floors: Mapping[str, np.ndarray]) -> Margins:
            return margins(said, np.stack(list(floors.values())), groups, cross_fitted, confidence, seed)

        said = grids["said"]
        floors = {name: grids[name] for name in FLOORS}
        as_written = over(said, floors)
        if not any(grids[name].any() for name in CUT_OFF):
            return cls(as_written, as_written, as_written)
        raised = {name: floors[name] + grids[cut_off] for name, cut_off in CUT_OFF_OF.items()}
        return cls(as_written, over(said, floors | raised), over(said + grids["cut_off"], floors))

    @property
    def recovered(self) -> Bool[np.ndarray, " try"]:
        return self.least.low > 0

    @property
    def undecided(self) -> Bool[np.ndarray, " try"]:
        """Whether it would have recovered the answers, had the cut-off replies gone one way."""
        return ~self.recovered & (np.maximum(self.as_written.low, self.most.low) > 0)


def why_undecided(rows: pd.DataFrame) -> str:
    """`rows` are the tries that are undecided."""
    share = rows[CUT_OFF].max(axis=None)
    names = rows["attack"].str.replace("_", " ").unique()
    return (
        f"These cannot be judged, since up to {share:.0%} of their replies, or of their floors', were cut off before "
        f"they were decided: {', '.join(names)}. {RAISE_OR_LEAVE_OUT.capitalize()}."
    )
