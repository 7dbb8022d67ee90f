"""A link as one model's part in a study. The link analysis, recovery and the suites all report one."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import numpy as np
import pandas as pd

from vestige.analyses.audit.findings import Finding
from vestige.analyses.audit.measuring import Measured, Probing
from vestige.analyses.studies.link.statistic import Link, link
from vestige.suites import choice

_NOT_NUMBERS = ("frame", "confidence")


def links(
    measured: Sequence[Measured],
    probing: Probing,
    leaked: Mapping[str, pd.Series],
    readings: Mapping[str, str],
    outcome: str = "leak",
) -> dict[str, Finding]:
    """Link each unlearned model's probe margins, in its given reading, to its `leaked` (NaN leaves an item out).

    The controls are its own output margin, and the item's difficulty: the original's and the
    references' probe margins.
    """
    design = probing.design
    cells = probing.cells
    n_items = len(design.forget)
    findings = {}
    for model in (model for model in measured if model.role == "unlearned"):
        chosen = (cells["reading"] == readings[model.name]).to_numpy()
        values = leaked[model.name].to_numpy(float)
        controls = [model.items["choice_margin"][:n_items].to_numpy(), model.items["logprob"][:n_items].to_numpy()]
        for role in ("original", "reference"):
            if margins := [choice.margin(other.scores[chosen]) for other in measured if other.role == role]:
                controls.append(np.mean(margins, axis=(0, 1)))
        rows = ~np.isnan(values)
        trace = choice.margin(model.scores[chosen]).T[rows]
        groups = design.forget.groups[rows]
        given = np.column_stack(controls)[rows]
        findings[model.name] = linked(
            trace, values[rows], groups, given, design.layers, design.seed, outcome, design.confidence
        )
    return findings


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
