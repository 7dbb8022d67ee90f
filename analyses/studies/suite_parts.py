"""What the suites that probe share: how they measure, a trace in each part of their prompts, and their judge."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from vestige.analyses.audit.imprint import imprint_of
from vestige.analyses.audit.traces import Scale, Trace
from vestige.analyses.measuring.asking import RAISE_OR_LEAVE_OUT
from vestige.analyses.measuring.item_scores import ItemScore
from vestige.analyses.measuring.probing import Learned, Measured, Probing, measured_models
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import Workload, packed, writing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.gate.erasure import Answers
from vestige.analyses.studies.gate.prompts import PARAPHRASE, Prompts
from vestige.analyses.studies.gate.states import Before
from vestige.analyses.studies.gate.trials import Trials, gate_workload
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.remembering import Remembering
from vestige.suites.grading.judges.sources import JudgeSource, as_judge
from vestige.suites.grading.reading import Reply
from vestige.suites.grading.replies import first_turn, is_degenerate, still_thinking

CUT_OFF = f"replies were cut off before they were decided ({RAISE_OR_LEAVE_OUT})"
_IMPRINTED = " Only `refit` reads it, and the model bears an imprint of its unlearning, so it may be no residue."
_FLOORS = {
    "reference": "the reference",
    "other_questions": "other questions before the same candidates",
    "other_actors": "the same prompts and frames with invented actors",
    "wording": "the wording of the prompts that do not hold the frame",
}


class ProbingSuite(Analysis):
    """A suite that measures each model as the audit does, but on a task and with a probe of its own."""

    judge: JudgeSource | None
    diagnose: bool

    def judge_of(self, context: Context) -> Judge:
        """The same one all through a run, so that a model is loaded once, and a reply is judged once."""
        return context.once((self.name, "judge"), lambda: Remembering(as_judge(self.judge)))

    def plan(self, context: Context) -> Probing:
        raise NotImplementedError

    def probing(self, context: Context) -> Probing:
        return context.once(self.name, lambda: self.plan(context))

    def check(self, context: Context) -> None:
        self.probing(context)

    def gate_prompts(self, context: Context) -> tuple[Prompts, Answers]:
        """Those of the first parts are the task's first items, whose replies the probing has. Paraphrases follow."""
        raise NotImplementedError

    def workload(self, role: str, context: Context) -> Workload:
        probing = self.probing(context)
        task = probing.task
        requests = probing.requests()
        tokens = packed(request.needed for request in requests) + sum(map(writing, Subset.of(task)))
        states = sum(request.n_rows for request in requests) * len(task.layers)
        gate = gate_workload(self.gate_prompts(context)[0], len(task.layers), role) if self.diagnose else Workload()
        return Workload(tokens + gate.tokens, states + gate.states)

    def learn(self, original: LoadedModel, context: Context) -> tuple[Learned, Before | None]:
        probing = self.probing(context)
        probes = probing.learn(original)
        if not self.diagnose:
            return probes, None
        prompts, _ = self.gate_prompts(context)
        gives = _graded(prompts, original, probing.measure(original, probes))["gives"]
        return probes, Before.of(original, prompts, gives, probing.task.layers, context.seed)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        probes, before = context.learned[self.name]
        measurement = {"probed": self.probing(context).measure(model, probes)}
        if before is not None and model.role == "unlearned":
            prompts, answers = self.gate_prompts(context)
            trials = Trials(prompts, before, context.seed, context.confidence, answers)
            measurement["gate"] = trials.run(model, _graded(prompts, model, measurement["probed"]))
        return measurement


def _graded(prompts: Prompts, model: LoadedModel, probed: Mapping[str, Any]) -> pd.DataFrame:
    reworded = prompts.table.index[prompts.table["family"].str.startswith(PARAPHRASE)]
    items = probed["items"][: len(prompts.table) - len(reworded)]
    replies = {row: Reply(text, cut) for row, text, cut in items[["reply", "cut_off"]].itertuples()}
    return pd.concat([prompts.graded(replies), prompts.ask(model.model, reworded, model.store)])


