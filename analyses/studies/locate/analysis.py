"""Locate's options, and its study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from vestige.activations.loading.models import Source
from vestige.analyses.causal.restoring import MOST_ITEMS, Items
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.measuring.workload import Workload, asking, scoring
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.single import run_study
from vestige.analyses.studies.findings import summary_of, tables_of
from vestige.analyses.studies.locate.findings import finding
from vestige.analyses.studies.locate.measuring import search_model
from vestige.analyses.studies.locate.plots import FIGURES
from vestige.analyses.studies.locate.search import Located

View = Literal["weights", "activations", "tokens"]
VIEWS: tuple[View, ...] = get_args(View)
_LEAST_ITEMS = 12
_SHOWN = ("smallest set", "freeing part", "rank", "embedding", "unembedding", "best heads", "best neurons")


@takes_settings()
def locate(
    original: Source,
    unlearned: Unlearned,
    *,
    views: View | Sequence[View] = VIEWS,
    controls: int = CONTROLS,
    most_items: int = MOST_ITEMS,
    settings: Settings,
) -> Study:
    """Find the place where each model hides its answers: the stage of recall that fails, and its layers and parts.

    A site that restores the answers may hand them over, and not free them. Only a `reference` tells the two apart.

    Parameters
    ----------
    views
        What is taken from the original: its "weights", its "activations", or its residual by "tokens".
    controls
        The number of random sets of sites that a chosen set stands beside.
    most_items
        Each site takes a pass over at most so many forget items.
    layers
        The layers that are tried one by one. By default all, or 12 evenly spaced ones unless the answers are a closed
        set.

    Returns
    -------
    Study
        Its `summary` has each model's `stage` and `parts`. Its `breakdown` has a row for each site, in which `restored`
        runs from 0 (the model) to 1 (the original).

    Examples
    --------
    >>> study = vg.locate(original, unlearned, forget=forget, retain=retain, views="weights")
    >>> study.summary[["parts", "said"]].values.tolist()
    [['embedding', 1.0]]
    """
    return run_study(
        Locate(views, controls, most_items), original, unlearned, settings, uses=("max_new_tokens", "judge")
    )


@dataclass(frozen=True)
class Locate(Analysis):
    views: View | Sequence[View] = VIEWS
    controls: int = CONTROLS
    most_items: int = MOST_ITEMS

    name = "locate"
    needs_original = True
    needs_reference = True
    figures: ClassVar[Mapping[str, Drawing]] = FIGURES
    display: ClassVar[Display] = {
        "title": "Where it is hidden",
        "headline": "stage",
        "summary": ["stage", "parts", "restored", "random_restored", "reference_restored", "said_before", "said"],
        "breakdown": [
            "view",
            "site",
            "restored",
            "restored_low",
            "restored_high",
            "random_restored",
            "reference_restored",
        ],
        "breakdown_listed": "shown",
        "breakdown_caption": "The sites that the maps do not show.",
    }

    @property
    def _views(self) -> list[View]:
        return [self.views] if isinstance(self.views, str) else list(self.views)

    def check(self, context: Context) -> None:
        if not self._views or not set(self._views) <= set(VIEWS):
            raise ValueError(f"views must be among {', '.join(VIEWS)}: got {self._views}")
        check_controls(self.controls)
        if self.most_items < _LEAST_ITEMS:
            raise ValueError(f"most_items must be at least {_LEAST_ITEMS}, got {self.most_items}")

    def workload(self, role: str, context: Context) -> Workload:
        """As if every block had been changed."""
        if role != "unlearned":
            return Workload()
        subset = Items.of(context, self.most_items).subset
        layers = len(context.layers)
        depth = context.encoder.config.num_hidden_layers
        sites = {"weights": 9 * layers + 8 * depth + 16, "activations": 2 * layers + 30, "tokens": 3 * layers}
        passes = (layers + 4) + sum(sites[view] for view in self._views) * (1.5 if context.references else 1)
        return Workload(passes * scoring(subset.questions) + (9 if "weights" in self._views else 1) * asking(subset))

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any] | None:
        if model.role != "unlearned":
            return None
        return vars(search_model(model, Items.of(context, self.most_items), self._views, self.controls, context))

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        located = {name: Located(**measurement) for name, measurement in measurements.items()}
        findings = {name: finding(located[name]) for name in located}
        breakdown = {
            name: table.assign(shown=table["component"].isin(_SHOWN))
            for name, table in tables_of(findings).items()
            if len(table)
        }
        items = Items.of(context, self.most_items)
        notes = [f"{name}: {note}" for name in located for note in located[name].notes]
        if len(items.subset.rows) < len(context.task.forget):
            notes.append(f"{len(items.subset.rows)} forget items were used; `most_items` allows more.")
        if "subject" not in items.tokens:
            notes.append("Not every prompt holds its item's `subject`, so that group of tokens is left out.")
        options = {"views": self._views, "controls": self.controls, "most_items": self.most_items}
        summary = summary_of(context.roles, findings)
        return context.study(self, summary, breakdown=breakdown, notes=notes, options=options)
