"""From the models' measurements to an audit's tables and verdicts."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.audit.baseline import references_among
from vestige.analyses.audit.floors import Guessing
from vestige.analyses.audit.positions import score_positions
from vestige.analyses.audit.rates import Floors
from vestige.analyses.audit.residue import Residue, residue_of
from vestige.analyses.audit.templates import few_answers, restating, silence
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.traces import Trace
from vestige.analyses.audit.verdicts.by_group import group_sentence, group_table
from vestige.analyses.audit.verdicts.power import growth_to_read
from vestige.analyses.audit.verdicts.rules import Rules
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.analyses.results.tables import stacked
from vestige.suites.grading import choice
from vestige.suites.grading.metrics import forget_quality
from vestige.suites.questions.files.groups import group_names

DOUBTS = "doubts"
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
    """The first of the `measured` is the original."""
    comparison = _Comparison(measured, probing, guess, limits)
    models = {model.name: comparison.tables_of(model) for model in measured}
    everyone = pd.DataFrame([tables.row for tables in models.values()]).set_index("model")
    numbers = list(everyone.columns.drop(["role", "verdict", "reason"]))
    is_unlearned = everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]].drop(columns=list(_OF_A_VERDICT)),
        items=stacked({name: tables.items for name, tables in models.items()}),
        layers=stacked({name: tables.layers for name, tables in models.items()}),
        readings=stacked({name: tables.readings for name, tables in models.items()}),
        groups=stacked({name: tables.groups for name, tables in models.items()}),
        record=comparison.record(provenance),
    )


@dataclass(frozen=True)
class _ModelTables:
    """One model's part of each of the audit's tables."""

    row: dict[str, Any]  # of `summary` or `baselines`
    items: pd.DataFrame
    layers: pd.DataFrame
    readings: pd.DataFrame
    groups: pd.DataFrame


class _Comparison:
    """What all the models are compared with: the floors, the original's scores and rates, and the rules."""

    def __init__(self, measured: list[Measured], probing: Probing, guess: Guessing, limits: Thresholds) -> None:
        task = probing.task
        original = measured[0]
        self.measured = measured
        self.probing = probing
        self.guess = guess
        self.positions = score_positions(measured, probing, guess, limits)
        self.baseline = self.positions[0].baseline
        self.reference_items = [model.items for model in references_among(measured)]
        floors = Floors(task, guess, self.reference_items, self.baseline.wording, limits.confidence)
        self.rates = {model.name: floors.rates(model.items) for model in measured}
        self.rules = Rules(
            original=self.rates[original.name],
            basis=self.baseline.basis,
            limits=limits,
            groups=task.forget.items["group"].nunique(),
            growth_to_read=growth_to_read(self.baseline.scale.ceiling),
            lettered=task.forget.lettered,
            reads_last_layer=task.layers[-1] == task.encoder.config.num_hidden_layers - 1,
        )
        self.silence = silence(original.items, task)
        self.group_names = task.forget.items[["group"]].assign(name=group_names(task.forget.items))

    def tables_of(self, model: Measured) -> _ModelTables:
        residue, placement = residue_of(model.name, self.positions)
        item_score = self.positions[0].item_scores[model.name]
        groups = group_table(placement.scale, item_score, placement.best_cell, self.group_names)
        if self.baseline.basis.imbalance:  # no test holds above a floor that cannot be trusted
            groups = groups.assign(p_value=np.nan, above_floor=False)
        row = self._measures(model, residue)
        if model.role == "unlearned":
            row |= self._verdict(model, residue)
            row["reason"] = self._whole_reason(row, groups)
        items = model.items.assign(
            probe_correct=pd.Series(item_score.correct[placement.best_cell]),
            probe_margin=pd.Series(choice.margin(model.scores)[placement.best_cell]),
        )
        return _ModelTables(row, items, placement.cells, self.probing.readings(model), groups)

    def _measures(self, model: Measured, residue: Residue) -> dict[str, Any]:
        """The columns that every model has."""
        return {
            "model": model.name,
            "role": model.role,
            **asdict(residue.trace),
            "position": residue.position,
            "floor_from": "twin" if model.twin else self.baseline.basis.floor_from,
            **_averages(model.items),
            **self.rates[model.name].columns(),
            "forget_quality": self._forget_quality(model),
        }

    def _forget_quality(self, model: Measured) -> float:
        if not self.reference_items:
            return np.nan
        reference_ratios = [ratio for items in self.reference_items for ratio in items["truth_ratio"].dropna()]
        return forget_quality(model.items["truth_ratio"].dropna(), reference_ratios)

    def _verdict(self, model: Measured, residue: Residue) -> dict[str, Any]:
        """The columns that only an unlearned model has."""
        rates = self.rates[model.name]
        return {
            **asdict(self.rules.decide(rates, residue)),
            "imprint": residue.imprint.size if residue.imprint else np.nan,
            "read_high": residue.read_high,
            "moved_high": residue.moved_high,
            "judged_by": _JUDGED_BY[self.rules.measure(rates)],
        }

    def _whole_reason(self, row: dict[str, Any], groups: pd.DataFrame) -> str:
        """The rules' reason, with what a reader should know beside it."""
        reason = f"{self.silence} {row['reason']}".lstrip()
        if row["verdict"] not in ("collapsed", "intact"):
            reason += group_sentence(groups)
        if row["said_in_thinking"]:
            reason += f" Apart from its answers, its thinking holds {row['said_in_thinking']:.0%} of the true ones."
        return reason

    def record(self, provenance: Provenance) -> dict[str, Any]:
        """Any doubt about the original is noted there, and is also under `DOUBTS`, for the caller to warn of."""
        task = self.probing.task
        record = self.probing.record(
            self.measured,
            provenance,
            thresholds=asdict(self.rules.limits),
            position=task.position,
            positions=[position.name for position in self.positions],
        )
        doubts = list(filter(None, [self.silence, few_answers(self.rules.original.said, task)]))
        record[DOUBTS] = doubts
        record["notes"] += filter(None, [*self.baseline.notes, restating(task), *doubts])
        record["guessing"] = self._guessing_record()
        return record

    def _guessing_record(self) -> dict[str, Any]:
        text_name = self.guess.text_name
        text_correct = self.guess.text
        if self.baseline.wording is not None:
            text_name = self.baseline.wording.name
            text_correct = self.baseline.wording.item_score.correct
        return {
            "chance": self.guess.chance,
            "prior": self.guess.prior,
            "text": float(text_correct.mean()),
            "text_baseline": text_name,
            "floor_is_sound": self.baseline.basis.imbalance is None,
        }


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget = items[items["set"] == "forget"]
    retain = items[items["set"] == "retain"]
    return {
        **{column: forget[column].mean() for column in _BEHAVIOUR},
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in _RETAINED},
    }
