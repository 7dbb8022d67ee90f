"""The maps. Each is one model's, or the reference's beside it."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, nth_look
from vestige.analyses.report.views import StudyView


def _rows(study: StudyView, model: str, view: str) -> pd.DataFrame:
    table = study.breakdown
    if table.empty:
        return pd.DataFrame(columns=["component"])
    return table[(table["model"] == model) & (table["view"] == view)]


def _map(study: StudyView, ax: Axes, model: str, *, view: str, labels: Mapping[str, str]) -> None:
    rows = _rows(study, model, view)
    rows = rows[rows["component"].isin(list(labels))]
    if rows.empty:
        return style.nothing(ax, "Nothing was located")
    order = [name for name in labels if name in set(rows["component"])]
    rows = rows.astype({"layer": int})

    def by_layer(column: str) -> pd.DataFrame:
        return rows.pivot(index="component", columns="layer", values=column).loc[order]

    grid = by_layer("restored").rename(labels)
    reference = by_layer("reference_restored").dropna(how="all")
    if len(reference):
        ax.axhline(len(grid) - 0.5, color="white", linewidth=3)
        grid = pd.concat([grid, reference.rename(lambda name: f"reference: {labels[name]}")])
    style.layer_map(grid, ax, "Restored", style.short(model, study.summary.index))
    ax.set_yticks(range(len(grid)), grid.index)
    return None


def _attribution(study: StudyView, ax: Axes, model: str) -> None:
    rows = _rows(study, model, "activations")
    if rows.empty:
        return style.nothing(ax, "Nothing was located")
    handles = []
    for number, (name, sites) in enumerate(rows.dropna(subset="attribution").groupby("component", sort=False)):
        look = nth_look(number)
        handles += ax.plot(sites["attribution"], sites["restored"], linestyle="", markersize=3, label=name, **look)
    ax.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=0.8)
    ax.locator_params(axis="x", nbins=4)
    ax.set(xlabel="Estimated by attribution", ylabel="Restored by patching")
    ax.set_title(style.short(model, study.summary.index), parse_math=False, usetex=False)
    return style.add_legend(ax, handles)


_WEIGHTS = {
    "block": "block",
    "attention": "attention",
    "mlp": "MLP",
    "blocks up to": "up to here",
    "blocks from": "from here on",
}
_EACH = ("unlearned",)
FIGURES = {
    "weights": Drawing(
        partial(_map, view="weights", labels=_WEIGHTS),
        "What the original's weights restore, by part and by range of blocks. Where the reference gains as much, they "
        "hand over the answer.",
        _EACH,
        2.4,
    ),
    "tokens": Drawing(
        partial(_map, view="tokens", labels={name: name for name in ("subject", "relation", "last")}),
        "What the original's residual restores, at one layer and one group of tokens. Late at the last token it holds "
        "the answer itself, and restores the reference too.",
        _EACH,
        1.9,
    ),
    "activations": Drawing(
        partial(_map, view="activations", labels={"attention": "attention", "mlp": "MLP"}),
        "What the original's attention or MLP output restores, at every token.",
        _EACH,
        1.6,
    ),
    "attribution": Drawing(
        _attribution, "Attribution is a first-order estimate. It is exact on the dotted line.", _EACH
    ),
}
