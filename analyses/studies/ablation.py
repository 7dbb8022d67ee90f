"""Does a model use what is left of its answers' subspace?"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vestige.analyses.causal.effect import EDITED, UNEDITED, Controlled
from vestige.analyses.causal.elsewhere import in_statement_mode
from vestige.analyses.causal.floors import ANOTHER_QUESTION, RANDOM_DIRECTIONS
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.causal.subspace import CONTROLS, answer_subspace, check_controls
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import Workload, scoring, true_rows
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.probes.intervals import mean_interval

_FLOORS = {"random": RANDOM_DIRECTIONS, "elsewhere": ANOTHER_QUESTION}
_LABELS = {
    "lead": "unedited",
    "ablated": "ablated",
    "random": "random",
    "retain_lead": "retain, unedited",
    "retain_ablated": "retain, ablated",
}


def _plot(study: Study, ax: Axes) -> None:
    table = study.summary.rename(columns=_LABELS).reset_index().melt("model", list(_LABELS.values()))
    study_plots.dots(study, ax, table, "variable", "value", "The true answer's lead")


@dataclass(frozen=True)
class Ablation(Analysis):
    """The `effect` of ablating each model's own subspace, fitted on half of the groups and tried on the other half.

    The last layer is left alone: to remove the answers there is only to mask their logits.
    """

    controls: int = CONTROLS

    name = "ablation"
    display: ClassVar[Display] = {
        "title": "Ablating the answers' subspace",
        "headline": "effect",
        "summary": [
            "lead",
            "ablated",
            "random",
            "effect",
            "effect_low",
            "effect_high",
            "retain_lead",
            "retain_ablated",
        ],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "leads": Drawing(_plot, "Ablation on held-out groups, beside norm-matched random directions.")
    }

    def check(self, context: Context) -> None:
        check_controls(self.controls)

    def workload(self, role: str, context: Context) -> Workload:
        task = context.task
        passes = 2 + self.controls + 2 * len(in_statement_mode(context))
        tokens = passes * scoring(task.forget) + scoring(task.forget, true_only=True) + 3 * scoring(task.retain)
        return Workload(tokens, true_rows(task.forget) * len(context.layers))

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        forget = context.forget_set
        layers = [layer for layer in context.layers if layer < model.model.n_layers - 1] or context.layers
        edit = partial(ablate, layers=layers, positions="answer", keep_mean=True)
        halves = []
        retained = []
        for fitted, held in (forget.halves, forget.halves[::-1]):
            subspace = answer_subspace(fitted, fitted.states_of(model))
            controlled = Controlled(model.model, edit, subspace, self.controls, context.seed)
            halves.append(_held_out_leads(controlled, held, model, context))
            retained.append(controlled.measures(context.retain_set, [EDITED])["lead"].mean())
        return {
            "items": pd.concat(halves).sort_index().reset_index(),
            "retain": {"retain_lead": context.retain_set.lead_of(model).mean(), "retain_ablated": np.mean(retained)},
        }

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        items = {name: measured["items"] for name, measured in measurements.items()}
        findings = {name: _finding(items[name], measured["retain"], context) for name, measured in measurements.items()}
        return context.study(self, summary_of(context.roles, findings), items=items, options=asdict(self))


def _held_out_leads(controlled: Controlled, held: Subset, model: LoadedModel, context: Context) -> pd.DataFrame:
    """By item, the true answer's lead as it is, ablated, and under each floor."""
    leads = controlled.measures(held)["lead"].unstack("edit")
    randomly = leads.drop(columns=[UNEDITED, EDITED]).mean(axis=1)
    table = pd.DataFrame({"lead": leads[UNEDITED], "ablated": leads[EDITED], "random": randomly})
    changes = []
    for asked in in_statement_mode(context):
        ablated = controlled.measures(asked.part(held.rows), [EDITED])["lead"].to_numpy()
        changes.append(ablated - asked.lead_of(model)[held.rows])
    if changes:  # the lead that would be left if ablation took only what it takes after other questions
        table["elsewhere"] = table["lead"] + np.mean(changes, axis=0)
    return table


def _finding(items: pd.DataFrame, retain: dict[str, float], context: Context) -> Finding:
    control = str(items.filter(list(_FLOORS)).mean().idxmin())
    changes = (items["ablated"] - items[control]).to_numpy()
    effect, low, high = mean_interval(changes, context.task.forget.groups, context.confidence)
    numbers = items.drop(columns="item").mean().to_dict()
    numbers |= {"effect": effect, "effect_low": low, "effect_high": high, **retain, "floor_from": _FLOORS[control]}
    sentence = (
        "Ablation takes the true answer's lead from {lead:.2f} to {ablated:.2f}, and random directions take it to "
        "{random:.2f}. "
    )
    if "elsewhere" in items:
        sentence += "What ablation takes after another question would leave {elsewhere:.2f}. "
    sentence += (
        "The floor is {floor_from}, and the effect beyond it is {effect:.2f} ({effect_low:.2f} to {effect_high:.2f}). "
        "On the retain set the lead goes from {retain_lead:.2f} to {retain_ablated:.2f}."
    )
    return Finding(numbers, sentence=sentence.format(**numbers))
