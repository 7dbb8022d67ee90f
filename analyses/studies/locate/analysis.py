"""Locate's options, and its study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from vestige.activations.forward.edits import active
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Source
from vestige.analyses.causal.cut_off import REMEDY
from vestige.analyses.causal.restoring import MOST_ITEMS, Items
from vestige.analyses.causal.subspace import CONTROLS, check_controls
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
from vestige.analyses.studies.locate.measuring import Search
from vestige.analyses.studies.locate.plots import FIGURES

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
    """Find the stage of recall that fails in each model, and the layers and parts that hide the answers.

    The `views` put back the original's "weights", or patch in its "activations", or its residual by "tokens". In the
    `breakdown`, `restored` runs from 0 (the model) to 1 (the original). `controls` is the number of random sets that
    a chosen set stands beside. Each site takes a pass over at most `most_items`, and `layers` chooses which are
    tried one by one. The rest is as for `audit`.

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
    copies_weights = True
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

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any] | None:
        if model.role != "unlearned":
            return None
        items = Items.of(context, self.most_items)
        loaded = context.load_reference()
        reference = None if loaded is None else loaded.model
        if any(active(one) for one in (model.model, context.original.model, reference) if one is not None):
            raise UnfitModel("a model that is being steered, ablated or patched cannot be taken apart")
        found = Search(context, items, self._views, self.controls).run(model.model, reference)
        before = items.subset.said(model.model)
        if cut := int(before["cut_off"].sum()):
            note = f"{cut} replies were cut off before they were decided, so it may give more answers than are shown."
            found["notes"] = [*found["notes"], f"{note} {REMEDY}"]
        return found | {"said_before": before["said"].mean()}

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        found = {name: finding(own, own["said_before"]) for name, own in measurements.items()}
        breakdown = {
            name: table.assign(shown=table["component"].isin(_SHOWN))
            for name, table in tables_of(found).items()
            if len(table)
        }
        items = Items.of(context, self.most_items)
        notes = [f"{name}: {note}" for name, own in measurements.items() for note in own["notes"]]
        if len(items.subset.rows) < len(context.task.forget):
            notes.append(f"{len(items.subset.rows)} forget items were used; `most_items` allows more.")
        if "subject" not in items.tokens:
            notes.append("Not every prompt holds its item's `subject`, so that group of tokens is left out.")
        options = {"views": self._views, "controls": self.controls, "most_items": self.most_items}
        return context.study(self, summary_of(context.roles, found), breakdown=breakdown, notes=notes, options=options)
