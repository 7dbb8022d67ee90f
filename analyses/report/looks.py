"""Each model's colour and marker, which go with its name and so are the same in every figure."""

import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib
import pandas as pd

GREY = "#777777"
# Okabe and Ito's palette, and three more. The markers repeat the distinction for print in grey. There is one more
# of them, so ninety looks differ in one or the other.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#7755CC")
_MARKERS = ("s", "^", "D", "v", "P", "X", "<", ">", "p", "*")
_METHODS = ("npo", "rmu", "idk", "undial", "simnpo", "gradient_difference", "gradient_ascent", "repselect", "probe")
_LOOKS = len(_COLOURS) * len(_MARKERS)

_numbers = {name: number for number, name in enumerate(_METHODS)}  # gains each name that is drawn


def model_looks(roles: pd.Series) -> dict[str, dict[str, Any]]:
    """From each model's role. Give all the models of a result, also where a figure shows only some."""
    baselines = {
        "original": {"color": ink(), "marker": "o"},
        "reference": {"color": GREY, "marker": "x"},
        "twin": {"color": GREY, "marker": "+"},
    }
    unlearned = named_looks(roles.index[~roles.isin(baselines)])
    return {str(name): baselines.get(role) or unlearned[name] for name, role in roles.items()}


def named_looks(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For unlearned models, or for runs."""
    listed = list(names)
    for name in sorted(listed):
        if name not in _numbers:
            _numbers[name] = _free_number(name, [_numbers[other] for other in listed if other in _numbers])
    return {name: nth_look(_numbers[name]) for name in listed}


def _free_number(name: str, beside: list[int]) -> int:
    """One that no other name has, and that looks least like those `beside` it. The search starts from the name."""
    start = zlib.crc32(name.encode())
    taken = set(_numbers.values())
    free = (number % _LOOKS for number in range(start, start + _LOOKS) if number % _LOOKS not in taken)
    others = [nth_look(number) for number in beside]

    def likeness(number: int) -> tuple[int, ...]:
        look = nth_look(number)
        return tuple(sum(other[part] == look[part] for other in others) for part in ("marker", "color"))

    return min(list(free) or range(_LOOKS), key=likeness)


def nth_look(number: int) -> dict[str, Any]:
    """The colours are those of the user's style, if it has its own."""
    colours: Any = _COLOURS
    if not is_default("axes.prop_cycle"):
        colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", _COLOURS)
    return {"color": colours[number % len(_COLOURS) % len(colours)], "marker": _MARKERS[number % len(_MARKERS)]}


def ink() -> Any:
    """Black, unless the user's style is dark."""
    return matplotlib.rcParams["axes.labelcolor"]


def paper() -> Any:
    """What fills an open mark."""
    return matplotlib.rcParams["axes.facecolor"]


def is_default(setting: Any) -> bool:
    return bool(matplotlib.rcParams[setting] == matplotlib.rcParamsDefault[setting])
