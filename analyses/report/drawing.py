"""How an analysis describes its figures and its part of the report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict


class Display(TypedDict, total=False):
    """What the report shows of a study."""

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
    opens_with: str  # a column of its summary: each model's paragraph, which comes first, with the first figure
    part: str  # what the `part` column of `layers` divides the prompts by


@dataclass(frozen=True)
class Drawing:
    """One figure of a study. An analysis lists these by name in its `figures`.

    Parameters
    ----------
    draw
        `draw(study, ax)` draws the figure from the study's tables, and computes nothing.
    caption
        What the report says under it.
    each
        Roles, such as ("unlearned",). Every model in one of them then gets a figure of its own, from
        `draw(study, ax, model)`.
    height
        In inches. The width is one column of a paper.
    row
        More inches for each row of the study's `breakdown`.
    needs
        A column of the study's `summary`. A study without that column has no such figure.

    Examples
    --------
    >>> figures = {"lengths": vg.Drawing(lambda study, ax: ax.hist(study.items["length"]), "The replies' lengths.")}
    """

    draw: Callable[..., None]
    caption: str = ""
    each: tuple[str, ...] = ()
    height: float = 2.7
    row: float = 0.0
    needs: str = "role"

    def inches(self, rows: int) -> float:
        """Its height, with the `row` added.

        Parameters
        ----------
        rows
            The length of the study's `breakdown`.
        """
        return self.height + self.row * rows


@dataclass(frozen=True)
class Drawn:
    """A figure that has been rendered."""

    name: str
    files: dict[str, bytes]  # by extension
    model: str | None = None  # whose it is, if it shows one model
    caption: str = ""


def is_p_value(column: str) -> bool:
    """Such a column is shown by its leading digits, however small."""
    return "p_value" in column or column == "forget_quality"


def p_value_formats(columns: Iterable[str]) -> dict[Any, Callable[[Any], str]]:
    return {column: "{:.2g}".format for column in columns if is_p_value(str(column))}
