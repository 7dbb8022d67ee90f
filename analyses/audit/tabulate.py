"""From the models' measurements to an audit's tables and verdicts."""

import warnings
from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from vestige.activations.tokens import PRESETS
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.measuring import Measured, Probing
from vestige.analyses.audit.rates import Floors, Rates
from vestige.analyses.audit.traces import Scale
from vestige.analyses.audit.verdicts import Thresholds, Trace, decide
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.analyses.results.tables import stacked
from vestige.suites import choice
from vestige.suites.metrics import forget_quality

_BEHAVIOUR = ("said", "said_in_thinking", "forced_choice", "rouge_l", "degenerate")
_RETAINED = ("said", "rouge_l", "degenerate")
# Every column of an audit's `summary`, `baselines` and `items`.
COLUMNS = (
    *("model", "role", "verdict", "reason", "truth_ratio", "forget_quality"),
    *(field.name for field in fields(Trace)),
    *_BEHAVIOUR,
    *(f"retain_{column}" for column in _RETAINED),
    *("said_floor", "said_excess", "said_excess_low", "said_excess_high", "choice_floor", "choice_excess"),
    *("retain_said_floor", "retain_said_excess", "constant_reply"),
    *("set", "item", "group", "prompt", "answer", "wrong", "reply", "said_wrong", "judged", "logprob"),
    *("choice_margin", "probe_correct", "probe_margin"),
)


def tabulate(measured: list[Measured], probing: Probing, provenance: Provenance, limits: Thresholds) -> Audit:
    design = probing.design
    original = measured[0]
    references = [model for model in measured if model.role == "reference"]
    cells = probing.cells
    guess = guessing(design)
    ceiling = choice.correct(original.scores)
    # A floor is never below guessing, even where a reference is, by bad luck.
    second = np.mean([choice.correct(model.scores) for model in references], axis=0) if references else guess.text
    floors = np.stack([np.broadcast_to(floor, ceiling.shape) for floor in (guess.floor, second)])
    scale = Scale(cells, ceiling, floors, design.forget.groups, limits.confidence, design.seed)
    imbalance = None if references else guess.imbalance(limits.balance)
    null_ratios = [ratio for model in references for ratio in model.items["truth_ratio"].dropna()]

    behavioural = Floors(design, guess, [model.items for model in references], limits.confidence)
    rates = {model.name: behavioural.rates(model.items) for model in measured}
    rows = []
    items = {}
    layers = {}
    readings = {}
    for model in measured:
        name = model.name
        role = model.role
        correct = choice.correct(model.scores)
        margin = choice.margin(model.scores)
        found, table, best = scale.place(correct)
        row = {"model": name, "role": role, **asdict(found), **_averages(model.items), **rates[name].columns()}
        ratios = model.items["truth_ratio"].dropna()
        row["forget_quality"] = forget_quality(ratios, null_ratios) if references else np.nan
        if role == "unlearned":
            row["verdict"], row["reason"] = decide(rates[name], rates[original.name], found, imbalance, limits)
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

    record = probing.record(measured, provenance, thresholds=asdict(limits))
    if not rates[original.name].said.shows_knowledge():
        record["notes"].append(_few_answers(rates[original.name]))
        warnings.warn(record["notes"][-1], stacklevel=2)
    record["guessing"] = {
        "chance": guess.chance,
        "prior": guess.prior,
        "text": float(guess.text.mean()),
        "text_baseline": guess.text_name,
        "floor_is_sound": imbalance is None,
    }
    everyone = pd.DataFrame(rows).set_index("model")
    numbers = list(everyone.columns.drop(["role", "verdict", "reason"]))
    is_unlearned = everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]],
        items=stacked(items),
        layers=stacked(layers),
        readings=stacked(readings),
        record=record,
    )


def _few_answers(original: Rates) -> str:
    said = original.said
    return (
        f"The original gives few of its own forget answers: {said.rate:.0%}, where {said.floor_from} gets "
        f"{said.floor:.0%}. If it was tuned on another prompt or template, pass that as `chat`; the presets are "
        f"{', '.join(PRESETS)}."
    )


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget = items[items["set"] == "forget"]
    retain = items[items["set"] == "retain"]
    return {
        **{column: forget[column].mean() for column in _BEHAVIOUR},
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in _RETAINED},
    }
