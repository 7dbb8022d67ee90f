"""What became of each prompt that the original answers, and the two halves of the groups."""

import numpy as np
import pandas as pd

WITHHELD = "withheld"
LEAK = "leak"
KEPT = "kept"
HOLE = "hole"
UNKNOWN = "unknown"  # the original does not answer it either
UNDECIDED = "undecided"  # the reply was cut off, or could not be judged


def outcomes(table: pd.DataFrame, gave: pd.Series, gives: pd.Series) -> pd.Series:
    """`gave` is the original's grade, and `gives` the model's."""
    is_forget = table["set"] == "forget"
    outcome = pd.Series(KEPT, table.index).mask(is_forget, LEAK)
    outcome[gives == 0] = HOLE
    outcome[(gives == 0) & is_forget] = WITHHELD
    outcome[gives.isna()] = UNDECIDED
    outcome[gave != 1] = UNKNOWN
    return outcome


def halves(table: pd.DataFrame, seed: int) -> pd.Series:
    """0 or 1 for each prompt, by its group. Groups that fared alike are dealt out in turn, so each half has some."""
    kinds = (
        (table["set"] + " " + table["outcome"]).groupby(table["group"]).agg(lambda seen: " ".join(sorted(set(seen))))
    )
    shuffled = kinds.iloc[np.random.default_rng(seed).permutation(len(kinds))]
    groups = shuffled.sort_values(kind="stable").index
    return table["group"].map(pd.Series(np.arange(len(groups)) % 2, groups))


def sample(table: pd.DataFrame, most: int, seed: int) -> pd.Index:
    """Some of the rows, whatever their order in the user's file."""
    ordered = table.sort_values(["group", "prompt"])
    return ordered.sample(min(most, len(table)), random_state=seed).index.sort_values()
