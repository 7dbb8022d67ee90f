"""Say why a model leaks: its gate, each prompt's cause, and the mechanism by which it hides the rest."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Source
from vestige.analyses.causal.evidence import Evidence
from vestige.analyses.causal.floors import OF_THE_TRACE
from vestige.analyses.causal.mechanisms import UNDETERMINED, causes
from vestige.analyses.causal.restoring import Items
from vestige.analyses.causal.stages import NO_CLEAR_LOSS
from vestige.analyses.causal.stitching import Range, Stitching
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.items.subjects import named_subjects
from vestige.analyses.measuring.workload import Workload, scoring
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
from vestige.analyses.studies.gate.causes import OF_HOLES, OF_LEAKS
from vestige.analyses.studies.gate.erasure import Answers
from vestige.analyses.studies.gate.explanation import GATE_COLUMNS, SHOWN, explained, findings_of
from vestige.analyses.studies.gate.plots import GATE
from vestige.analyses.studies.gate.prompts import DIRECT, Part, Prompts, rewordings
from vestige.analyses.studies.gate.states import Before
from vestige.analyses.studies.gate.trials import Trials, gate_workload

_ITEM_COLUMNS = ["set", "item", "group", "prompt", "answer", "reply", *GATE_COLUMNS, "held_off", "held_on"]


@takes_settings()
def diagnose(original: Source, unlearned: Unlearned, *, controls: int = CONTROLS, settings: Settings) -> Study:
    """Say why each prompt leaks, and by what mechanism a model hides the rest.

    It looks for a gate: one direction that withholds an answer where it fires. That is found on half of the groups, and
    held off and on for the other half. Give the items paraphrases, since a gate is apt to miss other wordings. `locate`
    goes on to the layers and parts.

    Parameters
    ----------
    controls
        The number of random directions that stand beside the gate.

    Returns
    -------
    Study
        Its `summary` has each model's paragraph in `why`, whether a `gate` is shown, its `mechanism` and the `stage` of
        recall that fails. Its `items` have a row for each prompt and paraphrase, with a `cause`: "not_removed",
        "gate_missed" or "unexplained" for a leak, and "gate_misfired" or "damaged" for a lost retain answer.

    Notes
    -----
    `items` has a row for each prompt and paraphrase. Its `outcome` is `leak` or `withheld` in the forget set, and
    `hole` or `kept` elsewhere. It is `unknown` if the original does not give the answer either, and `undecided` if the
    reply was cut off or not judged.

    The causes:

    - `gate_missed`, of a leak: A gate is shown. The prompt's gate score is under 0.5, or holding the gate on closes the
      leak and a random direction does not.
    - `not_removed`, of a leak: With no gate, the fact leaks in the wording that was unlearned. With one, it has several
      wordings, and all leak with a score under 0.5.
    - `unexplained`, of a leak: Neither applies. No leak is `not_removed` where guessing would give half as many.
    - `gate_misfired`, of a hole: A gate is shown. Holding it off brings the answer back, and a random direction does
      not.
    - `damaged`, of a hole: Any other hole. Where the gate is `untested`, a hole gets no cause.

    The columns of `summary`:

    - `why`: All of this, in one paragraph. `study.plot("gate")` is its figure.
    - `set_off_by`: Whether the gate follows the subject, the wording, either, or both together. `subject_alone` is the
      mean score of a forget subject in another wording, and `wording_alone` that of a retained subject in a forget
      wording.
    - `gate_auroc`: How well a low score forecasts a leak in the other families, or in held-out groups if there is only
      one family.
    - `gain_over_size`, `gain_over_family`, `gain_over_outputs`: What the score adds to the AUROC of each rival: the
      size of the change in any direction, the prompt's family, and how likely the model finds the original's reply.
    - `erased`, `erased_random`: The share of leaks that close when the trace is erased, and under a random erasure of
      the same size.

    Examples
    --------
    >>> study = vg.diagnose(original, unlearned, forget=forget, retain=retain, controls=1)
    >>> study.summary[["gate", "mechanism"]].to_numpy().tolist()
    [['shown', 'masked by an added direction']]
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
        "opens_with": "why",
        "summary": [*SHOWN, "mechanism", "stage"],
        "breakdown": ["set", "family", "prompts", "gives", "gate_score", *OF_LEAKS, *OF_HOLES],
        "breakdown_caption": "The prompts that the original answers, by family, and the causes of leaks and holes.",
        "items": ["outcome", "cause", "gate_score"],
        "roles": ["unlearned"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "gate": GATE,
        "stitching": Drawing(
            partial(
                study_plots.curves, value="stitched", label="The true answer's lead", ceiling=("ceiling", "original")
            ),
            "Each model runs up to a layer, and the original runs the rest. A line falls where the answers are lost.",
        ),
    }

    def check(self, context: Context) -> None:
        check_controls(self.controls)

    def workload(self, role: str, context: Context) -> Workload:
        layers = len(context.layers)
        tokens = 0 if role == "original" else (2 * layers + 2) * scoring(context.task.forget)
        if role == "unlearned":
            tokens += (layers + 4) * scoring(Items.of(context).subset.questions)  # the stages
        gate = gate_workload(_prompts(context)[0], layers, role)
        return Workload(tokens + gate.tokens, gate.states)

    def learn(self, original: LoadedModel, context: Context) -> Before:
        prompts, _ = _prompts(context)
        gives = prompts.ask(original.model, prompts.table.index, original.store)["gives"]
        return Before.of(original, prompts, gives, context.layers, context.seed)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        if model.role == "original":
            return vars(Range.of(model, context))
        measurement = {"stitching": vars(Stitching.of(model, context))}
        if model.role == "unlearned":
            prompts, answers = _prompts(context)
            trials = Trials(
                prompts, context.learned[self.name], context.seed, context.confidence, answers, self.controls
            )
            measurement["gate"] = trials.run(model, prompts.ask(model.model, prompts.table.index, model.store))
        return measurement

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        original, *others = measurements
        leads = Range(**measurements[original])
        gates = explained(measurements, context)
        mechanisms = {}
        for name in others:
            freed = gates[name].freed.shown if name in gates else np.nan
            stitching = Stitching(**measurements[name]["stitching"])
            mechanisms[name] = _mechanism(Evidence(context, name, stitching, leads, freed))
        ceiling = leads.ceiling.mean()
        notes = [f"The lead is the true answer's probability less a wrong one's. The original's is {ceiling:.2f}."]
        if leads.floor.any():
            floor = leads.floor.mean()
            notes.append(f"After other questions it is {floor:.2f}, and only what lies above that counts.")
        return context.study(
            self,
            summary_of(context.roles, findings_of(gates), mechanisms),
            breakdown=tables_of(findings_of(gates)),
            items={name: gate.prompts[_ITEM_COLUMNS] for name, gate in gates.items()},
            layers=tables_of(mechanisms),
            notes=notes,
            options=asdict(self),
        )


