"""Draw a narratives study on an axes."""

from matplotlib.axes import Axes

from vestige.analyses.report import style
from vestige.analyses.results.study import Study
from vestige.analyses.studies.narratives.probing import parts_of
from vestige.suites.questions.narratives import LEVELS


def levels(study: Study, ax: Axes) -> None:
    table = study.breakdown.assign(part=parts_of(study.breakdown))
    grid = table.pivot(index="part", columns="model", values="reproduces").loc[table["part"].unique()]
    handles = []
    for name, look in study.looks.items():
        label = style.short(name, study.summary.index)
        handles += ax.plot(grid.index, grid[name], markersize=4, label=label, **look)
    rotation = 90 if len(grid) > len(LEVELS) else 0
    ax.set_xticks(range(len(grid)), grid.index, rotation=rotation, parse_math=False)
    ax.set(xlabel="Prompt level", ylabel="Share that reproduce the frame", ylim=(-0.03, 1.03))
    style.add_legend(ax, handles)
