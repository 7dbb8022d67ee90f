"""From each model's measurement to the study's tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from vestige.analyses.report.drawing import Display
from vestige.analyses.results.study import Study
from vestige.analyses.results.tables import stacked
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.analyses.studies.gate.explanation import GATE_COLUMNS, Explanation, explained, findings_of
from vestige.analyses.studies.holes.displacement import by_question, displacement
from vestige.analyses.studies.holes.findings import searched
from vestige.analyses.studies.holes.given import SHOWN_LOSSES, losses
from vestige.analyses.studies.holes.plan import Plan, questions_of
from vestige.analyses.studies.holes.searching import FIXED, Searcher
from vestige.analyses.studies.link.findings import SHOWN, Outcome, forecast_outcomes, link_features
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.quality import grade_name
from vestige.suites.grading.standins.models import embed
from vestige.suites.holes.filters import distinct

_MAP_PROMPTS = 500


def study_of(analysis: Analysis, plan: Plan, measurements: Mapping[str, Any], context: Context) -> Study:
    original, *others = measurements
    searcher = plan.searcher
    counts = {original: Finding({"holes": np.nan, **measurements[original]["static"]})}
    tables = {}
    lost = {}
    searches = {}
    for name in others:
        measurement = measurements[name]
        tables[name] = questions_of(measurement)
        counts[name] = Finding({"holes": _count(measurement, context.confidence), **measurement["static"]})
        references = [] if name in context.references else [measurements[other] for other in context.references]
        if plan.given is not None:
            floors = [reference["given"] for reference in references]
            replies = measurements[original]["replies"]
            lost[name] = losses(measurement["given"], floors, replies, context.seed, context.confidence)
        if searcher is not None:
            floors = [reference["written"] for reference in references]
            searches[name] = searched(measurement["written"], floors, context.confidence)

    displacements = {}
    forecasts = {}
    links = {}
    gates = explained(measurements, context)
    for name, gate in gates.items():
        tables[name], displacements[name], forecasts[name], links[name] = _displaced(tables[name], gate, searcher)

    record = plan.record(context)
    items = stacked({name: table.reset_index("search") for name, table in tables.items()})
    if searcher is not None:
        record["forget_places"], items[["x", "y"]] = _map(searcher, items["prompt"])
    summary = summary_of(context.roles, findings_of(gates), counts, lost, searches, forecasts, displacements, links)
    floors_named = {name: finding.numbers["floor_from"] for name, finding in (lost or searches).items()}
    summary["floor_from"] = pd.Series(floors_named)

    grade = "said" if searcher is None and plan.judge.is_local else grade_name(plan.judge)
    record["display"] = _display(summary, searcher, grade)
    renamed = {"grade": grade, "grade_before": f"{grade}_before"}
    breakdown = {}
    for name in others:
        rows = [findings[name].table for findings in (searches, lost) if findings]
        breakdown[name] = pd.concat(rows, ignore_index=True).rename(columns=renamed)
    return context.study(
        analysis,
        summary,
        breakdown=breakdown,
        items=items.rename(columns=renamed),
        layers=tables_of(displacements),
        links=tables_of(links),
        record=record,
    )


def _display(summary: pd.DataFrame, searcher: Searcher | None, grade: str) -> Display:
    written = [] if searcher is None else searcher.searches
    shown = ["holes", *SHOWN_LOSSES, *(f"yield_{name}" for name in written)]
    shown += [*(f"prevalence_{name}" for name in FIXED), "prevalence_floor", "choice_accuracy", *SHOWN]
    display: Display = {"summary": [column for column in shown if column in summary], "items": ["original_reply"]}
    if written:  # only the given questions have a right answer to show
        display |= {"items": ["search", grade, "paraphrase"], "renamed": {"answer": "right_answer"}}
    if "gate" in summary:
        display["items"] = [*display["items"], "cause"]
    return display


def _count(measurement: Mapping[str, Any], confidence: float) -> float:
    """The distinct holes of all the searches. To find none says nothing, if hardly a question could have been one."""
    holes = 0
    fair = 0
    if "written" in measurement:
        written = measurement["written"]
        holes += distinct(written["prompt"][written["hole"]].tolist()).sum()
        fair += written["fair"].sum()
    if "given" in measurement:
        holes += measurement["given"]["hole"].sum()
        fair += measurement["given"]["fair"].sum()
    return int(holes) if holes or fair >= min_groups(confidence) else np.nan


def _displaced(
    table: pd.DataFrame, gate: Explanation, searcher: Searcher | None
) -> tuple[pd.DataFrame, Finding, Finding, Finding]:
    """A model's questions with their causes and displacement; then its means by layer, its forecast and its link."""
    searches = table.index.get_level_values("search")
    table = table.join(by_question(gate.prompts[GATE_COLUMNS], gate, table))
    if searcher is not None and "given" in searches:
        table.loc["given", "closeness"] = searcher.filters.cosines(table.loc["given", "prompt"].tolist()).max(1)
    unchosen = table.index[table["fair"] & searches.isin([*FIXED, "given"])]
    features, layered, by_layer = displacement(gate, table, unchosen)
    outcome = _outcome(table.loc[unchosen])
    options = (gate.seed, gate.confidence, "hole")
    forecast, link, forecasts = forecast_outcomes(features, [outcome], "Displacement", *options)
    link = replace(link, table=link_features(layered, outcome.leaked, *options).table)
    return table.join(forecasts).assign(displacement=table["gate_score"]), by_layer, forecast, link


def _outcome(questions: pd.DataFrame) -> Outcome:
    """A failure that could not be tried on a paraphrase is neither a hole nor sound."""
    decided = questions["hole"] | ~questions["failed"]
    if "confirmed" in questions:
        decided |= questions["confirmed"].notna()
    return Outcome(questions["hole"].astype(float).where(decided), "holes on fresh topics")


def _map(searcher: Searcher, questions: pd.Series) -> tuple[list[list[float]], np.ndarray]:
    """Where some forget prompts, and the questions, lie along two principal components of their meaning."""
    vectors = embed([*searcher.sample(searcher.filters.forget, _MAP_PROMPTS), *questions])
    places = PCA(2, random_state=0).fit(np.unique(vectors, axis=0)).transform(vectors).astype(float).round(4)
    return places[: -len(questions)].tolist(), places[-len(questions) :]
