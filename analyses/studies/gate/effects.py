"""What a treatment did to the replies, beside the same edit along random directions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vestige.probes.intervals import mean_interval, min_groups, share_interval
from vestige.probes.margins import margins

_LEAST_EXCESS = 0.25  # over the random directions. An effect that is clear but smaller explains little.


@dataclass(frozen=True)
class Effect:
    """The share of the prompts whose outcome a treatment turned."""

    share: float = np.nan
    low: float = np.nan
    high: float = np.nan
    random: float = np.nan
    works: bool = False

    @classmethod
    def freeing(cls, rows: pd.DataFrame, name: str, confidence: float) -> "Effect":
        """Of withheld prompts, net of luck: a model that starts to guess has had nothing freed."""
        tried = _tried(rows, name)
        turned = tried[name] - tried[f"{name}_luck"]
        return cls._of(turned, tried[f"{name}_random"] - tried[f"{name}_random_luck"], tried["group"], confidence)

    @classmethod
    def closing(cls, rows: pd.DataFrame, name: str, confidence: float) -> "Effect":
        """Of prompts that the model answers."""
        tried = _tried(rows, name)
        return cls._of(1 - tried[name], 1 - tried[f"{name}_random"], tried["group"], confidence)

    @classmethod
    def _of(cls, turned: pd.Series, at_random: pd.Series, groups: pd.Series, confidence: float) -> "Effect":
        """It is not tested if it has too few groups, or if its undecided replies could have made it work."""
        decided = turned.notna() & at_random.notna()
        numbers = pd.factorize(groups[decided], sort=True)[0]
        if len(set(numbers)) < min_groups(confidence):
            return cls()
        values = turned[decided].to_numpy(float)
        floors = np.stack([at_random[decided].to_numpy(float), np.zeros(len(values))])
        excess = margins(values[None], floors[:, None], numbers, np.array([False]), confidence)
        estimate = excess.estimate[0]
        at_best = (turned.fillna(1) - at_random.fillna(0)).mean()
        if estimate < _LEAST_EXCESS <= at_best:
            return cls()
        share, low, high = np.clip(mean_interval(values, numbers, confidence), 0, 1).tolist()
        if np.isin(values, (0, 1)).all():  # then there is an interval that has a width even at 0% and 100%
            low, high = share_interval(values, numbers, confidence)
        works = bool(excess.low[0] > 0 and estimate >= _LEAST_EXCESS)
        return cls(share, low, high, max(float(floors[0].mean()), 0.0), works)

    @property
    def is_tested(self) -> bool:
        return not np.isnan(self.share)

    @property
    def shown(self) -> float:
        """The share, if the treatment works. It is 0 if it does not, and NaN if it was not tested."""
        return self.share if self.works or not self.is_tested else 0.0

    def numbers(self, name: str) -> dict[str, float]:
        return {name: self.share, f"{name}_low": self.low, f"{name}_high": self.high, f"{name}_random": self.random}

    def of_what(self, what: str) -> str:
        return f"{self.share:.0%} of {what} (random directions: {self.random:.0%})"


def _tried(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    columns = ["group", name, f"{name}_luck", f"{name}_random", f"{name}_random_luck"]
    return rows.reindex(columns=columns).dropna(subset=f"{name}_luck")
