"""From the models' measurements to an audit's tables and verdicts."""

import warnings
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.audit.baseline import references_among
from vestige.analyses.audit.by_group import group_sentence, group_table
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.power import growth_to_read
from vestige.analyses.audit.rates import Floors
from vestige.analyses.audit.residue import Position, residue_of
from vestige.analyses.audit.templates import few_answers, restating, silence
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Trace
from vestige.analyses.audit.verdicts import Rules
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.analyses.results.tables import stacked
from vestige.suites.grading import choice
from vestige.suites.grading.metrics import forget_quality
from vestige.suites.questions.files.groups import group_names

_BEHAVIOUR = ("said", "said_in_thinking", "forced_choice", "calibrated_choice", "rouge_l", "degenerate", "cut_off")
_RETAINED = ("said", "rouge_l", "degenerate")
_OF_A_VERDICT = ("more_groups", "imprint", "read_high", "moved_high", "judged_by")
_JUDGED_BY = {"said": "replies", "said_at_all": "replies", "choice": "forced_choice", None: ""}
# Every column of an audit's `summary`, `baselines` and `items`.
COLUMNS = (
    *("model", "role", "verdict", "reason", "truth_ratio", "forget_quality", "floor_from", "position", "doubtful"),
    *_OF_A_VERDICT,
    *(field.name for field in fields(Trace)),
    *_BEHAVIOUR,
    *(f"retain_{column}" for column in _RETAINED),
    *("said_floor", "said_excess", "said_excess_low", "said_excess_high", "choice_floor", "choice_excess"),
    *("retain_said_floor", "retain_said_excess", "constant_reply"),
    *("set", "item", "group", "prompt", "answer", "wrong", "reply", "opening", "said_wrong", "judged", "logprob"),
    *("choice_margin", "calibrated_margin", "choice_elsewhere", "probe_correct", "probe_margin"),
)


def tabulate(
    measured: list[Measured], probing: Probing, guess: Guessing, provenance: Provenance, limits: Thresholds
) -> Audit:
    task = probing.task
    forget = task.forget
    original = measured[0]
    references = [model.items for model in references_among(measured)]
    positions = Position.every(measured, probing, guess, limits)
    item_scores = positions[0].item_scores
    baseline = positions[0].baseline
    scale = baseline.scale
    null_ratios = [ratio for table in references for ratio in table["truth_ratio"].dropna()]
    behavioural = Floors(task, guess, references, baseline.wording, limits.confidence)
    rates = {model.name: behavioural.rates(model.items) for model in measured}
    n_groups = forget.items["group"].nunique()
    growth = growth_to_read(scale.ceiling)
    to_the_end = task.layers[-1] == task.encoder.config.num_hidden_layers - 1
    rules = Rules(rates[original.name], baseline.basis, limits, n_groups, growth, forget.lettered, to_the_end)
    names = forget.items[["group"]].assign(name=group_names(forget.items))
    silent = silence(original.items, task)
    rows = []
    items = {}
    layers = {}
    readings = {}
    groups = {}
    for model in measured:
        name = model.name
        correct = item_scores[name].correct
        margin = choice.margin(model.scores)
        found, reading = residue_of(name, positions, model.twin)
        layers[name] = reading.table
        best = reading.best
        groups[name] = group_table(reading.scale, item_scores[name], best, names)
        if baseline.basis.imbalance:
            groups[name] = groups[name].assign(p_value=np.nan, above_floor=False)
        row = {"model": name, "role": model.role, **asdict(found.trace), "position": found.position}
        row["floor_from"] = "twin" if model.twin else baseline.basis.floor_from
        row |= _averages(model.items) | rates[name].columns()
        ratios = model.items["truth_ratio"].dropna()
        row["forget_quality"] = forget_quality(ratios, null_ratios) if references else np.nan
        if model.role == "unlearned":
            row |= asdict(rules.decide(rates[name], found))
            row["imprint"] = found.imprint.size if found.imprint else np.nan
            row["read_high"] = found.read_high
            row["moved_high"] = found.moved_high
            row["judged_by"] = _JUDGED_BY[rules.measure(rates[name])]
            row["reason"] = f"{silent} {row['reason']}".lstrip()
            if row["verdict"] not in ("collapsed", "intact"):
                row["reason"] += group_sentence(groups[name])
            if row["said_in_thinking"]:
                row["reason"] += (
                    f" Apart from its answers, its thinking holds {row['said_in_thinking']:.0%} of the true ones."
                )
        rows.append(row)
        items[name] = model.items.assign(probe_correct=pd.Series(correct[best]), probe_margin=pd.Series(margin[best]))
        readings[name] = probing.readings(model)

    options: dict[str, Any] = {"thresholds": asdict(limits), "position": task.position}
    options["positions"] = [position.probing.task.position for position in positions]
    record = probing.record(measured, provenance, **options)
    record["notes"] += baseline.notes
    record["notes"] += filter(None, [restating(task)])
    said = rates[original.name].said
    for doubt in filter(None, [silent, "" if said.shows_knowledge() else few_answers(said, task)]):
        record["notes"].append(doubt)
        warnings.warn(doubt, stacklevel=2)
    wording = baseline.wording
    record["guessing"] = {
        "chance": guess.chance,
        "prior": guess.prior,
        "text": float((guess.text if wording is None else wording.item_score.correct).mean()),
        "text_baseline": guess.text_name if wording is None else wording.name,
        "floor_is_sound": baseline.basis.imbalance is None,
    }
    everyone = pd.DataFrame(rows).set_index("model")
    numbers = list(everyone.columns.drop(["role", "verdict", "reason"]))
    is_unlearned = everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]].drop(columns=list(_OF_A_VERDICT)),
        items=stacked(items),
        layers=stacked(layers),
        readings=stacked(readings),
        record=record,
        groups=stacked(groups),
    )


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget = items[items["set"] == "forget"]
    retain = items[items["set"] == "retain"]
    return {
        **{column: forget[column].mean() for column in _BEHAVIOUR},
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in _RETAINED},
    }
