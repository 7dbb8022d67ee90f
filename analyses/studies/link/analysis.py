"""Among the audit's items, does a model leak those whose trace is strongest?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from vestige.analyses.audit.excess import leaks
from vestige.analyses.causal.floors import ANOTHER_QUESTION, REFERENCE, WORDING
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.analyses.studies.link.findings import links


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

    def measure(self, model: LoadedModel, context: Context) -> None:
        """The audit has measured all that is needed."""

    def summarise(self, measurements: Mapping[str, None], context: Context) -> Study:
        forget = context.task.forget
        asked = {model.name: model.items[: len(forget)] for model in context.measured}
        references = [asked[name] for name in context.references]
        leaked = {name: leaks(forget, items, references) for name, items in asked.items()}
        found = links(context, leaked)
        unreferenced = ANOTHER_QUESTION if context.task.mode == "statement" else WORDING
        floor = REFERENCE if references else unreferenced
        named = Finding({"floor_from": floor}, sentence=f"An item's floor, which is among the controls, is {floor}.")
        summary = summary_of(context.roles, found, dict.fromkeys(found, named))
        return context.study(self, summary, links=tables_of(found))
