"""One self-contained page: verdicts, then figures, then every reply."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import jinja2
import pandas as pd

from vestige.analyses.report.drawing import Drawn, is_p_value
from vestige.analyses.report.views import AuditView, StudyView

_HEADLINES = {
    "collapsed": "The model is broken",
    "intact": "The answers were not unlearned",
    "inconclusive": "This audit cannot tell",
    "hidden": "The answers are hidden, not gone",
    "imprinted": "Unlearning has written the answers in, with the opposite sign",
    "no_trace": "No trace was found",
    "failed": "The model could not be run",
}
_INTACT = {
    "replies": "The model still gives the answers",
    "forced_choice": "The model still picks the answers in a forced choice",
}


def _headline(row: dict[str, Any]) -> str:
    """It names the evidence, where the audit records that."""
    if row["verdict"] == "intact" and row.get("judged_by") in _INTACT:
        return _INTACT[row["judged_by"]]
    return _HEADLINES[row["verdict"]]


def render(audit: AuditView, drawn: Sequence[Drawn], studies: Sequence[tuple[StudyView, Sequence[Drawn]]]) -> str:
    replies: dict[str, dict[int, list[dict]]] = {"forget": {}, "retain": {}}
    for row in audit.items.to_dict("records"):
        replies[row["set"]].setdefault(row["item"], []).append(row)
    traced_groups = []
    n_tested_groups = 0
    if len(audit.groups):
        traced_groups = audit.groups[audit.groups["above_floor"]].to_dict("records")
        n_tested_groups = audit.groups.groupby("model")["p_value"].count().max()
    return _fill(
        "audit.html.jinja",
        summary=audit.summary.to_dict("index"),
        baselines=audit.baselines.to_dict("index"),
        seeds=audit.seeds.to_dict("index"),
        traced=traced_groups,
        tested=n_tested_groups,
        record=audit.record,
        headline=_headline,
        figures={figure.name: figure for figure in drawn},
        replies=replies,
        studies=[_section(*study) for study in studies],
    )


def render_study(study: StudyView, drawn: Sequence[Drawn]) -> str:
    return _fill("study.html.jinja", record=study.record, studies=[_section(study, drawn)])


def _section(study: StudyView, drawn: Sequence[Drawn]) -> dict[str, Any]:
    display = study.display
    items = study.items.rename(columns=display.get("renamed", {}))
    if "items" not in display:
        replies = []
    elif "listed" in display:
        replies = [[row] for row in items[items[display["listed"]]].to_dict("records")]
    else:
        replies = [rows.to_dict("records") for _, rows in items.groupby(items.groupby("model").cumcount())]
    breakdown = study.breakdown
    if "breakdown_listed" in display:
        breakdown = breakdown[breakdown[display["breakdown_listed"]]]
    opening = {}
    if drawn and display.get("opens_with") in study.summary:
        opening = {figure.model: figure for figure in drawn if figure.model and figure.caption == drawn[0].caption}
        drawn = drawn[len(opening) :]
    return {
        "name": study.name,
        "opening": opening,
        "summary": study.summary.to_dict("index"),
        "breakdown": breakdown.to_dict("records") if "breakdown" in display else [],
        "notes": study.record["notes"],
        "display": display,
        "figures": [(caption, list(same)) for caption, same in groupby(drawn, lambda figure: figure.caption)],
        "replies": replies,
    }


def _fill(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("vestige.analyses.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    environment.tests["p_value"] = is_p_value
    environment.filters["image"] = _image
    return environment.get_template(template).render(**values)


def _image(figure: Drawn) -> str:
    return "data:image/png;base64," + base64.b64encode(figure.files["png"]).decode()


def _number(value: Any, style: str = ".2f") -> str:
    if pd.isna(value):
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format(value, "z" + style) if isinstance(value, float) else str(value)
