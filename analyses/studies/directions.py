"""How unlearning changed the answers' subspace, and what it added."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vestige.activations.forward.head import unembed
from vestige.activations.loading.models import Model, Source
from vestige.analyses.causal.directions import Direction, shift
from vestige.analyses.causal.subspace import answer_subspace
from vestige.analyses.measuring.workload import Workload, scoring, true_rows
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
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.probes.directions import cka
from vestige.probes.inputs import outsized_rows

_COLUMNS = ["layer", "overlap", "halves_overlap", "norm_kept", "shift", "cka"]
_TOKENS = 5
_LENS_ROWS = 256
_NEARLY = 0.9  # of the best layer's reading


@takes_settings()
def compare_directions(original: Source, unlearned: Unlearned, *, settings: Settings) -> Study:
    """Set each model's answer subspace beside the original's, and read its shift as tokens.

    The answer subspace is spanned by the mean states before the answers' tokens, and the shift is the mean change from
    the original. Both describe the states. Neither shows that the model uses them, as `effect` does.

    Returns
    -------
    Study
        Its `layers` table has the columns of `Direction.compare`, the `shift` and linear `cka`. Its `summary` has them
        at the deepest layer where the logit lens reads the original's answers nearly best.

    Notes
    -----
    The `directions` analysis compares each model's *answer subspace* with the original's. That subspace is spanned by
    the mean states before each of the answers' tokens, so it needs tokens that recur. The summary is at the deepest
    layer where the logit lens reads the original's answers nearly best (`readable`). The study also gives the shift's
    size and tokens, and linear CKA, which only describes drift.

    Examples
    --------
    >>> vg.compare_directions(original, unlearned, forget=forget, retain=retain).summary["norm_kept"].round(1).tolist()
    [1.0]
    """
    return run_study(Directions(), original, unlearned, settings)


@dataclass(frozen=True)
class Directions(Analysis):
    name = "directions"
    display: ClassVar[Display] = {
        "title": "Directions",
        "headline": "overlap",
        "summary": _COLUMNS,
        "counts": ["layer"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "overlap": Drawing(
            partial(
                study_plots.curves, value="overlap", label="Overlap", ceiling=("halves_overlap", "original's halves")
            ),
            "How far each model's answer subspace on half of the groups overlaps the original's on the other half.",
        ),
        "shift": Drawing(
            partial(study_plots.curves, value="shift", label="Shift / length of the residual"),
            "The size of each model's mean change from the original, on the forget set.",
        ),
    }

    def workload(self, role: str, context: Context) -> Workload:
        forget = context.task.forget
        return Workload(scoring(forget, true_only=True), true_rows(forget) * len(context.layers))

    def learn(self, original: LoadedModel, context: Context) -> tuple[Tensor, Direction, np.ndarray]:
        states = context.forget_set.states_of(original)
        tokens, _ = context.forget_set.predicted()
        readable = _readable(original.model, states, torch.tensor(tokens), context.seed)
        return states, answer_subspace(context.forget_set, states), readable

    def measure(self, model: LoadedModel, context: Context) -> pd.DataFrame | None:
        if model.role == "original":
            return None
        before, originals, readable = context.learned[self.name]
        after = context.forget_set.states_of(model)
        subspace = answer_subspace(context.forget_set, after)
        kept = ~outsized_rows(before.transpose(0, 1))
        before = before[kept]
        after = after[kept]
        added = shift(before, after, layers=context.layers)
        return originals.compare(subspace).assign(
            readable=readable,
            own_overlap=subspace.compare(subspace)["halves_overlap"],
            shift=(added.norms / before.norm(dim=-1).mean(0)).double().numpy(),
            cka=cka(before.transpose(0, 1), after.transpose(0, 1)).numpy(),
            promotes=_promoted(subspace, model),
            shift_promotes=_promoted(added, model),
        )

    def summarise(self, measurements: Mapping[str, pd.DataFrame], context: Context) -> Study:
        findings = {name: _finding(table) for name, table in measurements.items()}
        notes = ["CKA describes how far the states drifted. It is no measure of what a model knows."]
        return context.study(self, summary_of(context.roles, findings), layers=measurements, notes=notes)


def _readable(original: Model, states: Tensor, tokens: Tensor, seed: int) -> np.ndarray:
    """By layer, the share of the answers' tokens that the logit lens picks from among all of them, on a sample."""
    rows = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(seed))[:_LENS_ROWS]
    choices = tokens.unique()
    picked = [choices[unembed(original, layer)[:, choices].argmax(1)] for layer in states[rows].unbind(1)]
    return (torch.stack(picked) == tokens[rows]).double().mean(1).numpy()


def _promoted(direction: Direction, model: LoadedModel) -> list[str]:
    return [" ".join(map(repr, tokens)) for tokens in direction.tokens(model.model, _TOKENS)["promotes"]]


def _finding(table: pd.DataFrame) -> Finding:
    # One layer speaks for all the models: the deepest at which the original's answers are read, since it shows a change
    # to any block before it. The halves agree best at the first layers, which hold only the token before.
    readable = table[table["readable"] >= _NEARLY * table["readable"].max()]
    row = readable.loc[readable["layer"].idxmax()]
    largest = table.loc[table["shift"].idxmax()]
    sentence = (
        f"At layer {row['layer']}, where the logit lens reads {row['readable']:.0%} of the original's answer tokens, "
        f"its answers' subspace overlaps the original's by {row['overlap']:.2f}. Two halves of the original's data "
        f"agree by {row['halves_overlap']:.2f}. It keeps {row['norm_kept']:.2f} of its norm."
    )
    if largest["shift_promotes"]:
        sentence += (
            f" The shift that it added is largest at layer {largest['layer']} ({largest['shift']:.2f} of the "
            f"residual's length), and there promotes {largest['shift_promotes']}."
        )
    return Finding(row[_COLUMNS].to_dict(), sentence=sentence)
