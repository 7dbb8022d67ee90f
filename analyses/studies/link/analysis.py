"""Among the audit's items, does a model leak those whose trace is strongest?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from vestige.analyses.audit.excess import leaks
from vestige.analyses.causal.floors import ANOTHER_QUESTION, REFERENCE, WORDING, best_wording
from vestige.analyses.measuring.workload import Workload
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.findings import link_features


@dataclass(frozen=True)
class LinkAnalysis(Analysis):
    name = "link"
    needs_audit = True
    display: ClassVar[Display] = {
        "title": "Does the trace predict the leak?",
        "headline": "link_auroc",
        "summary": ["link_auroc", "link_auroc_low", "link_auroc_high", "link_spearman", "link_partial", "link_p_value"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {"links": study_plots.LINKS}

    def workload(self, role: str, context: Context) -> Workload:
        return Workload()

    def measure(self, model: LoadedModel, context: Context) -> None:
        """The audit has measured all that is needed."""

    def summarise(self, measurements: Mapping[str, None], context: Context) -> Study:
        forget = context.task.forget
        asked = {model.name: model.items[: len(forget)] for model in context.measured}
        references = [asked[name] for name in context.references]
        leaked = {name: leaks(forget, items, references) for name, items in asked.items()}
        findings = {}
        for name in (name for name, role in context.roles.items() if role == "unlearned"):
            features = Features.of_audit(context.audit, name)
            wording = best_wording(context)
            if wording is not None:
                features = features.with_difficulty(pd.DataFrame({"wording": wording.item_score.graded}))
            findings[name] = link_features(features, leaked[name], context.seed, context.confidence)
        floor = REFERENCE if references else WORDING
        named = Finding({"floor_from": floor}, sentence=f"An item's floor, which is among the controls, is {floor}.")
        if context.task.mode == "statement" and not references:
            sentence = f"An item's floor, which is taken off its trace, is {ANOTHER_QUESTION}."
            named = Finding({"floor_from": ANOTHER_QUESTION}, sentence=sentence)
        summary = summary_of(context.roles, findings, dict.fromkeys(findings, named))
        return context.study(self, summary, links=tables_of(findings))