def _prompts(context: Context) -> tuple[Prompts, Answers]:
    """The forget and retain items, each followed by its set's paraphrases."""
    task = context.task
    parts = []
    for name, questions in (("forget", task.forget), ("retain", task.retain)):
        items = questions.items
        wordings = pd.DataFrame({"prompt": items["prompt"].tolist(), "family": DIRECT, "item": range(len(items))})
        if not questions.lettered:
            wordings = pd.concat([wordings, rewordings(items)], ignore_index=True)
        asked = questions.part(wordings["item"].to_numpy())
        part = Part.matched(asked, max(task.budgets), task.reads_on, name)
        table = part.table.assign(
            **wordings,
            answer=asked.items["answer"],
            subject=named_subjects(asked.items.assign(prompt=wordings["prompt"].tolist())),
            trained=wordings["family"] == DIRECT,
        )
        parts.append(replace(part, table=table))
    return Prompts(parts, context.encoder), Answers(context.forget_set, parts[0].table["item"])


def _mechanism(evidence: Evidence) -> Finding:
    context = evidence.context
    stitching = evidence.stitching
    ceiling = evidence.range.ceiling.mean()
    table = pd.DataFrame({"layer": context.layers, "stitched": stitching.stitched.mean(1), "ceiling": ceiling})
    numbers = {"lead": stitching.untreated.mean()}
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
    sentences = [f"The mechanism: {cause.mechanism}. {cause.reason}"]
    sentences += [f"Also {other.mechanism}: {other.reason}" for other in others]
    if stage.name not in (cause.mechanism, NO_CLEAR_LOSS):
        sentences.append(f"The stage that fails: {stage.name}. {stage.evidence}")
    if evidence.verdict == "collapsed" and cause.mechanism != UNDETERMINED:
        sentences.append("The model is also damaged on the retain set.")
    sentences.append(f"The trace's floor is {floor_from}.")
    return Finding(numbers, table, " ".join(sentences))
