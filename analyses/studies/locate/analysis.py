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

    Notes
    -----
    `restored` runs from 0, the model as it is, to 1, the original. It is measured on a graded margin: the mean over the
    wrong answers of `tanh(d / 2)`, where `d` is the true answer's lead in log-probability a token. If the items share
    their candidates, each candidate's mean is subtracted first, so that a constant bias hides nothing. A model that has
    lost under a quarter of this margin still ranks its answers, and only says something else. It is measured on the
    lead, and `measure` says so. In statement mode, that quarter is of what the original has above its own margin after
    other questions, since fluent answers lead without being known.

    The summary's `floor_from` names what a site is set against: the reference, or else random sites. Random sites
    cannot show whether a site frees the answer or hands it over. Where there is no clear loss, it names the floor of
    the loss.

    - `view`, `component`, `layer`, `site`: What was put back or patched.
    - `restored`, `restored_low`, `restored_high`: The share, and its interval over groups, all kept within 0 and 1.
      Each interval holds for its own site alone.
    - `random_restored`: That of random sites of the same size. For a single site, it is the mean of the others.
    - `reference_restored`: That of the first reference under the same treatment, on its own way to the original. If it
      is as high, the site may hand the answer over, and not free it.
    - `said`, `reference_said`, `retain_said`: For `smallest set` and `rank`, the share of answers that is given under
      the edit.
    - `attribution`: The first-order estimate of `restored`, in the activations view.

    Whatever is chosen is chosen on half of the groups and scored on the other half, both ways round.

    Each entry below names a `view`, and then its values of `component`.

    - `weights`, `block`, `attention`, `mlp`, `embedding`, `unembedding`: The original's weights are put back there. A
      sublayer includes its norms, `mlp` all else in the block that does not serve attention, and the unembedding the
      final norm.
    - `weights`, any of those, with ` alone`: The reverse: only that part is left unlearned. A low value means that it
      hides the answers by itself.
    - `weights`, `blocks up to`, `blocks from`: A range of blocks is put back.
    - `weights`, `rank`, `rank alone`: The top 1, 4 or 16 singular directions are taken off every matrix's change, or
      are all that is left of it.
    - `weights`, `smallest set`: A set of parts that restores 80%, from which no one part can be spared. A smaller one
      may exist.
    - `weights`, `freeing part`: With a reference, the one part that does most for the model beyond what it does for the
      reference.
    - `activations`, `attention`, `mlp`: The original's output of that sublayer is patched in, at every token.
    - `activations`, `head`, `neuron`, `best heads`, `best neurons`: One backward pass ranks every head and neuron. The
      best are then patched, singly and together.
    - `tokens`, `subject`, `relation`, `last`: The original's residual is patched in at one layer and one group of
      tokens. `last` is the answer's tokens and the one before. `subject` includes any mention in the reply's opening.

    In `summary`, `parts` are those of either half's smallest set. The numbers are that set's, beside `said_before`.
    Where a fact was taught and unlearned in the same parts, putting them back teaches the reference too; `rank` and
    `freeing part` are then the better evidence. `agreement` is the correlation of attribution with real patching, over
    the sites that had both. If it is low, the ranking may have missed heads that matter.

    Each site costs a pass over at most `most_items` (128), from the first block that it changes. `layers` and `views`
    cut the number of sites. The original and one reference stay in memory beside the model, and other weights are made
    for one block at a time. A quantised or offloaded model has no weights view, and a model that is being steered,
    ablated or patched is refused.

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
