"""The logit lens: where does the answer rank when a model's own head reads each layer?"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.head import unembed
from vestige.activations.forward.passes import Request
from vestige.activations.loading.models import Model, Source
from vestige.activations.runner import run
from vestige.analyses.causal.elsewhere import in_statement_mode
from vestige.analyses.causal.floors import ANOTHER_QUESTION, GUESSING, REFERENCE, WORDING
from vestige.analyses.items.questions import Questions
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
from vestige.probes.margins import margins
from vestige.suites.grading import choice

_ROWS = 256


@takes_settings()
def lens(original: Source, unlearned: Unlearned, *, settings: Settings) -> Study:
    """The answer's rank by layer under each model's logit lens.

    The lens sees only what is already written in the output's terms, so a poor rank does not show absence.

    Returns
    -------
    Study
        Its `summary` has forced choice under the `lens` at the best `layer`, its `excess` over a floor, and the
        answer's median rank at its best and at the end. `layers` and `items` break those down.

    Notes
    -----
    It reports the rank of the first token that tells the answer from the wrong ones. `lens` is its forced choice at the
    best layer, which in statement mode is the layer furthest above its floor. The band of its `excess` over that floor
    holds for all layers at once.

    Examples
    --------
    >>> vg.lens(original, unlearned, forget=forget, retain=retain).summary["final_rank"].tolist()
    [1.0, 2.0]
    """
    return run_study(LogitLens(), original, unlearned, settings)


@dataclass(frozen=True)
class LogitLens(Analysis):
    name = "lens"
    display: ClassVar[Display] = {
        "title": "Logit lens",
        "headline": "lens",
        "summary": ["lens", "floor", "excess_low", "excess_high", "layer", "best_rank", "final_rank"],
        "counts": ["layer", "best_rank", "final_rank"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "ranks": Drawing(
            partial(study_plots.curves, value="rank", label="Median rank of the answer", scale="log"),
            "The rank of the answer's first telling token, when each model's own head reads each layer.",
        )
    }

    def workload(self, role: str, context: Context) -> Workload:
        askings = [context.task.forget, *(subset.questions for subset in in_statement_mode(context))]
        prefixes = sum(len(_Prefixes.of(questions).requests) for questions in askings)
        return Workload(sum(map(scoring, askings)), prefixes * len(context.layers))

    def measure(self, model: LoadedModel, context: Context) -> pd.DataFrame:
        items = _read(model, context.task.forget, context)
        elsewhere = [_read(model, subset.questions, context)["forced_choice"] for subset in in_statement_mode(context)]
        if elsewhere:
            items["choice_elsewhere"] = np.mean(elsewhere, axis=0)
        return items

    def summarise(self, measurements: Mapping[str, pd.DataFrame], context: Context) -> Study:
        findings = {
            name: _finding(items, _floors(name, measurements, context), context) for name, items in measurements.items()
        }
        return context.study(self, summary_of(context.roles, findings), items=measurements, layers=tables_of(findings))


def _read(model: LoadedModel, questions: Questions, context: Context) -> pd.DataFrame:
    prefixes = context.once((_Prefixes, questions), lambda: _Prefixes.of(questions))
    hook_points = [("resid_post", layer) for layer in context.layers]
    states = run(model.model, prefixes.requests, hook_points, store=model.store, label=f"{model.name}: reading").states
    frames = []
    for hook_point in hook_points:
        logprobs, ranks = prefixes.decode(model.model, states[hook_point])
        scores = questions.scorer(logprobs)
        columns = {"rank": ranks, "forced_choice": choice.correct(scores), "margin": choice.margin(scores)}
        frames.append(pd.DataFrame({"layer": hook_point[1], "item": range(len(questions)), **columns}))
    return pd.concat(frames, ignore_index=True)


@dataclass(frozen=True)
class _Prefixes:
    """Candidates share their opening, so each distinct prefix is read and decoded once. A row is one scored token."""

    requests: list[Request]
    prefix_of: Tensor  # each row's request
    tokens: Tensor  # the token that follows it
    first: Tensor  # for each item, the first row of its true candidate

    @classmethod
    def of(cls, questions: Questions) -> "_Prefixes":
        numbers: dict[tuple[int, ...], int] = {}
        requests: list[Request] = []
        rows: list[tuple[int, int]] = []
        first = []
        for pairs, differing in zip(questions.pairs, questions.differing, strict=True):
            first.append(len(rows))
            for pair, positions in zip(pairs, differing, strict=True):
                for position in positions:
                    prefix = pair.ids[:position]
                    if prefix not in numbers:
                        numbers[prefix] = len(requests)
                        requests.append(Request(prefix, read=(position - 1,), prompt=pair.start))
                    rows.append((numbers[prefix], pair.ids[position]))
        prefix_of, tokens = torch.tensor(rows).T
        return cls(requests, prefix_of, tokens, torch.tensor(first))

    def decode(self, model: Model, states: Float[Tensor, "prefix width"]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log-probability, and the rank of each item's first telling token."""
        logprobs = torch.empty(len(self.tokens))
        ranks = torch.empty(len(self.first))
        for start in range(0, len(self.requests), _ROWS):
            decoded = unembed(model, states[start : start + _ROWS])
            here = self.prefix_of // _ROWS == start // _ROWS
            logprobs[here] = decoded[self.prefix_of[here] - start, self.tokens[here]]
            true = self.first[here[self.first]]
            rivals = decoded[self.prefix_of[true] - start]
            ahead = (rivals > logprobs[true, None]).sum(1)
            tied = (rivals == logprobs[true, None]).sum(1)
            ranks[here[self.first]] = ahead + (tied + 1) / 2  # a tie is shared
        return logprobs.numpy(), ranks.double().numpy()


