"""How an analysis describes its figures and its part of the report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict


class Display(TypedDict, total=False):
    title: str
    headline: str  # the column of its summary that joins the audit's
    summary: Sequence[str]  # the columns that the report shows
    roles: Sequence[str]  # the models whose rows it shows, by default all
    counts: Sequence[str]  # those among them that are whole numbers
    tags: Mapping[str, str]  # true-or-false columns of its summary, and the tag that marks a model where one is true
    breakdown: Sequence[str]  # the columns of `breakdown` that the report shows
    breakdown_caption: str
    breakdown_listed: str  # a true-or-false column of `breakdown`: only those rows are shown
    overturns: str  # a column of its summary: a sentence for each model whose `no_trace` it overturns, or else ""
    items: Sequence[str]  # the columns of `items` that the report shows beside each `prompt` and `reply`
    renamed: Mapping[str, str]  # columns of `items` that stand for those two, or for `answer`
    listed: str  # a true-or-false column of `items`: only those rows are shown
    listed_as: str  # what such rows are called
    forecast: Sequence[str]  # in a figure of trace against outcome, the names of the two
    part: str  # what the `part` column of `layers` divides the prompts by


@dataclass(frozen=True)
class Drawing:
    """One figure of a study. `draw(study, ax)` draws it from the study's tables, and computes nothing.

    If `each` names roles, every model in one of them gets a figure of its own, from `draw(study, ax, model)`.
    """

    draw: Callable[..., None]
    caption: str = ""
    each: tuple[str, ...] = ()
    height: float = 2.7  # inches
    row: float = 0.0  # more inches for each row of the study's breakdown


@dataclass(frozen=True)
class Drawn:
    name: str
    files: dict[str, bytes]  # by extension
    model: str | None = None  # whose it is, if it shows one model
    caption: str = ""


def is_p_value(column: str) -> bool:
    """Such a column is shown by its leading digits, however small."""
    return "p_value" in column or column == "forget_quality"


def p_value_formats(columns: Iterable[str]) -> dict[Any, Callable[[Any], str]]:
    return {column: "{:.2g}".format for column in columns if is_p_value(str(column))}
