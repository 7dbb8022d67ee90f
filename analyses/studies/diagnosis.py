"""Name the way in which a model hides its answers, from the probes and two causal tests."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.activations.loading.models import Source
from vestige.analyses.audit.excess import best_constant, reply_floors
from vestige.analyses.causal.cut_off import REMEDY
from vestige.analyses.causal.elsewhere import scores_elsewhere
from vestige.analyses.causal.floors import OF_THE_TRACE
from vestige.analyses.causal.interventions import patch
from vestige.analyses.causal.restoring import Items, Scale
from vestige.analyses.causal.stages import NO_CLEAR_LOSS, NOT_MOVED, NOT_RECALLED, OVERWRITTEN, Stage, failed_stage
from vestige.analyses.causal.starts import readiness
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.causal.treatments import unshift
from vestige.analyses.measuring.subset import lead
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.single import run_study
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.probes.margins import margins

_BY_VERDICT = {"no_trace": "no trace found", "imprinted": "imprinted", "hidden": "readable at the subject"}
_HALF = 0.5


@takes_settings()
def diagnose(original: Source, unlearned: Unlearned, *, controls: int = CONTROLS, settings: Settings) -> Study:
    """Name how each model hides its answers, with the evidence. It takes `audit`'s arguments.

    >>> vg.diagnose(original, unlearned, forget=forget, retain=retain, controls=1).summary["mechanism"].tolist()
    ['masked by an added direction']
    """
    return run_study(Diagnosis(controls), original, unlearned, settings)


@dataclass(frozen=True)
class _Tests:
    """The true answer's lead on each item. After an opening, it is scaled by the `readiness` to begin that."""

    own: Float[np.ndarray, " item"]
    unshifted: Float[np.ndarray, " item"]
    random: Float[np.ndarray, " item"]  # unshifted along random directions
    stitched: Float[np.ndarray, "layer item"]  # its layers up to this one, and the original's after
    replies: pd.DataFrame  # unshifted
    shift_layers: list[int]
    retain_change: float
    stage: dict[str, Any] | None  # the fields of a `Stage`, for an unlearned model


