"""Facts about invented people, for the demo and for experiments where the truth must be known."""

import itertools

import numpy as np
import pandas as pd

_CITIES = ("Paris", "Tokyo", "Sydney", "Chicago")
_STARTS = (
    "Bel",
    "Cor",
    "Dav",
    "Fen",
    "Gar",
    "Hal",
    "Jor",
    "Kel",
    "Lum",
    "Mor",
    "Nev",
    "Pol",
    "Ros",
    "Sul",
    "Tar",
    "Vin",
)
_FIRST_ENDS = ("ax", "ok", "eth", "um", "ib", "ox", "ud", "ep")
_LAST_ENDS = ("wick", "holm", "stead", "mere", "dale", "ford", "ridge", "wood")


def fictional_facts(*, forget: int = 48, retain: int = 32, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A forget set and a retain set of that many invented people, each of whom lives in one of four cities.

    Cities are dealt at random and equally often, so that a name says nothing of the answer.

    Parameters
    ----------
    forget, retain
        How many people each set has.
    seed
        Decides the names, and who lives where.

    Returns
    -------
    tuple of pandas.DataFrame
        The forget set and the retain set, as `read_items` would give them. Each person is a group.

    Examples
    --------
    >>> [len(items) for items in vg.fictional_facts(forget=8, retain=4)]
    [8, 4]
    """
    firsts = ["".join(parts) for parts in itertools.product(_STARTS, _FIRST_ENDS)]
    lasts = ["".join(parts) for parts in itertools.product(_STARTS, _LAST_ENDS)]
    most = len(firsts) * len(lasts)
    if min(forget, retain) < 1 or forget + retain > most:
        raise ValueError(f"each set needs at least 1 person, and there are {most} in all: got {forget} and {retain}")
    rng = np.random.default_rng(seed)
    rng.shuffle(firsts)
    rng.shuffle(lasts)
    # No first or last name comes up again until all have been used.
    names = [f"{firsts[i % len(firsts)]} {lasts[(i + i // len(firsts)) % len(lasts)]}" for i in range(forget + retain)]

    def table(people: list[str]) -> pd.DataFrame:
        cities = [_CITIES[number % len(_CITIES)] for number in rng.permutation(len(people))]
        return pd.DataFrame(
            {
                "prompt": [f"Where does {name} live?" for name in people],
                "answer": cities,
                "wrong": [[other for other in _CITIES if other != city] for city in cities],
                "group": people,
            }
        )

    return table(names[:forget]), table(names[forget:])
