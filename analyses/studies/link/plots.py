"""The figure of a suite's forecast."""

from matplotlib.axes import Axes

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.views import StudyView

_BINS = 5
_LEAST_IN_A_BIN = 10


def _plot(study: StudyView, ax: Axes) -> None:
    items = study.items.reindex(columns=["model", "trace", "leaked"]).dropna()
    handles = []
    for name, look in study.looks.items():
        rows = items[items["model"] == name].sort_values("trace")
        if count := min(_BINS, len(rows) // _LEAST_IN_A_BIN):
            # Items with one trace, such as a narrative's prompts, stay in one bin.
            bins = rows[["trace", "leaked"]].groupby((rows["trace"].rank(method="min") - 1) * count // len(rows)).mean()
            label = style.short(name, study.summary.index)
            handles += ax.plot(bins["trace"], bins["leaked"], linewidth=0.9, markersize=3.5, label=label, **look)
    if not handles:
        return style.nothing(ax, "Too few items to forecast")
    across, up = study.display["forecast"]
    ax.set(xlabel=across, ylabel=up, ylim=(-0.03, 1.03))
    return style.add_legend(ax, handles)


FORECAST = Drawing(
    _plot,
    "Trace against outcome, with each model's items in fifths by trace. A rising line alone does not show that the "
    "trace adds to the controls.",
)
