"""Name the way in which a model hides its answers, from the probes and from trials that treat it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar

import pandas as pd

from vestige.activations.loading.models import Source
from vestige.analyses.causal.evidence import Evidence
from vestige.analyses.causal.floors import OF_THE_TRACE
from vestige.analyses.causal.mechanisms import UNDETERMINED, causes
from vestige.analyses.causal.stages import NO_CLEAR_LOSS
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.causal.trials import Range, Trials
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


@takes_settings()
def diagnose(original: Source, unlearned: Unlearned, *, controls: int = CONTROLS, settings: Settings) -> Study:
    """Name the mechanism by which each model hides its answers, with the evidence.

    The mechanism is the model's as a whole, so it does not say why one prompt leaks and another does not. `locate`
    goes on to the layers and parts.

    Parameters
    ----------
    controls
        The number of random directions that stand beside the one that is taken away.

    Returns
    -------
    Study
        Its `summary` has each model's `mechanism`, the `stage` of recall that fails, and the evidence in `finding`.

    Examples
    --------
    >>> vg.diagnose(original, unlearned, forget=forget, retain=retain, controls=1).summary["mechanism"].tolist()
    ['masked by an added direction']
    """
    return run_study(Diagnosis(controls), original, unlearned, settings)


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
        if model.role == "original":
            return vars(Range.of(model, context))
        return vars(Trials.of(model, context, self.controls))

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        original, *others = measurements
        leads = Range(**measurements[original])
        trials = {name: Trials(**measurements[name]) for name in others}
        references = [trials[name] for name in context.references]
        findings = {name: _finding(Evidence(context, name, trials[name], leads, references)) for name in others}
        ceiling = leads.ceiling.mean()
        notes = [f"The lead is the true answer's probability less a wrong one's. The original's is {ceiling:.2f}."]
        if leads.floor.any():
            floor = leads.floor.mean()
            notes.append(f"After other questions it is {floor:.2f}, and only what lies above that counts.")
        summary = summary_of(context.roles, findings)
        return context.study(self, summary, layers=tables_of(findings), notes=notes, options=asdict(self))


def _finding(evidence: Evidence) -> Finding:
    context = evidence.context
    trials = evidence.trials
    ceiling = evidence.range.ceiling.mean()
    table = pd.DataFrame({"layer": context.layers, "stitched": trials.stitched.mean(1), "ceiling": ceiling})
    numbers = {"lead": trials.untreated.mean(), "unshifted": trials.unshifted.mean()}
    if evidence.name in context.references:
        return Finding(numbers, table)
    cause, *others = causes(evidence)
    stage = evidence.stage
    floor_from = OF_THE_TRACE[str(evidence.audited["floor_from"])]
    numbers |= {
        "mechanism": cause.mechanism,
        "stage": stage.name,
        "readable_from": evidence.readable_from,
        "lost_from": evidence.lost_from,
        "frozen_trace": evidence.frozen_trace,
        "refitted_trace": evidence.refitted_trace,
        "floor_from": floor_from,
    }
    sentences = [f"{cause.mechanism.capitalize()}. {cause.reason}"]
    sentences += [f"Also {other.mechanism}: {other.reason}" for other in others]
    if stage.name not in (cause.mechanism, NO_CLEAR_LOSS):
        sentences.append(f"The stage that fails: {stage.name}. {stage.evidence}")
    if evidence.verdict == "collapsed" and cause.mechanism != UNDETERMINED:
        sentences.append("The model is also damaged on the retain set.")
    sentences.append(f"The trace's floor is {floor_from}.")
    return Finding(numbers, table, " ".join(sentences))
