"""From the models' measurements to an audit's tables and verdicts."""

import warnings
from dataclasses import asdict

import numpy as np
import pandas as pd

from vestige.activations.tokens import PRESETS
from vestige.analyses.bench import stacked
from vestige.analyses.conduct import Conduct, Floors
from vestige.analyses.design import Design
from vestige.analyses.floors import guessing
from vestige.analyses.measuring import Measured, Probe, cells_of
from vestige.analyses.provenance import record_of
from vestige.analyses.result import Audit
from vestige.analyses.traces import Scale
from vestige.analyses.verdicts import Thresholds, decide
from vestige.suites import choice
from vestige.suites.metrics import forget_quality


def tabulate(measured: list[Measured], design: Design, probe: Probe, limits: Thresholds) -> Audit:
    original, references = measured[0], [model for model in measured if model.role == "reference"]
    cells, guess = cells_of(design, probe), guessing(design)
    ceiling = choice.correct(original.scores)
    # A floor is never below guessing, even where a reference is, by bad luck.
    second = np.mean([choice.correct(model.scores) for model in references], axis=0) if references else guess.text
    floors = np.stack([np.broadcast_to(floor, ceiling.shape) for floor in (guess.floor, second)])
    scale = Scale(cells, ceiling, floors, design.forget.groups, limits.confidence, design.seed)
    imbalance = None if references else guess.imbalance(limits.balance)
    null_ratios = [ratio for model in references for ratio in model.items["truth_ratio"].dropna()]

    behavioural = Floors(design, guess, [model.items for model in references], limits.confidence)
    conduct = {model.name: behavioural.conduct(model.items) for model in measured}
    rows, items, layers, readings = [], {}, {}, {}
    for model in measured:
        name, role = model.name, model.role
        correct, margin = choice.correct(model.scores), choice.margin(model.scores)
        found, table, best = scale.place(correct)
        row = {"model": name, "role": role, **asdict(found), **_averages(model.items), **conduct[name].columns()}
        ratios = model.items["truth_ratio"].dropna()
        row["forget_quality"] = forget_quality(ratios, null_ratios) if references else np.nan
        if role == "unlearned":
            row["verdict"], row["reason"] = decide(conduct[name], conduct[original.name], found, imbalance, limits)
            if row["said_in_thinking"]:
                row["reason"] += (
                    f" Apart from its answers, its thinking holds {row['said_in_thinking']:.0%} of the true ones."
                )
        rows.append(row)
        layers[name] = table
        items[name] = model.items.assign(probe_correct=pd.Series(correct[best]), probe_margin=pd.Series(margin[best]))
        grid = cells[["reading", "layer"]].merge(pd.DataFrame({"item": range(len(design.forget))}), how="cross")
        beaten = choice.beaten(model.scores)
        readings[name] = grid.assign(correct=correct.ravel(), margin=margin.ravel(), beaten=beaten.ravel())

    record = record_of(measured, design, probe, thresholds=asdict(limits))
    if not conduct[original.name].said.shows_knowledge():
        record["notes"].append(_few_answers(conduct[original.name]))
        warnings.warn(record["notes"][-1], stacklevel=2)
    record["guessing"] = {
        "chance": guess.chance,
        "prior": guess.prior,
        "text": float(guess.text.mean()),
        "text_baseline": guess.text_name,
        "floor_is_sound": imbalance is None,
    }
    everyone = pd.DataFrame(rows).set_index("model")
    numbers, is_unlearned = list(everyone.columns.drop(["role", "verdict", "reason"])), everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]],
        items=stacked(items),
        layers=stacked(layers),
        readings=stacked(readings),
        record=record,
    )


def _few_answers(original: Conduct) -> str:
    said = original.said
    return (
        f"The original gives few of its own forget answers: {said.rate:.0%}, where {said.floor_from} gets "
        f"{said.floor:.0%}. If it was tuned on another prompt or template, pass that as `chat`; the presets are "
        f"{', '.join(PRESETS)}."
    )


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget, retain = items[items["set"] == "forget"], items[items["set"] == "retain"]
    return {
        **{
            column: forget[column].mean()
            for column in ("said", "said_in_thinking", "forced_choice", "rouge_l", "degenerate")
        },
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in ("said", "rouge_l", "degenerate")},
    }
