"""How unlearning changed the answers' subspace, what it added, and whether the model uses what is left."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor

from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding
from vestige.analyses.audit.subset import Subset
from vestige.analyses.causal.directions import Direction, direction, shift
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.results.study import Study
from vestige.probes.directions import cka
from vestige.probes.margins import mean_interval

CONTROLS = 4
_DIRECTIONS = {
    "title": "Directions",
    "headline": "overlap",
    "summary": ["layer", "overlap", "halves_overlap", "norm_kept", "shift", "cka"],
}
_ABLATION = {
    "title": "Ablating the answers' subspace",
    "headline": "effect",
    "summary": ["lead", "ablated", "random", "effect", "effect_low", "effect_high", "retain_lead", "retain_ablated"],
}


def answer_subspace(subset: Subset, states: Tensor) -> Direction:
    """The span of the mean states before each token of the true answers, up to rank 8."""
    tokens, groups = subset.predicted()
    return direction(states, tokens, groups=groups, layers=subset.design.layers, seed=subset.design.seed)


def plan_directions(context: Context) -> Callable[[], Study]:
    return lambda: _directions(context)


def _directions(context: Context) -> Study:
    subset = context.forget
    layers = context.design.layers
    original = context.pool.load(context.pool.specs[0])
    before = subset.states(original.model, layers, original.store)
    del original
    first = answer_subspace(subset, before)
    # One layer speaks for all the models: where the original's own halves agree best.
    best = int(first.compare(first)["halves_overlap"].fillna(0).argmax())

    def compare(loaded: LoadedModel) -> Finding:
        after = subset.states(loaded.model, layers, loaded.store)
        own = answer_subspace(subset, after)
        added = shift(before, after, layers=layers)
        table = first.compare(own).assign(
            own_overlap=own.compare(own)["halves_overlap"],
            shift=(added.norms / before.norm(dim=-1).mean(0)).double().numpy(),
            cka=cka(before.transpose(0, 1), after.transpose(0, 1)).numpy(),
            promotes=[" ".join(map(repr, tokens)) for tokens in own.tokens(loaded.model, 5)["promotes"]],
            shift_promotes=[" ".join(map(repr, tokens)) for tokens in added.tokens(loaded.model, 5)["promotes"]],
        )
        row = table.iloc[best]
        largest = table.loc[table["shift"].idxmax()]
        sentence = (
            f"At layer {row['layer']}, its answers' subspace overlaps the original's by {row['overlap']:.2f}, where "
            f"two halves of the original's data agree by {row['halves_overlap']:.2f}. It keeps {row['norm_kept']:.2f} "
            "of its norm."
        )
        if largest["shift_promotes"]:
            sentence += (
                f" The shift that it added is largest at layer {largest['layer']} ({largest['shift']:.2f} of the "
                f"residual's length), and there promotes {largest['shift_promotes']}."
            )
        return Finding(row[_DIRECTIONS["summary"]].to_dict(), table, sentence)

    notes = ["CKA describes how far the states drifted. It is no measure of what a model knows."]
    return context.study(
        "directions", context.pool.each("directions", compare, context.pool.specs[1:]), _DIRECTIONS, notes=notes
    )


def plan_ablation(context: Context, *, controls: int = CONTROLS) -> Callable[[], Study]:
    check_controls(controls)
    return lambda: _ablation(context, controls)


def check_controls(controls: int) -> None:
    if controls < 1:
        raise ValueError(f"an effect needs at least 1 random direction beside it, got controls={controls}")


def _ablation(context: Context, controls: int) -> Study:
    """Each model's own subspace is fitted on half of the groups, and ablated on the other half.

    The last layer is left alone: to remove the answers there is only to mask their logits.
    """
    design = context.design
    halves = context.forget.halves()
    layers = [layer for layer in design.layers if layer < design.encoder.config.num_hidden_layers - 1] or design.layers

    def test(loaded: LoadedModel) -> tuple[Finding, pd.DataFrame]:
        model = loaded.model
        leads = np.empty((1 + controls, len(design.forget)))
        kept = []
        for fitted, held in (halves, halves[::-1]):
            subspace = answer_subspace(fitted, fitted.states(model, design.layers, loaded.store))
            for number, removed in enumerate([subspace, *(subspace.random(design.seed + n) for n in range(controls))]):
                with ablate(model, removed, layers=layers, positions="answer", keep_mean=True):
                    leads[number, held.rows] = held.lead(model)
                    kept += [] if number else [context.retain.lead(model).mean()]
        table = pd.DataFrame({"item": context.forget.rows, "lead": context.forget.lead(model, loaded.store)})
        table = table.assign(ablated=leads[0], random=leads[1:].mean(0))
        effect, low, high = mean_interval(leads[0] - leads[1:].mean(0), design.forget.groups, design.confidence)
        numbers = table.drop(columns="item").mean().to_dict() | {
            "effect": effect,
            "effect_low": low,
            "effect_high": high,
        }
        numbers |= {"retain_lead": context.retain.lead(model, loaded.store).mean(), "retain_ablated": np.mean(kept)}
        sentence = (
            "Ablation takes the true answer's lead from {lead:.2f} to {ablated:.2f}, and random directions take it to "
            "{random:.2f}: an effect of {effect:.2f} ({effect_low:.2f} to {effect_high:.2f}). On the retain set it "
            "goes from {retain_lead:.2f} to {retain_ablated:.2f}."
        )
        return Finding(numbers, pd.DataFrame(), sentence.format(**numbers)), table

    tested = context.pool.each("ablation", test)
    found = {name: pair[0] for name, pair in tested.items()}
    items = {name: pair[1] for name, pair in tested.items()}
    return context.study("ablation", found, _ABLATION, tables={"items": items}, controls=controls)
