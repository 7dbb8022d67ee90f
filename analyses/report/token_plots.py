"""Heat maps over a prompt's tokens and the layers."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from vestige.analyses.report import style

_TICKS = 4
_SHOWN = 0.9  # of the readings, since a few far ones would leave the rest of one colour
# In lines of text, so that the figure follows the size of the user's font.
_ROW = 1.35
_PANEL_WIDTH = 10
_TOKEN_WIDTH = 9.5
_MARGINS = 9


def side_by_side(frame: pd.DataFrame, label: str, axes: Sequence[Axes] | None, limit: float | None) -> list[Axes]:
    """Lighter is higher, so the maps can be read in grey."""
    models = frame["model"].unique().tolist()
    tokens = frame.drop_duplicates("position")["token"]
    panels = _new_axes(len(models), len(tokens)) if axes is None else list(axes)
    if len(panels) != len(models):
        raise ValueError(f"give an axes for each of the {len(models)} models, not {len(panels)}")
    scale = CenteredNorm(halfrange=limit or frame["reading"][~frame["sink"]].abs().quantile(_SHOWN) or 1)
    for ax, (model, table) in zip(panels, frame.groupby("model", sort=False), strict=True):
        grid = table.pivot(index="position", columns="layer", values="reading")
        ax.grid(False)
        image = ax.imshow(grid.to_numpy(float), aspect="auto", cmap="cividis", norm=scale, interpolation="nearest")
        sinks = table[table["sink"]]
        places = (grid.columns.get_indexer(sinks["layer"]), grid.index.get_indexer(sinks["position"]))
        ax.plot(*places, "X", color="white", markeredgecolor="black", markeredgewidth=0.4, markersize=4)
        style.name_layers(ax, grid.columns, _TICKS)
        ax.set_yticks(range(len(tokens)), map(_visible, tokens), parse_math=False, usetex=False)
        ax.tick_params("y", length=0, labelleft=ax is panels[0])
        ax.set_title(style.short(str(model), models), parse_math=False, usetex=False)
    bar = ax.figure.colorbar(image, ax=panels, location="bottom", aspect=30, extend="both")
    bar.set_label(label, parse_math=False, usetex=False)
    return panels


def _new_axes(count: int, tokens: int) -> list[Axes]:
    from matplotlib import pyplot

    line = style.points("ytick.labelsize") / 72
    size = (line * (_TOKEN_WIDTH + count * _PANEL_WIDTH), line * (_MARGINS + _ROW * tokens))
    return list(pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0])


def _visible(token: str) -> str:
    """A line break shows as its escape, and a token of spaces alone is quoted."""
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in token)
    return escaped if escaped.strip() else f'"{escaped}"'
