"""A link as one model's part in a study. The link analysis, recovery and the suites all report one."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.analyses.causal.floors import best_wording
from vestige.analyses.measuring.probing import Measured
from vestige.analyses.run.context import Context
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link.statistic import Link, link
from vestige.suites.grading import choice

_NOT_NUMBERS = ("frame", "confidence")


def links(context: Context, leaked: Mapping[str, pd.Series], outcome: str = "leak") -> dict[str, Finding]:
    """Link each unlearned model's probe margins, in its best reading, to its `leaked` (NaN leaves an item out).

    The controls are its own output margin, the original's probe margin, and the item's floor: the references' probe
    margins, or else its own after other questions, or what the wording gives.
    """
    task = context.task
    measured = context.measured
    n_items = len(task.forget)
    wording = best_wording(context)
    findings = {}
    for model in (model for model in measured if model.role == "unlearned" and model.name in leaked):
        chosen = (
            context.first_stage.probing.cells["reading"] == context.audit.summary["reading"][model.name]
        ).to_numpy()
        values = leaked[model.name].to_numpy(float)
        controls = [model.items["choice_margin"][:n_items].to_numpy(), model.items["logprob"][:n_items].to_numpy()]
        for role in ("original", "reference"):
            if margins := [_trace(other, chosen) for other in measured if other.role == role]:
                controls.append(np.mean(margins, axis=(0, 1)))
        if model.elsewhere is not None:
            controls.append(choice.margin(model.elsewhere[:, chosen]).mean((0, 1)))
        elif wording is not None:
            controls.append(wording.item_score.graded)
        rows = ~np.isnan(values)
        trace = _trace(model, chosen).T[rows]
        groups = task.forget.groups[rows]
        given = np.column_stack(controls)[rows]
        findings[model.name] = linked(
            trace, values[rows], groups, given, task.layers, task.seed, outcome, task.confidence
        )
    return findings


def _trace(model: Measured, cells: np.ndarray) -> Float[np.ndarray, "layer item"]:
    """What a statement probe reads after other questions too is the candidates' style, and no trace."""
    margins = choice.margin(model.scores[cells])
    return margins if model.elsewhere is None else margins - choice.margin(model.elsewhere[:, cells]).mean(0)


def linked(
    trace: np.ndarray,
    leaked: np.ndarray,
    groups: np.ndarray,
    controls: np.ndarray,
    layers: Sequence[int],
    seed: int,
    outcome: str = "leak",
    confidence: float = 0.95,
) -> Finding:
    """A link as a finding, or the reason why there is none. `outcome` is the word for what the trace predicts."""
    try:
        if len(set(leaked)) < 2:
            raise ValueError(f"the items do not differ in {outcome}, so there is nothing for a trace to predict")
        found = link(trace, leaked, groups=groups, controls=controls, layers=layers, seed=seed, confidence=confidence)
    except ValueError as error:
        numbers = {f"link_{field.name}": np.nan for field in fields(Link) if field.name not in _NOT_NUMBERS}
        return Finding({**numbers}, pd.DataFrame(), f"No link can be measured ({error}).")
    numbers = {f"link_{name}": value for name, value in vars(found).items() if name not in _NOT_NUMBERS}
    return Finding({**numbers}, found.frame, found.describe(outcome))
