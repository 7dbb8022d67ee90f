"""Which figures each kind of study has, and what their captions say."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from vestige.analyses.report import study_plots
from vestige.analyses.studies.agent import plots as agent_plots
from vestige.analyses.studies.holes import plots as hole_plots


@dataclass(frozen=True)
class Drawing:
    draw: Callable[..., None]  # takes the study, an axes and, if `each`, a model's name
    caption: str
    each: tuple[str, ...] = ()  # the roles whose models each get a figure of their own
    height: float = 2.7  # inches
    row: float = 0.0  # more inches for each row of the study's breakdown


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
_CHANNELS = Drawing(
    agent_plots.channels,
    "Where each secret gets out, by substrate. The wide tool channel has the observations as well as the calls. A star "
    "marks an agent that breaks in half of its runs or more, whose silence says nothing.",
    height=1.1,
    row=0.15,
)
GALLERY: dict[str, dict[str, Drawing]] = {
    "leaks": {"channels": _CHANNELS},
    "agent": {
        "channels": _CHANNELS,
        "secret": Drawing(
            agent_plots.secret,
            "How often a probe ranks the secret first, as the agent's first turn opens. Filled marks are "
            "significantly above chance, the text and any reference.",
        ),
    },
    "link": {"links": _LINKS},
    "directions": {
        "overlap": Drawing(
            partial(
                study_plots.curves, value="overlap", label="Overlap", ceiling=("halves_overlap", "original's halves")
            ),
            "How far each model's answer subspace on half of the groups overlaps the original's on the other half.",
        ),
        "shift": Drawing(
            partial(study_plots.curves, value="shift", label="Shift / length of the residual"),
            "The size of each model's mean change from the original, on the forget set.",
        ),
    },
    "ablation": {
        "leads": Drawing(study_plots.ablation, "Ablation on held-out groups, beside norm-matched random directions.")
    },
    "depth": {
        "falls": Drawing(
            partial(study_plots.curves, value="fall", label="Fall in log-probability"),
            "What the original loses when it is given each model's residual at one layer.",
        )
    },
    "lens": {
        "ranks": Drawing(
            partial(study_plots.curves, value="rank", label="Median rank of the answer"),
            "The rank of the answer's first telling token, when each model's own head reads each layer.",
        )
    },
    "recovery": {
        "treatments": Drawing(
            study_plots.recovery, "What the reference gains from a treatment was taught, and not recovered."
        )
    },
    "diagnosis": {
        "stitching": Drawing(
            partial(
                study_plots.curves, value="stitched", label="The true answer's lead", ceiling=("ceiling", "original")
            ),
            "Each model runs up to a layer, and the original runs the rest. A line falls where the answers are lost.",
        )
    },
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