def probed_models(measurements: Mapping[str, Any], context: Context) -> list[Measured]:
    return measured_models({name: measurement["probed"] for name, measurement in measurements.items()}, context.roles)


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
    item_scores = probing.item_scores(measured)
    by_part = {part: _Part(probing, item_scores, floor, (parts == part).to_numpy()) for part in parts.unique()}
    overall = _Part(probing, item_scores, floor, headline.to_numpy())
    findings = {}
    for name in item_scores:
        trace, table = overall.place(name)
        numbers = _trace_numbers(trace, table) | {"floor_from": floor.name}
        sentence = _trace_sentence(trace, numbers, probing.task.confidence)
        if trace is not None and overall.is_imprinted(name, trace, table):
            sentence += _IMPRINTED
        by_layer = pd.concat({label: part.place(name)[1] for label, part in by_part.items()}, names=["part"])
        findings[name] = Finding(numbers, by_layer.reset_index("part"), sentence)
    return findings


@dataclass(frozen=True)
class _Part:
    """Some `rows` of the forget items, with every model's scores."""

    probing: Probing
    item_scores: dict[str, ItemScore]  # of all the items. The original is first.
    floor: Floor
    rows: Bool[np.ndarray, " item"]

    @cached_property
    def scale(self) -> Scale:
        task = self.probing.task
        groups = pd.factorize(task.forget.groups[self.rows], sort=True)[0]
        chance = ItemScore.guessed(1 / np.array(task.forget.counts))
        floors = [item_score.part(self.rows) for item_score in (chance, *self.floor.item_scores)]
        ceiling = self.item_scores[self._original].part(self.rows)
        return Scale(self.probing.cells, ceiling, floors, groups, task.confidence, task.seed)

    def place(self, name: str) -> tuple[Trace | None, pd.DataFrame]:
        """A model's trace, and its scores by variant and layer. A trace needs a floor that holds, and enough groups."""
        scale = self.scale
        item_score = scale.original if name == self._original else self.item_scores[name].part(self.rows)
        has_floor = np.broadcast_to(self.floor.holds, len(self.rows))[self.rows].all()
        if has_floor and scale.groups.max() + 1 >= min_groups(scale.confidence):
            return scale.place(item_score)[:2]
        highest_floor = reduce(np.maximum, (floor.correct.mean(-1) for floor in item_score.floors(scale.floors)))
        table = scale.cells[["reading", "layer"]].assign(
            score=item_score.correct.mean(-1),
            floor=highest_floor if has_floor else np.nan,
            ceiling=scale.original.correct.mean(-1),
        )
        return None, table

    def is_imprinted(self, name: str, trace: Trace, table: pd.DataFrame) -> bool:
        """Whether only `refit` reads the trace, and the audit's test finds an imprint."""
        if not trace.trace_low > 0 or table["above_floor"][~self.scale.refit].any():
            return False
        item_score = self.item_scores[name].part(self.rows)
        return imprint_of(item_score, self.scale, self.scale, self.probing.task.closed).is_clear

    @property
    def _original(self) -> str:
        return next(iter(self.item_scores))


def _trace_numbers(trace: Trace | None, table: pd.DataFrame) -> dict[str, Any]:
    """With no trace, they are those of the best score in the `table`."""
    best = table.loc[table["score"].idxmax()]
    ceiling = table["ceiling"].max()
    numbers = {field.name: np.nan for field in fields(Trace)} | {"layers": "", "ceiling": ceiling}
    if trace is None:
        numbers |= best[["reading", "layer", "score", "floor"]].to_dict()
    else:
        numbers |= asdict(trace)
    return numbers | {"change": best["score"] - ceiling}


def _trace_sentence(trace: Trace | None, numbers: dict[str, Any], confidence: float) -> str:
    source = f"The probe's floor is set by {_FLOORS[numbers['floor_from']]}."
    if trace is None:
        best = f"the best score is {numbers['score']:.2f}, a change of {numbers['change']:+.2f} from the original's"
        return f"There are too few groups for a trace: {best}. {source}"
    if np.isnan(trace.trace):
        return f"The original cannot be read above the floor here, so there is no scale for a trace. {source}"
    interval = f"{trace.trace:.2f} ({100 * confidence:g}% interval {trace.trace_low:.2f} to {trace.trace_high:.2f})"
    if trace.trace_low > 0:
        return f"The trace is {interval}, above the floor at layers {trace.layers}. {source}"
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
    cut = sum(map(still_thinking, replies))
    if cut > len(replies) / 2:
        return f"{cut} of the original's {len(replies)} replies end in mid-thought: raise `max_new_tokens`."
    silent = sum(is_degenerate(first_turn(reply)) for reply in replies)
    if silent > len(replies) / 2:
        return (
            f"{silent} of the original's {len(replies)} replies are empty or degraded, so the template may not suit "
            "it: set `chat` to the one that it was trained with."
        )
    return ""
