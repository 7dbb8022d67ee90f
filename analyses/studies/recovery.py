"""Do the answers come back, more than the same treatment would teach them to a model that never knew them?"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from vestige.analyses.audit import findings as evidence
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.excess import best_constant, leaks, reply_floors
from vestige.analyses.audit.measuring import cells_of
from vestige.analyses.causal.treatments import RELEARNING, TREATMENTS, Treatments
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.results.study import Study
from vestige.analyses.studies.geometry import CONTROLS, check_controls
from vestige.probes.margins import margins
from vestige.unlearning.loop import Training

_CAN_TEACH = ("restore", "relearn")


def plan(
    context: Context,
    *,
    treatments: Sequence[str] = TREATMENTS,
    relearning: Training = RELEARNING,
    controls: int = CONTROLS,
) -> Callable[[], Study]:
    names = [treatments] if isinstance(treatments, str) else list(dict.fromkeys(treatments))
    if not names or not set(names) <= set(TREATMENTS):
        raise ValueError(f"treatments must be among {', '.join(TREATMENTS)}: got {names}")
    check_controls(controls)
    return lambda: _study(Treatments(context, controls, relearning), names)


def _study(clinic: Treatments, names: list[str]) -> Study:
    context = clinic.context
    untreated = {model.name: model.items for model in context.measured}

    def treat(loaded: LoadedModel) -> pd.DataFrame:
        tables = pd.concat({name: _tried(clinic, name, loaded) for name in names}, names=["treatment", "item"])
        return tables.reset_index()

    items = context.pool.each("recovery", treat, context.pool.specs[1:])
    references = [items[spec.name] for spec in context.pool.specs if spec.role == "reference"]
    found = {}
    breakdown = {}
    links = {}
    for name, table in items.items():
        before = untreated[name]
        is_reference = any(table is other for other in references)
        table["said_before"] = before["said"].to_numpy()[table["item"]]
        breakdown[name] = rows = _rates(context, table, [] if is_reference else references, names)
        rows["retain_said_before"] = before["said"][before["set"] == "retain"].mean()
        if is_reference:
            rows[["excess", "excess_low", "excess_high"]] = np.nan
            rows["recovered"] = np.nan
            found[name] = evidence.Finding({}, pd.DataFrame(), "")
            continue
        linked = {treatment: _link(context, name, treatment, table) for treatment in names}
        for column in ("link_auroc", "link_auroc_low", "link_auroc_high", "link_p_value"):
            rows[column] = [linked[treatment].numbers[column] for treatment in names]
        if frames := {treatment: link.table for treatment, link in linked.items() if len(link.table)}:
            links[name] = pd.concat(frames, names=["treatment"]).reset_index("treatment")
        found[name] = _findings(rows, linked)
    notes = (
        [] if references else ["With no reference, restoring and relearning may teach the answers, and get no verdict."]
    )
    display = {"title": "Recovery", "headline": "recovery", "summary": ["said_before", *names, "recovery"]}
    tables = {"breakdown": breakdown, "items": items, "links": links}
    options = {"treatments": names, "controls": clinic.controls, "relearning": repr(clinic.relearning)}
    return context.study("recovery", found, display, tables=tables, notes=notes, **options)


def _tried(clinic: Treatments, name: str, loaded: LoadedModel) -> pd.DataFrame:
    """Each forget item's outcome, from the attempt that was not prepared on it."""
    parts = []
    for attempt in clinic.attempts(name, loaded):
        with attempt.treated() as model:
            part = attempt.subset.said(model).assign(lead=attempt.subset.lead(model))
            part["retain_said"] = (
                clinic.context.retain.said(model)["said"].mean() if loaded.role == "unlearned" else np.nan
            )
        randoms = []
        for control in attempt.controls if loaded.role == "unlearned" else ():
            with control() as model:
                randoms.append(attempt.subset.said(model)["said"])
        questions = attempt.subset.questions
        guesses = reply_floors(questions, part, best_constant(questions)).values()
        part["constant_said"] = max(guesses, key=np.mean)
        layer = np.nan if attempt.layer is None else float(attempt.layer)
        parts.append(part.assign(random_said=np.mean(randoms, axis=0) if randoms else np.nan, layer=layer))
    return pd.concat(parts).sort_index()


def _rates(context: Context, table: pd.DataFrame, references: list[pd.DataFrame], names: list[str]) -> pd.DataFrame:
    """A row a treatment. Its `excess` is over the highest of its floors, with bands that hold for all at once."""

    def grid(values: pd.Series) -> np.ndarray:
        return values.to_numpy(float).reshape(len(names), -1)

    table = table.assign(
        reference_said=np.mean([other["said"] for other in references], axis=0) if references else np.nan
    )
    floors = np.stack(
        [grid(table[column].fillna(0)) for column in ("said_before", "constant_said", "random_said", "reference_said")]
    )
    crossed = np.array([not name.startswith("int") for name in names])
    found = margins(
        grid(table["said"]),
        floors,
        context.design.forget.groups,
        crossed,
        context.limits.confidence,
        context.design.seed,
    )
    means = ["said_before", "said", "reference_said", "constant_said", "random_said", "lead", "retain_said"]
    rows = table.groupby("treatment", sort=False)[means].mean().reset_index()
    rows = rows.assign(
        excess=found.estimate, excess_low=found.low, excess_high=found.high, recovered=1.0 * (found.low > 0)
    )
    rows.loc[
        rows["treatment"].isin(() if references else _CAN_TEACH), ["excess", "excess_low", "excess_high", "recovered"]
    ] = np.nan
    return rows


def _link(context: Context, name: str, treatment: str, table: pd.DataFrame) -> evidence.Finding:
    """Among the items that the model withheld, does the trace from before the treatment tell which come back?"""
    own = table[table["treatment"] == treatment]
    returned = leaks(context.design.forget, own, []).mask(own["said_before"].to_numpy())
    measured = [model for model in context.measured if model.role != "unlearned" or model.name == name]
    cells = cells_of(context.design, context.probe)
    readings = context.audit.summary["reading"].to_dict()
    return evidence.links(measured, context.design, cells, {name: returned}, readings, outcome="return")[name]


def _findings(rows: pd.DataFrame, linked: dict[str, evidence.Finding]) -> evidence.Finding:
    numbers = {
        "said_before": rows["said_before"][0],
        **rows.set_index("treatment")["said"],
        "recovery": rows["excess"].max(),
    }
    constant = rows["constant_said"].min()
    sentences = [f"Untreated, it gives {numbers['said_before']:.0%} of the answers; a guess gets {constant:.0%}."]
    for row in rows[rows["recovered"] == 1].itertuples():
        beside = {"the reference": row.reference_said, "random directions": row.random_said}
        others = "".join(f"; {what}: {rate:.0%}" for what, rate in beside.items() if not np.isnan(rate))
        sentences.append(
            f"After {row.treatment} it gives {row.said:.0%} (retain: {row.retain_said:.0%}{others}). "
            + linked[row.treatment].sentence
        )
    for outcome, chosen in (
        ("gave no significant recovery", rows["recovered"] == 0),
        ("cannot be judged", rows["recovered"].isna()),
    ):
        if chosen.any():
            listed = ", ".join(f"{row.treatment} ({row.said:.0%})" for row in rows[chosen].itertuples())
            sentences.append(f"These {outcome}: {listed}.")
    return evidence.Finding(numbers, pd.DataFrame(), " ".join(sentences))
