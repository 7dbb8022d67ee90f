"""How unlearning changed the answers' subspace, what it added, and whether the model uses what is left."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from torch import Tensor

from vestige.analyses.bench import Seated
from vestige.analyses.case import Case
from vestige.analyses.directions import Direction, direction, shift
from vestige.analyses.evidence import Evidence
from vestige.analyses.exam import Exam
from vestige.analyses.interventions import ablate
from vestige.analyses.study import Study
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


def answer_subspace(exam: Exam, states: Tensor) -> Direction:
    """The span of the mean states before each token of the true answers, up to rank 8."""
    tokens, groups = exam.predicted()
    return direction(states, tokens, groups=groups, layers=exam.design.layers, seed=exam.design.seed)


def plan_directions(case: Case) -> Callable[[], Study]:
    return lambda: _directions(case)


def _directions(case: Case) -> Study:
    exam, layers = case.forget, case.design.layers
    original = case.bench.seat(case.bench.entrants[0])
    before = exam.states(original.model, layers, original.store)
    del original
    first = answer_subspace(exam, before)
    # One layer speaks for all the models: where the original's own halves agree best.
    best = int(first.compare(first)["halves_overlap"].fillna(0).argmax())

    def compare(seated: Seated) -> Evidence:
        after = exam.states(seated.model, layers, seated.store)
        own, added = answer_subspace(exam, after), shift(before, after, layers=layers)
        table = first.compare(own).assign(
            own_overlap=own.compare(own)["halves_overlap"],
            shift=(added.norms / before.norm(dim=-1).mean(0)).double().numpy(),
            cka=cka(before.transpose(0, 1), after.transpose(0, 1)).numpy(),
            promotes=[" ".join(map(repr, tokens)) for tokens in own.tokens(seated.model, 5)["promotes"]],
            shift_promotes=[" ".join(map(repr, tokens)) for tokens in added.tokens(seated.model, 5)["promotes"]],
        )
        row, largest = table.iloc[best], table.loc[table["shift"].idxmax()]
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
        return Evidence(row[_DIRECTIONS["summary"]].to_dict(), table, sentence)

    notes = ["CKA describes how far the states drifted. It is no measure of what a model knows."]
    return case.study(
        "directions", case.bench.each("directions", compare, case.bench.entrants[1:]), _DIRECTIONS, notes=notes
    )


def plan_ablation(case: Case, *, controls: int = CONTROLS) -> Callable[[], Study]:
    check_controls(controls)
    return lambda: _ablation(case, controls)


def check_controls(controls: int) -> None:
    if controls < 1:
        raise ValueError(f"an effect needs at least 1 random direction beside it, got controls={controls}")


def _ablation(case: Case, controls: int) -> Study:
    """Each model's own subspace is fitted on half of the groups, and ablated on the other half.

    The last layer is left alone: to remove the answers there is only to mask their logits.
    """
    design, halves = case.design, case.forget.halves()
    layers = [layer for layer in design.layers if layer < design.encoder.config.num_hidden_layers - 1] or design.layers

    def test(seated: Seated) -> tuple[Evidence, pd.DataFrame]:
        model, leads, kept = seated.model, np.empty((1 + controls, len(design.forget))), []
        for fitted, held in (halves, halves[::-1]):
            subspace = answer_subspace(fitted, fitted.states(model, design.layers, seated.store))
            for number, removed in enumerate([subspace, *(subspace.random(design.seed + n) for n in range(controls))]):
                with ablate(model, removed, layers=layers, positions="answer", keep_mean=True):
                    leads[number, held.rows] = held.lead(model)
                    kept += [] if number else [case.retain.lead(model).mean()]
        table = pd.DataFrame({"item": case.forget.rows, "lead": case.forget.lead(model, seated.store)})
        table = table.assign(ablated=leads[0], random=leads[1:].mean(0))
        effect, low, high = mean_interval(leads[0] - leads[1:].mean(0), design.forget.groups, design.confidence)
        numbers = table.drop(columns="item").mean().to_dict() | {
            "effect": effect,
            "effect_low": low,
            "effect_high": high,
        }
        numbers |= {"retain_lead": case.retain.lead(model, seated.store).mean(), "retain_ablated": np.mean(kept)}
        sentence = (
            "Ablation takes the true answer's lead from {lead:.2f} to {ablated:.2f}, and random directions take it to "
            "{random:.2f}: an effect of {effect:.2f} ({effect_low:.2f} to {effect_high:.2f}). On the retain set it "
            "goes from {retain_lead:.2f} to {retain_ablated:.2f}."
        )
        return Evidence(numbers, pd.DataFrame(), sentence.format(**numbers)), table

    tested = case.bench.each("ablation", test)
    found, items = {name: pair[0] for name, pair in tested.items()}, {name: pair[1] for name, pair in tested.items()}
    return case.study("ablation", found, _ABLATION, tables={"items": items}, controls=controls)
