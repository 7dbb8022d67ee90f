"""Draw a study's tables on an axes."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from vestige.analyses import plots

if TYPE_CHECKING:
    from vestige.analyses.study import Study


def breakdown(study: "Study", ax: Axes | None) -> Axes:
    if not len(study.breakdown):
        raise ValueError(f"the {study.name} study has no breakdown")
    ax, shown, handles = plots.prepared(ax), study.record["display"]["breakdown"], []
    grid = study.breakdown.pivot(index=shown["by"], columns="model", values=shown["value"])
    places, labels, upright = range(len(grid)), [plots.short(name) for name in grid.index], shown["by"] == "level"
    for name, style in plots.styles(study.summary["role"]).items():
        if upright:
            handles += ax.plot(places, grid[name], linewidth=1.1, markersize=4, label=plots.short(name), **style)
        else:
            handles += ax.plot(
                grid[name], places, linestyle="", markersize=4, alpha=0.8, label=plots.short(name), **style
            )
    if upright:
        ax.set_xticks(places, labels)
        ax.set(xlabel=study.record["display"]["part"], ylabel=shown["label"], ylim=(-0.03, 1.03))
    else:
        ax.set_yticks(places, labels, parse_math=False, usetex=False)
        ax.axvline(0, color=plots.GREY, linestyle=":", linewidth=0.8)
        ax.set(xlabel=shown["label"], ylim=(len(grid) - 0.5, -0.5))
    plots.add_legend(ax, handles)
    return ax


def traces(study: "Study", ax: Axes | None, model: str | None) -> Axes:
    if not len(study.layers):
        raise ValueError(f"the {study.name} study has no traces of its own")
    first = study.summary.index[study.summary["role"] == "unlearned"][0]
    model = plots.known(first if model is None else model, study.layers["model"], "model")
    reading = study.summary.loc[model, "reading"]
    table = study.layers[(study.layers["model"] == model) & (study.layers["reading"] == reading)]
    base, label = (
        ("floor", "Score less the floor") if table["floor"].notna().any() else ("ceiling", "Score less the original's")
    )
    table = table.assign(margin=table["score"] - table[base])
    grid = table.pivot(index="part", columns="layer", values="margin").loc[table["part"].unique()]
    ax = plots.layer_map(grid, ax, label, f"{plots.short(model)}, {reading} reading", cmap="PuOr_r", vmin=-1)
    ax.set_yticks(range(len(grid)), grid.index)
    ax.set_ylabel(study.record["display"]["part"])
    if "above_floor" in table:
        marked = table[table["above_floor"].eq(True)]
        ax.plot(grid.columns.get_indexer(marked["layer"]), grid.index.get_indexer(marked["part"]), "k.", markersize=3)
    return ax


def links(study: "Study", ax: Axes | None) -> Axes:
    ax, handles = plots.prepared(ax), []
    for name, style in plots.styles(study.summary["role"]).items():
        if len(study.links) and len(frame := study.links[study.links["model"] == name]):
            handles.append(plots.link(frame, ax, style, name))
    if handles:
        plots.add_legend(ax, handles)
    else:
        ax.set_axis_off()
        ax.text(0.5, 0.5, "No link could be measured", ha="center", transform=ax.transAxes)
    return ax
