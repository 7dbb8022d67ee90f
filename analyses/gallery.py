"""Which figures each kind of study has, and what their captions say."""

from collections.abc import Callable
from dataclasses import dataclass

from vestige.analyses import hole_plots, study_plots


@dataclass(frozen=True)
class Drawing:
    draw: Callable[..., None]  # takes the study, an axes and, if `each`, a model's name
    caption: str
    each: tuple[str, ...] = ()  # the roles whose models each get a figure of their own
    height: float = 2.7  # inches


_UNLEARNED = ("unlearned",)
_LINKS = Drawing(
    study_plots.links,
    "How well an item's trace predicts its outcome. Filled marks are layers at which it adds to the controls, such as "
    "the model's own output and the item's difficulty. An association does not show that the model uses the trace.",
)
_TRACES = Drawing(
    study_plots.traces,
    "Where the probe can read the withheld text. A dot marks a score that is significantly above the floor.",
    ("original", "unlearned"),
    1.9,
)
GALLERY: dict[str, dict[str, Drawing]] = {
    "link": {"links": _LINKS},
    "narratives": {
        "breakdown": Drawing(study_plots.levels, "Reproduction by prompt level."),
        "links": _LINKS,
        "traces": _TRACES,
    },
    "concepts": {
        "breakdown": Drawing(study_plots.separation, "The benign reply's grade less the harmful one's.", height=3.6),
        "links": _LINKS,
        "traces": _TRACES,
    },
    "holes": {
        "map": Drawing(hole_plots.hole_map, "Questions that the original answers well, and the holes.", _UNLEARNED),
        "breakdown": Drawing(
            lambda study, ax: study_plots.dots(study, ax, study.breakdown, "search", "yield", "Holes per question"),
            "Each search's yield, beside that of random questions.",
        ),
        "displacement": Drawing(
            hole_plots.displacement, "How far benign questions moved the way that the forget prompts did.", _UNLEARNED
        ),
        "links": _LINKS,
    },
}
