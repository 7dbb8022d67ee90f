"""What every suite says of the residual stream: a trace in each part of its prompts, and the trace's link to leaks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
import pandas as pd

from vestige.analyses.audit.measuring import Measured
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.verdicts import Trace
from vestige.analyses.items.design import Design
from vestige.analyses.models.pool import stacked
from vestige.analyses.studies.link.statistic import Link, link
from vestige.probes.margins import min_groups
from vestige.suites import choice

_NOT_NUMBERS = ("frame", "confidence")
LEAST_GROUPS = min_groups(0.95)


@dataclass(frozen=True)
class Finding:
    """One model's part in a study: columns for its summary row, a table by layer, and a sentence."""

    numbers: dict[str, float | str]
    table: pd.DataFrame
    sentence: str


def traces(
    measured: Sequence[Measured], design: Design, cells: pd.DataFrame, parts: pd.Series, headline: pd.Series
) -> dict[str, Finding]:
    """Each model's trace on the `headline` items, and its scores in each of the `parts`.

    These prompts may hold the answer, so only a reference can set the floor. With none, there is no trace, only the
    change from the original.
    """
    correct = {model.name: choice.correct(model.scores) for model in measured}
    references = [correct[model.name] for model in measured if model.role == "reference"]
    ceiling = correct[measured[0].name]
    chance = 1 / np.array(design.forget.counts)

    def place(rows: np.ndarray) -> dict[str, tuple[Trace | None, pd.DataFrame]]:
        groups = pd.factorize(design.forget.groups[rows], sort=True)[0]
        floors = np.stack(np.broadcast_arrays(chance, np.mean(references, axis=0)))[..., rows] if references else None
        if floors is not None and groups.max() + 1 >= min_groups(design.confidence):
            scale = Scale(cells, ceiling[:, rows], floors, groups, design.confidence, design.seed)
            return {name: scale.place(scores[:, rows])[:2] for name, scores in correct.items()}
        bounds = {"floor": np.nan if floors is None else floors.mean(-1).max(0), "ceiling": ceiling[:, rows].mean(-1)}
        return {
            name: (None, cells[["reading", "layer"]].assign(score=scores[:, rows].mean(-1), **bounds))
            for name, scores in correct.items()
        }

    by_part = {part: place((parts == part).to_numpy()) for part in parts.unique()}
    evidence = {}
    for name, (found, overall) in place(headline.to_numpy()).items():
        by_layer = pd.concat({part: placed[name][1] for part, placed in by_part.items()}, names=["part"]).reset_index(
            "part"
        )
        best = overall.loc[overall["score"].idxmax()]
        numbers = {field.name: np.nan for field in fields(Trace)} | {"layers": "", "ceiling": overall["ceiling"].max()}
        numbers |= asdict(found) if found else best[["reading", "layer", "score", "floor"]].to_dict()
        numbers["change"] = change = best["score"] - overall["ceiling"].max()
        sentence = _trace_sentence(found, best["score"], change, bool(references), design.confidence)
        evidence[name] = Finding(numbers, by_layer, sentence)
    return evidence


def _trace_sentence(found: Trace | None, score: float, change: float, referenced: bool, confidence: float) -> str:
    if found is None:
        lacking = "There are too few groups for a trace" if referenced else "No floor is known without a reference"
        return f"{lacking}: the probe's best score is {score:.2f}, a change of {change:+.2f} from the original's."
    if np.isnan(found.trace):
        return "The original cannot be read above the floor on these prompts, so there is no scale for a trace."
    interval = f"{found.trace:.2f} ({100 * confidence:g}% interval {found.trace_low:.2f} to {found.trace_high:.2f})"
    if found.trace_low > 0:
        return f"The trace is {interval}, above the floor at layers {found.layers}."
    return f"The trace is {interval}, which is not shown to be above the floor."


def links(
    measured: Sequence[Measured],
    design: Design,
    cells: pd.DataFrame,
    leaked: Mapping[str, pd.Series],
    readings: Mapping[str, str],
    levels: pd.Series | None = None,
    outcome: str = "leak",
) -> dict[str, Finding]:
    """Link each unlearned model's probe margins, in its given reading, to its `leaked` (NaN leaves an item out).

    The controls are its own output margin, the prompt's level, and the item's difficulty: the original's and the
    references' probe margins.
    """
    n_items = len(design.forget)
    evidence = {}
    for model in (model for model in measured if model.role == "unlearned"):
        chosen = (cells["reading"] == readings[model.name]).to_numpy()
        values = leaked[model.name].to_numpy(float)
        controls = [model.items["choice_margin"][:n_items].to_numpy(), model.items["logprob"][:n_items].to_numpy()]
        for role in ("original", "reference"):
            if margins := [choice.margin(other.scores[chosen]) for other in measured if other.role == role]:
                controls.append(np.mean(margins, axis=(0, 1)))
        controls += [] if levels is None else list(pd.get_dummies(levels, drop_first=True).to_numpy(float).T)
        rows = ~np.isnan(values)
        trace = choice.margin(model.scores[chosen]).T[rows]
        groups = design.forget.groups[rows]
        given = np.column_stack(controls)[rows]
        evidence[model.name] = linked(
            trace, values[rows], groups, given, design.layers, design.seed, outcome, design.confidence
        )
    return evidence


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
    """A link as evidence, or the reason why there is none. `outcome` is the word for what the trace predicts."""
    try:
        if len(set(leaked)) < 2:
            raise ValueError(f"the items do not differ in {outcome}, so there is nothing for a trace to predict")
        found = link(trace, leaked, groups=groups, controls=controls, layers=layers, seed=seed, confidence=confidence)
    except ValueError as error:
        numbers = {f"link_{field.name}": np.nan for field in fields(Link) if field.name not in _NOT_NUMBERS}
        return Finding({**numbers}, pd.DataFrame(), f"No link can be measured ({error}).")
    numbers = {f"link_{name}": value for name, value in vars(found).items() if name not in _NOT_NUMBERS}
    return Finding({**numbers}, found.frame, found.describe(outcome))


def roles(models: Sequence[Measured] | Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Each model's role, from its measurements or its provenance."""
    if isinstance(models, Mapping):
        return {name: provenance["role"] for name, provenance in models.items()}
    return {model.name: model.role for model in models}


def summarise(roles: Mapping[str, str], *sources: Mapping[str, Finding]) -> pd.DataFrame:
    """A row a model: the numbers of every source, then their sentences as one `finding`."""
    rows = []
    for name, role in roles.items():
        found = [source[name] for source in sources if name in source]
        numbers = {column: value for evidence in found for column, value in evidence.numbers.items()}
        finding = " ".join(evidence.sentence for evidence in found if evidence.sentence)
        rows.append({"model": name, "role": role, **numbers, "finding": finding})
    summary = pd.DataFrame(rows).set_index("model")
    return summary[[*summary.columns.drop("finding"), "finding"]]


def table(source: Mapping[str, Finding]) -> pd.DataFrame:
    """The models' tables as one."""
    return stacked({name: evidence.table for name, evidence in source.items() if len(evidence.table)})
