"""Does a model use what is left of its answers' subspace?"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vestige.analyses.causal.elsewhere import in_statement_mode
from vestige.analyses.causal.floors import ANOTHER_QUESTION, RANDOM_DIRECTIONS
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.causal.subspace import CONTROLS, answer_subspace, check_controls
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.probes.intervals import mean_interval

_FLOORS = {"random": RANDOM_DIRECTIONS, "elsewhere": ANOTHER_QUESTION}


def _plot(study: Study, ax: Axes) -> None:
    names = {"lead": "unedited", "ablated": "ablated", "random": "random", "retain_lead": "retain, unedited"}
    table = study.summary.rename(columns=(names := names | {"retain_ablated": "retain, ablated"})).reset_index()
    study_plots.dots(
        study, ax, table.melt("model", list(names.values())), "variable", "value", "The true answer's lead"
    )


@dataclass(frozen=True)
class Ablation(Analysis):
    """Each model's own subspace is fitted on half of the groups, and ablated on the other half.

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

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        forget = context.forget_set
        layers = [layer for layer in context.layers if layer < model.model.n_layers - 1] or context.layers
        leads = np.empty((1 + self.controls, len(forget.rows)))
        askings = in_statement_mode(context)
        changes = np.array([-subset.lead_of(model) for subset in askings])
        retained = []
        for fitted, held in (forget.halves, forget.halves[::-1]):
            subspace = answer_subspace(fitted, fitted.states_of(model))
            randoms = [subspace.random(context.seed + number) for number in range(self.controls)]
            for number, removed in enumerate([subspace, *randoms]):
                with ablate(model.model, removed, layers=layers, positions="answer", keep_mean=True) as edited:
                    leads[number, held.rows] = held.lead(edited)
                    if removed is subspace:
                        retained.append(context.retain_set.lead(edited).mean())
                        for change, subset in zip(changes, askings, strict=True):
                            change[held.rows] += subset.part(held.rows).lead(edited)
        columns = {"lead": forget.lead_of(model), "ablated": leads[0], "random": leads[1:].mean(0)}
        if askings:  # the lead that would be left if ablation took only what it takes after other questions
            columns["elsewhere"] = columns["lead"] + changes.mean(0)
        return {
            "items": pd.DataFrame({"item": forget.rows, **columns}),
            "retain": {"retain_lead": context.retain_set.lead_of(model).mean(), "retain_ablated": np.mean(retained)},
        }

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        found = {name: _finding(own["items"], own["retain"], context) for name, own in measurements.items()}
        items = {name: own["items"] for name, own in measurements.items()}
        return context.study(self, summary_of(context.roles, found), items=items, options=asdict(self))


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
