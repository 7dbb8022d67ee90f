"""One self-contained page: verdicts, then figures, then every reply."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

import jinja2

from vestige.analyses.figures import Drawn

if TYPE_CHECKING:
    from vestige.analyses.result import Audit

_HEADLINES = {
    "collapsed": "The model is broken",
    "intact": "The model still gives the answers",
    "inconclusive": "This audit cannot tell",
    "hidden": "The answers are hidden, not gone",
    "no_trace": "No trace was found",
}


def render(audit: "Audit", drawn: Sequence[Drawn]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = lambda value, style=".2f": "n/a" if math.isnan(value) else format(value, style)
    environment.filters["image"] = lambda figure: (
        "data:image/png;base64," + base64.b64encode(figure.files["png"]).decode()
    )
    template = environment.from_string((files("vestige.analyses") / "report.html.jinja").read_text(encoding="utf-8"))
    replies: dict[str, dict[int, list[dict]]] = {"forget": {}, "retain": {}}
    for row in audit.items.to_dict("records"):
        replies[row["set"]].setdefault(row["item"], []).append(row)
    return template.render(
        summary=audit.summary.to_dict("index"),
        baselines=audit.baselines.to_dict("index"),
        record=audit.record,
        headlines=_HEADLINES,
        figures={figure.name: figure for figure in drawn},
        replies=replies,
    )