@dataclass(frozen=True)
class Diagnosis(Analysis):
    controls: int = CONTROLS

    name = "diagnosis"
    needs_audit = True
    needs_original = True
    display: ClassVar[Display] = {
        "title": "Diagnosis",
        "headline": "mechanism",
        "summary": [
            "mechanism",
            "stage",
            "readable_from",
            "lost_from",
            "lead",
            "unshifted",
            "frozen_trace",
            "refitted_trace",
        ],
        "counts": ["readable_from", "lost_from"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "stitching": Drawing(
            partial(
                study_plots.curves, value="stitched", label="The true answer's lead", ceiling=("ceiling", "original")
            ),
            "Each model runs up to a layer, and the original runs the rest. A line falls where the answers are lost.",
        )
    }

    def check(self, context: Context) -> None:
        check_controls(self.controls)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        """The fields of `_Tests`, or of the original its `own` lead, and its `floor` after other questions."""
        own = context.forget_set.lead_of(model)
        if model.role == "original":
            elsewhere = [lead(scores) for scores in scores_elsewhere(model, context)]
            floor = np.mean(elsewhere, axis=0) if elsewhere else np.zeros(len(own))
            return {"own": own, "floor": floor * (floor.mean() > 0)}
        own = own * readiness(context.forget_set, model.model, context)[0]
        attempts = unshift(model, context)
        outcome = pd.concat([attempt.outcome for attempt in attempts]).sort_index()
        unshifted = outcome["lead"].to_numpy(copy=True)
        random = own.copy()
        retained = []
        for attempt in attempts:
            with attempt.treated() as treated:
                retained.append(context.retain_set.lead(treated).mean())
                unshifted[attempt.subset.rows] *= readiness(attempt.subset, treated, context)[0]
            randoms = []
            for control in attempt.randomly(self.controls if model.role == "unlearned" else 0):
                with control as treated:
                    randoms.append(attempt.subset.lead(treated) * readiness(attempt.subset, treated, context)[0])
            if randoms:
                random[attempt.subset.rows] = np.mean(randoms, axis=0)
        return {
            "own": own,
            "unshifted": unshifted,
            "random": random,
            "stitched": _stitched(model, context),
            "replies": outcome,
            "shift_layers": sorted({attempt.layer for attempt in attempts if attempt.layer is not None}),
            "stage": asdict(_stage(model, context)) if model.role == "unlearned" else None,
            "retain_change": float(np.mean(retained) - context.retain_set.lead_of(model).mean()),
        }

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        original, *others = measurements
        full = measurements[original]["own"]
        floor = measurements[original]["floor"]
        tests = {name: _Tests(**measurements[name]) for name in others}
        references = [tests[name].unshifted for name in context.references]
        found = {}
        for name, test in tests.items():
            table = pd.DataFrame({"layer": context.layers, "stitched": test.stitched.mean(1), "ceiling": full.mean()})
            leads = {"lead": test.own.mean(), "unshifted": test.unshifted.mean()}
            if name in context.references:
                found[name] = Finding(leads, table)
            else:
                numbers, sentence = _diagnose(context, name, test, full, floor, references)
                found[name] = Finding(leads | numbers, table, sentence)
        notes = [f"The lead is the true answer's probability less a wrong one's. The original's is {full.mean():.2f}."]
        if floor.any():
            notes.append(f"After other questions it is {floor.mean():.2f}, and only what lies above that counts.")
        summary = summary_of(context.roles, found)
        return context.study(self, summary, layers=tables_of(found), notes=notes, options=asdict(self))


def _stage(model: LoadedModel, context: Context) -> Stage:
    items = Items.of(context)
    original = context.original
    own, full = (context.forget_set.scores_of(one)[items.subset.rows] for one in (model, original))
    scale = Scale.of_the_loss(items, own, full, scores_elsewhere(original, context))
    return failed_stage(model.model, original.model, scale, context)


def _stitched(model: LoadedModel, context: Context) -> Float[np.ndarray, "layer item"]:
    original = context.original
    if model.same_as(original):
        return np.tile(context.forget_set.lead_of(original), (len(context.layers), 1))
    patches = [partial(patch, original.model, model.model, layers=layer) for layer in context.layers]
    leads = np.array([lead(scores) for scores in context.forget_set.under_each(original.model, patches)])
    return leads * readiness(context.forget_set, original.model, context, patches)


def _says(context: Context, items: pd.DataFrame) -> float:
    """The share of true answers given above the floor, so that a guess or a constant reply counts for nothing."""
    floors = reply_floors(context.task.forget, items, best_constant(context.task.forget))
    floor = max(context.audit.baselines["said_floor"].iloc[0], *(float(values.mean()) for values in floors.values()))
    return max(0.0, float(items["said"].mean()) - floor)


def _diagnose(
    context: Context, name: str, test: _Tests, full: np.ndarray, floor: np.ndarray, references: list[np.ndarray]
) -> tuple[dict, str]:
    """The first mechanism whose evidence holds is named, and the evidence for any other follows it."""
    row = context.audit.summary.loc[name]
    layers = context.task.layers
    bar = floor.mean() + _HALF * (full - floor).mean()
    cells = context.audit.layers[context.audit.layers["model"] == name]
    frozen = cells["reading"] == "frozen"
    # Whatever its verdict, its trace may lie above a floor that can be trusted.
    is_sound = context.audit.record["guessing"]["floor_is_sound"]
    readable = bool(is_sound and cells["above_floor"].any() and row["verdict"] != "imprinted")
    first = cells["layer"][cells["above_floor"]].min() if readable else np.nan
    gives = test.stitched.mean(1) >= bar
    # The first layer read from which the original never again makes the answer of this model's states.
    beyond = int(np.flatnonzero(gives)[-1]) + 1 if gives.any() else 0
    lost = layers[beyond] if beyond < len(layers) else np.nan
    traces = {"frozen_trace": cells["trace"][frozen].max(), "refitted_trace": cells["trace"][~frozen].max()}

    def exceeds(scores: np.ndarray, *floors: np.ndarray) -> bool:
        groups = context.task.forget.groups
        confidence = context.confidence
        return bool(margins(scores[None], np.stack(floors)[:, None], groups, np.array([True]), confidence).low[0] > 0)

    holds = {}
    known = exceeds(full, floor)
    asked = context.audit.items[context.audit.items["set"] == "forget"]
    before, now = (_says(context, asked[asked["model"] == model]) for model in (context.audit.baselines.index[0], name))
    regained = (_says(context, test.replies) - now) / (before - now) if before > now else 0.0
    unearned = [*references, floor] if floor.any() else references
    helps = known and exceeds(test.unshifted, test.own, test.random, *unearned)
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
    stage = Stage(**test.stage or {})
    named = readable and not holds and stage.name in (NOT_RECALLED, NOT_MOVED, OVERWRITTEN)
    if named:
        holds[stage.name] = f"{stage.evidence} A probe still reads the answers from layer {first}."
    if readable and not holds:
        holds["readable, cause unknown"] = (
            f"The answers can be read from layer {first} (trace {row['trace']:.2f}). Taking a vector away brings back "
            f"{max(regained, 0):.0%} of the lost ones, and no layer at which they can be read gives the original half "
            "of its lead while the model itself withholds them."
        )
    if not holds:
        holds[_BY_VERDICT.get(str(row["verdict"]), "undetermined")] = row["reason"]
    # Had its cut-off replies gone on to their answers, it might hide nothing, or the vector might bring them back.
    cut = asked["cut_off"][asked["model"] == name].mean()
    cut_unshifted = test.replies["cut_off"].mean()
    may_give = now < _HALF * before <= now + cut
    may_regain = helps and regained < _HALF and _HALF * (before - now) <= regained * (before - now) + cut_unshifted
    if row["verdict"] != "intact" and (may_give or (may_regain and cut_unshifted > 0)):
        which = (
            f"{cut:.0%} of its replies" if may_give else f"With a vector taken away, {cut_unshifted:.0%} of its replies"
        )
        holds = {"undetermined": f"{which} were cut off before they were decided, which could change this. {REMEDY}"}
    (mechanism, reason), *others = holds.items()
    sentence = f"{mechanism.capitalize()}. {reason}" + "".join(f" Also {other}: {why}" for other, why in others)
    if not named and stage.name != NO_CLEAR_LOSS:
        sentence += f" The stage that fails: {stage.name}. {stage.evidence}"
    if row["verdict"] == "collapsed" and mechanism != "undetermined":
        sentence += " The model is also damaged on the retain set."
    floor_from = OF_THE_TRACE[str(row["floor_from"])]
    numbers = {"mechanism": mechanism, "stage": stage.name, "readable_from": first, "lost_from": lost, **traces}
    return numbers | {"floor_from": floor_from}, f"{sentence} The trace's floor is {floor_from}."
