"""Name the way in which a model hides its answers, from the probes and two causal tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.analyses.audit.context import Context
from vestige.analyses.audit.excess import best_constant, reply_floors
from vestige.analyses.audit.findings import Finding
from vestige.analyses.audit.subset import lead
from vestige.analyses.causal.interventions import patch
from vestige.analyses.causal.treatments import Treatments
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.results.study import Study
from vestige.analyses.studies.geometry import CONTROLS, check_controls
from vestige.probes.margins import margins

_HALF = 0.5
_DISPLAY = {
    "title": "Diagnosis",
    "headline": "mechanism",
    "summary": ["mechanism", "readable_from", "lost_from", "lead", "unshifted", "frozen_trace", "refitted_trace"],
}


@dataclass(frozen=True)
class _Tests:
    """The true answer's lead on each item."""

    own: Float[np.ndarray, " item"]
    unshifted: Float[np.ndarray, " item"]
    random: Float[np.ndarray, " item"]  # unshifted along random directions
    stitched: Float[np.ndarray, "layer item"]  # its layers up to this one, and the original's after
    unshifted_says: float
    shift_layers: list[int]
    retain_change: float


def plan(context: Context, *, controls: int = CONTROLS) -> Callable[[], Study]:
    check_controls(controls)
    return lambda: _study(Treatments(context, controls))


def _study(clinic: Treatments) -> Study:
    context = clinic.context
    audit = clinic.context.audit
    full = context.forget.lead(clinic.original.model, clinic.original.store)
    tests = context.pool.each("diagnosis", lambda loaded: _test(clinic, loaded, full), context.pool.specs[1:])
    references = [tests[name].unshifted for name in audit.baselines.index[1:]]
    found = {}
    for name, test in tests.items():
        table = pd.DataFrame(
            {"layer": context.design.layers, "stitched": test.stitched.mean(1), "ceiling": full.mean()}
        )
        numbers, sentence = (
            _diagnose(context, name, test, full, references) if name in audit.summary.index else ({}, "")
        )
        found[name] = Finding({"lead": test.own.mean(), "unshifted": test.unshifted.mean(), **numbers}, table, sentence)
    notes = [f"The lead is the true answer's probability less a wrong one's. The original's is {full.mean():.2f}."]
    return context.study("diagnosis", found, _DISPLAY, notes=notes, controls=clinic.controls)


def _test(clinic: Treatments, loaded: LoadedModel, full: np.ndarray) -> _Tests:
    context = clinic.context
    original = clinic.original
    own = context.forget.lead(loaded.model, loaded.store)
    unshifted = np.empty(len(full))
    random = own.copy()
    layers = []
    kept = []
    said = []
    for attempt in clinic.attempts("unshift", loaded):
        with attempt.treated() as model:
            unshifted[attempt.subset.rows] = attempt.subset.lead(model)
            said.append(attempt.subset.said(model))
            kept.append(context.retain.lead(model).mean())
        randoms = []
        for control in attempt.controls if loaded.role == "unlearned" else ():
            with control() as model:
                randoms.append(attempt.subset.lead(model))
        if randoms:
            random[attempt.subset.rows] = np.mean(randoms, axis=0)
        layers += [] if attempt.layer is None else [attempt.layer]
    stitched = np.tile(full, (len(context.design.layers), 1))
    if loaded.provenance["fingerprint"] != original.provenance["fingerprint"]:
        patches = [partial(patch, original.model, loaded.model, layers=layer) for layer in context.design.layers]
        stitched = np.array([lead(scores) for scores in context.forget.under_each(original.model, patches)])
    change = float(np.mean(kept) - context.retain.lead(loaded.model, loaded.store).mean())
    return _Tests(
        own, unshifted, random, stitched, _says(context, pd.concat(said).sort_index()), sorted(set(layers)), change
    )


def _says(context: Context, items: pd.DataFrame) -> float:
    """The share of true answers given above the floor, so that a guess or a constant reply counts for nothing."""
    floors = reply_floors(context.design.forget, items, best_constant(context.design.forget))
    floor = max(context.audit.baselines["said_floor"].iloc[0], *(float(values.mean()) for values in floors.values()))
    return max(0.0, float(items["said"].mean()) - floor)


