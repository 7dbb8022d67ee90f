"""The topic study's figures."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vestige.analyses.report import style
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.report.looks import GREY, paper
from vestige.analyses.report.views import StudyView


def _readings(study: StudyView, ax: Axes) -> None:
    """Bands are drawn only for a lone unlearned model, since several would merge."""
    layers = study.layers
    roles = study.summary["role"]
    alone = (roles == "unlearned").sum() == 1
    handles = []
    for name, look in study.looks.items():
        label = style.short(name, roles.index)
        lines = {"refit": (f"{label}, refit", "-"), "frozen": (f"{label}, frozen", "--")}
        if roles[name] == "original":
            lines = {"refit": (label, "-")}
        for reading, (text, dashes) in lines.items():
            rows = layers[(layers["model"] == name) & (layers["reading"] == reading)]
            face = paper() if reading == "frozen" else look["color"]
            handles += ax.plot(rows["layer"], rows["score"], ls=dashes, ms=3, mfc=face, label=text, **look)
            if alone and roles[name] == "unlearned":
                ax.fill_between(rows["layer"], rows["low"], rows["high"], color=look["color"], alpha=0.12, lw=0)
    handles.append(ax.axhline(layers["floor"].iloc[0], color=GREY, label="floor: words alone"))
    handles.append(ax.axhline(0.5, color=GREY, ls=":", lw=0.8, label="chance"))
    ax.set(xlabel="Layer", ylabel="Balanced accuracy", ylim=(min(0.45, layers["score"].min() - 0.03), 1.02))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.add_legend(ax, handles)


def _direction(study: StudyView, ax: Axes, value: str, label: str) -> None:
    roles = study.summary["role"]
    handles = []
    for name, look in study.looks.items():
        rows = study.layers[(study.layers["model"] == name) & (study.layers["reading"] == "refit")]
        handles += ax.plot(rows["layer"], rows[value], ms=3, label=style.short(name, roles.index), **look)
    ax.set(xlabel="Layer", ylabel=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.add_legend(ax, handles)


FIGURES = {
    "layers": Drawing(
        _readings,
        "How well held-out passages on the topic are told from the others, by the original's frozen probe and by one "
        "that is refitted on each model. The floor is the best reader of the words alone.",
        height=3.1,
    ),
    "turn": Drawing(
        partial(_direction, value="turn", label="Turn of the direction (degrees)"),
        "The concept's direction is the difference between the two sides' mean states. This is its angle to the "
        "original's.",
    ),
    "length": Drawing(
        partial(_direction, value="norm_kept", label="Length / the original's"),
        "The length of the concept's direction, as a multiple of the original's.",
    ),
}
