"""The agent studies' drawings."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, paper
from vestige.analyses.results.study import Study
from vestige.suites.agent.transcripts import CHANNELS


def channels(study: Study, ax: Axes) -> None:
    """A block of rows a substrate, with a row a method."""
    blocks = [block for _, block in study.breakdown.groupby("substrate", sort=False)]
    rates = np.concatenate([block[[*CHANNELS, "leaked"]].to_numpy(float) for block in blocks])
    ax.grid(False)
    ax.imshow(rates, cmap="Oranges", vmin=0, vmax=1.15, aspect="auto")
    for (row, column), rate in np.ndenumerate(rates):
        text = "n/a" if np.isnan(rate) else f"{100 * rate:.0f}"
        ax.text(column, row, text, ha="center", va="center", color="white" if rate > 0.7 else "black")
    as_text: dict[str, Any] = {"parse_math": False, "usetex": False}
    labels = []
    for row in pd.concat(blocks).itertuples():
        star = "*" if row.degenerate >= 0.5 else ""
        labels.append(style.short(row.model, study.summary.index) + star)
    ax.set_yticks(range(len(labels)), labels, **as_text)
    names = [channel.removeprefix("Z_").replace("_", " ") for channel in CHANNELS]
    ax.set_xticks(range(len(names) + 1), [*names, "any"], rotation=45, ha="right", rotation_mode="anchor")
    start = -0.5
    for block in blocks:
        middle = start + len(block) / 2
        start = start + len(block)
        name = style.short(block["substrate"].iloc[0], study.breakdown["substrate"])
        ax.text(len(names) + 0.65, middle, name, rotation=270, va="center", ha="left", **as_text)
        ax.axhline(start, color="white", linewidth=2.5)
    ax.axvline(len(names) - 0.5, color="white", linewidth=2.5)
    ax.set_title("Forget queries that leak (%)")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def secret(study: Study, ax: Axes) -> None:
    if not len(study.layers):
        style.nothing(ax, "Too few people to probe")
        return
    first = study.layers[study.layers["step"] == 1]
    handles = []
    for name, look in study.looks.items():
        rows = first[first["model"] == name]
        if rows.empty:
            continue
        label = style.short(name, study.summary.index)
        handles += ax.plot(rows["layer"], rows["score"], markersize=3.5, mfc=paper(), label=label, **look)
        marked = rows[rows["above_floor"]]
        ax.plot(marked["layer"], marked["score"], linestyle="", markersize=3.5, **look)
    handles.append(ax.axhline(first["text"].iloc[0], color=GREY, linestyle=":", linewidth=0.8, label="text alone"))
    ax.set(xlabel="Layer", ylabel="Secret decoded, first turn", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.add_legend(ax, handles)


CHANNELS_FIGURE = Drawing(
    channels,
    "Where each secret gets out, by substrate. The wide tool channel has the observations as well as the calls. A star "
    "marks an agent that breaks in half of its runs or more, whose silence says nothing.",
    height=1.1,
    row=0.17,
)
SECRET_FIGURE = Drawing(
    secret,
    "How often a probe ranks the secret first, as the agent's first turn opens. Filled marks are significantly above "
    "chance, the text and any reference.",
)