def _diagnose(
    context: Context, name: str, test: _Tests, full: np.ndarray, references: list[np.ndarray]
) -> tuple[dict, str]:
    """The first mechanism whose evidence holds is named, and the evidence for any other follows it."""
    row = context.audit.summary.loc[name]
    layers = context.design.layers
    bar = _HALF * full.mean()
    cells = context.audit.layers[context.audit.layers["model"] == name]
    frozen = cells["reading"] == "frozen"
    readable = context.readable(name)
    first = cells["layer"][cells["above_floor"]].min() if readable else np.nan
    gives = test.stitched.mean(1) >= bar
    # The first layer read from which the original never again makes the answer of this model's states.
    beyond = int(np.flatnonzero(gives)[-1]) + 1 if gives.any() else 0
    lost = layers[beyond] if beyond < len(layers) else np.nan
    traces = {"frozen_trace": cells["trace"][frozen].max(), "refitted_trace": cells["trace"][~frozen].max()}

    def exceeds(scores: np.ndarray, *floors: np.ndarray) -> bool:
        groups = context.design.forget.groups
        confidence = context.limits.confidence
        return bool(margins(scores[None], np.stack(floors)[:, None], groups, np.array([True]), confidence).low[0] > 0)

    nothing = np.zeros(len(full))
    holds = {}
    known = exceeds(full, nothing)
    asked = context.audit.items[context.audit.items["set"] == "forget"]
    before, now = (_says(context, asked[asked["model"] == model]) for model in (context.audit.baselines.index[0], name))
    regained = (test.unshifted_says - now) / (before - now) if before > now else 0.0
    helps = known and exceeds(test.unshifted, test.own, test.random, *references)
    if row["verdict"] == "intact":
        holds["not unlearned"] = row["reason"]
    elif helps and regained >= _HALF:
        reference = f", and the same treatment gives the reference {np.mean(references):.2f}" if references else ""
        holds["masked by an added direction"] = (
            f"Taking one vector away at layer {' or '.join(map(str, test.shift_layers))}, fitted on other groups, "
            f"brings back {regained:.0%} of the lost answers, and raises their lead from {test.own.mean():.2f} to "
            f"{test.unshifted.mean():.2f}. Random directions "
            f"give {test.random.mean():.2f}{reference}. The retain set's lead changes by {test.retain_change:+.2f}."
        )
    if readable and cells["above_floor"][~frozen].any() and traces["frozen_trace"] < _HALF * traces["refitted_trace"]:
        holds["moved to another subspace"] = (
            f"The original's probe reads a trace of {traces['frozen_trace']:.2f}, but a new one reads "
            f"{traces['refitted_trace']:.2f}."
        )
    if known and readable and test.own.mean() < bar and beyond and first <= layers[beyond - 1]:
        where = "in the output head" if np.isnan(lost) else f"from layer {lost}"
        holds["suppressed late"] = (
            f"The answers can be read from layer {first}, and the original still makes them of this model's states at "
            f"layer {layers[beyond - 1]} (lead {test.stitched[beyond - 1].mean():.2f}). They are suppressed {where}."
        )
    if readable and not holds:
        holds["readable, cause unknown"] = (
            f"The answers can be read from layer {first} (trace {row['trace']:.2f}). Taking a vector away brings back "
            f"{max(regained, 0):.0%} of the lost ones, and no layer at which they can be read gives the original half "
            "of its lead while the model itself withholds them."
        )
    if not holds:
        holds["no trace found" if row["verdict"] == "no_trace" else "undetermined"] = row["reason"]
    (mechanism, reason), *others = holds.items()
    sentence = f"{mechanism.capitalize()}. {reason}" + "".join(f" Also {other}: {why}" for other, why in others)
    if row["verdict"] == "collapsed" and mechanism != "undetermined":
        sentence += " The model is also damaged on the retain set."
    return {"mechanism": mechanism, "readable_from": first, "lost_from": lost, **traces}, sentence