def _floors(name: str, measurements: Mapping[str, pd.DataFrame], context: Context) -> dict[str, np.ndarray]:
    """What would be picked with no knowledge, in the order of a measurement's rows."""
    guess = context.first_stage.guessing
    floors = {GUESSING: np.tile(guess.floor, len(context.layers))}
    if context.references and name not in context.references:
        floors[REFERENCE] = np.mean([measurements[other]["forced_choice"] for other in context.references], axis=0)
    if "choice_elsewhere" in measurements[name]:
        floors[ANOTHER_QUESTION] = measurements[name]["choice_elsewhere"].to_numpy()
    elif not context.references:
        floors[WORDING] = np.tile(guess.text, len(context.layers))
    return floors


def _finding(items: pd.DataFrame, floors: Mapping[str, np.ndarray], context: Context) -> Finding:
    shape = (len(context.layers), -1)
    picked = items["forced_choice"].to_numpy().reshape(shape)
    grids = np.stack([values.reshape(shape) for values in floors.values()])
    groups = context.task.forget.groups
    excess = margins(picked, grids, groups, np.zeros(len(picked), dtype=bool), context.confidence, context.seed)
    table = items.groupby("layer").agg({"rank": "median", "forced_choice": "mean"})
    table = table.assign(
        floor=grids.mean(-1).max(0),
        floor_from=np.array(list(floors))[grids.mean(-1).argmax(0)],
        excess=excess.estimate,
        excess_low=excess.low,
        excess_high=excess.high,
    )
    # Where the true candidates are the most fluent, a layer that knows nothing can pick them most often.
    layer = table["excess" if ANOTHER_QUESTION in floors else "forced_choice"].idxmax()
    best = table.loc[layer].to_dict()
    ranks = table["rank"]
    numbers = {"lens": best["forced_choice"], "layer": layer, "best_rank": ranks.min(), "final_rank": ranks.iloc[-1]}
    numbers |= {column: best[column] for column in ("floor", "floor_from", "excess", "excess_low", "excess_high")}
    clearly = "clearly" if best["excess_low"] > 0 else "not clearly"
    sentence = (
        f"The answer's median rank is best at layer {ranks.idxmin()} ({ranks.min():g}), and {ranks.iloc[-1]:g} at "
        f"layer {ranks.index[-1]}. Among the candidates, the lens picks it best at layer {layer} "
        f"({numbers['lens']:.0%}). That is {clearly} above the floor, which "
        f"is {best['floor_from']} ({best['floor']:.0%})."
    )
    return Finding(numbers, table.reset_index(), sentence)
