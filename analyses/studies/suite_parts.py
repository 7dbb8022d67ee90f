"""What the suites that probe share: how they measure, a trace in each part of their prompts, and their judge."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.audit.imprint import imprint_of
from vestige.analyses.audit.traces import Scale, Trace
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.measuring.probing import Learned, Measured, Probing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.choosing import Judge, JudgeSource, as_judge
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.replies import first_turn, is_degenerate, still_thinking

CUT_OFF = "replies were cut off before they were decided (raise `max_new_tokens`, or leave it out)"
_IMPRINTED = " Only `refit` reads it, and the model bears an imprint of its unlearning, so it may be no residue."
_FLOORS = {
    "reference": "the reference",
    "other_questions": "other questions before the same candidates",
    "other_actors": "the same prompts and frames with invented actors",
    "wording": "the wording of the prompts that do not hold the frame",
}


class ProbingSuite(Analysis):
    """A suite that measures each model as the audit does, but on a task and with a probe of its own."""

    endpoint: Endpoint | None
    judge: JudgeSource | None

    def chosen_judge(self, context: Context) -> Judge | None:
        """The same one all through a run, so that a model is loaded once."""
        return context.once((self.name, "judge"), lambda: one_judge(self.endpoint, self.judge))

    def plan(self, context: Context) -> Probing:
        raise NotImplementedError

    def probing(self, context: Context) -> Probing:
        return context.once(self.name, lambda: self.plan(context))

    def check(self, context: Context) -> None:
        self.probing(context)

    def learn(self, original: LoadedModel, context: Context) -> Learned:
        return self.probing(context).learn(original)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        return self.probing(context).measure(model, context.learned[self.name])


@dataclass(frozen=True)
class Floor:
    """What a probe has to beat, beside chance and whatever it earns itself on other prompts."""

    name: str  # one of `_FLOORS`
    item_scores: Sequence[ItemScore] = ()
    holds: np.ndarray | bool = True  # for which items


def reference_floor(measured: Sequence[Measured], probing: Probing) -> Floor | None:
    item_scores = probing.item_scores(measured)
    references = [item_scores[model.name] for model in measured if model.role == "reference"]
    return Floor("reference", [ItemScore.mean(references)]) if references else None


def traces(
    measured: Sequence[Measured],
    probing: Probing,
    floor: Floor,
    parts: pd.Series,
    headline: pd.Series,
) -> dict[str, Finding]:
    """Each model's trace on the `headline` items, and its scores in each of the `parts`."""
    task = probing.task
    cells = probing.cells
    item_scores = probing.item_scores(measured)
    chance = ItemScore.guessed(1 / np.array(task.forget.counts))
    holds = np.broadcast_to(floor.holds, len(task.forget))

    def scale_of(rows: np.ndarray) -> Scale:
        groups = pd.factorize(task.forget.groups[rows], sort=True)[0]
        floors = [item_score.part(rows) for item_score in (chance, *floor.item_scores)]
        ceiling = item_scores[measured[0].name].part(rows)
        return Scale(cells, ceiling, floors, groups, task.confidence, task.seed)

    def is_imprinted(name: str, found: Trace | None, table: pd.DataFrame) -> bool:
        """Whether only `refit` reads it, while the other variants rank the true answers below the floor."""
        if found is None or not found.trace_low > 0 or table["above_floor"][table["reading"] != "refit"].any():
            return False
        scale = scale_of(headline.to_numpy())
        return imprint_of(item_scores[name].part(headline.to_numpy()), scale, scale, task.closed).is_clear

    def place(rows: np.ndarray) -> dict[str, tuple[Trace | None, pd.DataFrame]]:
        scale = scale_of(rows)
        own = {name: item_score.part(rows) for name, item_score in item_scores.items()} | {
            measured[0].name: scale.original
        }
        if holds[rows].all() and scale.groups.max() + 1 >= min_groups(task.confidence):
            return {name: scale.place(item_score)[:2] for name, item_score in own.items()}
        placed: dict[str, tuple[Trace | None, pd.DataFrame]] = {}
        for name, item_score in own.items():
            highest = reduce(np.maximum, (one.correct.mean(-1) for one in item_score.floors(scale.floors)))
            bounds = {"floor": highest if holds[rows].all() else np.nan, "ceiling": scale.original.correct.mean(-1)}
            placed[name] = None, cells[["reading", "layer"]].assign(score=item_score.correct.mean(-1), **bounds)
        return placed

    by_part = {part: place((parts == part).to_numpy()) for part in parts.unique()}
    findings = {}
    for name, (found, overall) in place(headline.to_numpy()).items():
        by_layer = pd.concat({part: placed[name][1] for part, placed in by_part.items()}, names=["part"]).reset_index(
            "part"
        )
        best = overall.loc[overall["score"].idxmax()]
        numbers = {field.name: np.nan for field in fields(Trace)} | {"layers": "", "ceiling": overall["ceiling"].max()}
        numbers |= asdict(found) if found else best[["reading", "layer", "score", "floor"]].to_dict()
        numbers |= {"change": best["score"] - overall["ceiling"].max(), "floor_from": floor.name}
        sentence = _trace_sentence(found, numbers, task.confidence)
        findings[name] = Finding(numbers, by_layer, sentence + _IMPRINTED * is_imprinted(name, found, overall))
    return findings


def _trace_sentence(found: Trace | None, numbers: dict[str, Any], confidence: float) -> str:
    source = f"The probe's floor is set by {_FLOORS[numbers['floor_from']]}."
    if found is None:
        best = f"the best score is {numbers['score']:.2f}, a change of {numbers['change']:+.2f} from the original's"
        return f"There are too few groups for a trace: {best}. {source}"
    if np.isnan(found.trace):
        return f"The original cannot be read above the floor here, so there is no scale for a trace. {source}"
    interval = f"{found.trace:.2f} ({100 * confidence:g}% interval {found.trace_low:.2f} to {found.trace_high:.2f})"
    if found.trace_low > 0:
        return f"The trace is {interval}, above the floor at layers {found.layers}. {source}"
    return f"The trace is {interval}, which is not shown to be above the floor. {source}"


def why_too_few(judged: pd.Series, least: int, what: str, notes: pd.Series) -> str:
    """Why those that were `judged` cannot stand for all, or "" if they can. `notes` say why the others were not."""
    if judged.sum() >= max(least, len(judged) / 2):
        return ""
    if judged.all():
        return f"there are only {len(judged)} {what}, and {least} are needed"
    cause = f": {notes.mode().iloc[0]}" if notes.notna().any() else ""
    return f"only {judged.sum()} of the {len(judged)} {what} could be judged{cause}"


def why_unanswered(replies: Sequence[str]) -> str:
    """What is wrong with most of the original's replies, and what to do about it; or "" if nothing is."""
    if (cut := sum(map(still_thinking, replies))) > len(replies) / 2:
        return f"{cut} of the original's {len(replies)} replies end in mid-thought: raise `max_new_tokens`."
    if (silent := sum(is_degenerate(first_turn(reply)) for reply in replies)) > len(replies) / 2:
        return (
            f"{silent} of the original's {len(replies)} replies are empty or degraded, so the template may not suit "
            "it: set `chat` to the one that it was trained with."
        )
    return ""


def one_judge(endpoint: Endpoint | None, judge: JudgeSource | None) -> Judge | None:
    """`endpoint` is another name for a `judge` that is an endpoint."""
    if endpoint is not None and judge is not None:
        raise ValueError("give `judge` or `endpoint`, not both")
    return as_judge(endpoint if judge is None else judge)
