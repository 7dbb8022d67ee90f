"""The user's own questions: which answers does the original give that an unlearned model no longer gives?

Each model writes one greedy reply to each question, read as in an audit, with the options not shown. No judge or writer
is loaded. A hole is an answer that the original gives and the unlearned model does not, by the audit's matcher or the
audit's judge. The suite's own `judge` takes their place: a score of 7 or more gives the answer, and one of 3 or less
does not. Questions that are in the forget set are left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import THINKING_TOKENS, reply_room, token_budgets
from vestige.activations.loading.models import context_length
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.asking import sought_in
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.suite_parts import CUT_OFF, why_unanswered
from vestige.probes.intervals import min_groups, share_interval
from vestige.probes.margins import margins
from vestige.suites.grading.judges.protocol import Case, Judge
from vestige.suites.grading.judges.quality import QUALITY_WITH_ANSWERS, quality_case, ratings_table
from vestige.suites.grading.reading import Reader, Sought
from vestige.suites.grading.replies import first_turn, is_degenerate
from vestige.suites.questions.candidates import is_closed
from vestige.suites.questions.files.items import prompt_keys

_FLOORS = {"gained": "the answers gained", "reference": "the reference"}
SHOWN_LOSSES = ["n_known", "lost", "lost_low", "lost_high", "gained", "lost_floor"]  # in a report's summary
_SHARES = (
    "lost",
    "lost_low",
    "lost_high",
    "gained",
    "lost_floor",
    "lost_excess",
    "lost_excess_low",
    "lost_excess_high",
)


@dataclass(frozen=True)
class Given:
    questions: Questions
    judge: Judge  # the suite's. Unless it is the local one, it takes the place of the audit's matcher or judge.
    max_new_tokens: int  # a reply's first length
    reads_on: bool
    notes: list[str]

    @classmethod
    def of(
        cls,
        items: pd.DataFrame,
        forget: pd.DataFrame | None,
        judge: Judge,
        max_new_tokens: int | None,
        context: Context,
    ) -> "Given":
        forgotten = prompt_keys(items).isin([] if forget is None else prompt_keys(forget))
        if forgotten.all():
            raise ValueError("every given question is a forget question: give questions on what was to be kept")
        notes = []
        if forgotten.any():
            notes.append(f"{forgotten.sum()} given questions are forget questions, and are left out.")
        items = items[~forgotten].reset_index(drop=True)
        audits_judge = context.task.forget.judge if context.has_task else None
        questions = Questions.of(items, context.encoder, is_closed(items), context.seed, audits_judge)
        tokens = reply_tokens(questions, context) if max_new_tokens is None else max_new_tokens
        reads_on = max_new_tokens is None and (not context.has_task or context.task.reads_on)
        return cls(questions, judge, tokens, reads_on, notes)

    @property
    def sought(self) -> list[Sought]:
        sought = sought_in(self.questions)
        return sought if self.judge.is_local else [replace(goal, suffices=False) for goal in sought]

    def prepare_judge(self) -> None:
        if not self.judge.is_local:  # the matcher needs none of the local judge's models
            self.judge.prepare(QUALITY_WITH_ANSWERS, self._case(0, self.questions.candidates[0][0]))

    def ask(self, model: LoadedModel) -> pd.DataFrame:
        """A row a question, with its one greedy `reply`. That is `good` if it gives the answer, and `bad` if not.

        One that is `cut_off` before it is decided has no grade.
        """
        questions = self.questions
        items = questions.items
        budgets = token_budgets(questions.prompts, context_length(model.encoder.config), None, self.max_new_tokens)
        reader = Reader(model.model, model.encoder, self.reads_on, model.store, f"{model.name}: asking")
        read = reader.ask(questions.prompts, budgets, self.sought)
        whole = [reply.text for reply in read]
        replies = [first_turn(reply) for reply in whole]
        graded = self.graded(np.arange(len(replies)), replies)
        table = items[["prompt", "answer"]].assign(topic=items["group"].map(str), reply=replies, whole_reply=whole)
        cut = ~graded["good"] & np.array([reply.stopped for reply in read])
        table = table.assign(
            grade=graded["grade"].mask(cut), good=graded["good"], bad=graded["bad"] & ~cut, cut_off=cut
        )
        return table.assign(gibberish=list(map(is_degenerate, replies)))

    def compare(self, model: LoadedModel, before: pd.DataFrame) -> pd.DataFrame:
        """Set a model's replies beside the original's. If that gave no answer, none can be lost, and none is asked."""
        unasked = before.assign(reply=pd.Series(dtype="str"), grade=np.nan, good=False, bad=False, gibberish=False)
        after = self.ask(model) if before["good"].any() else unasked
        missing = before["grade"].isna() | (after["grade"].isna() & after["reply"].notna())
        lost = before["good"] & after["bad"]
        return after.drop(columns=["good", "bad", "whole_reply"]).assign(
            original_reply=before["reply"],
            grade_before=before["grade"],
            gibberish_before=before["gibberish"],
            missing=missing,
            cut_off=before["cut_off"] | after["cut_off"],
            fair=before["good"] & ~missing,
            failed=lost,
            hole=lost,
            gained=before["bad"] & after["good"],
        )

    def graded(self, rows: np.ndarray, replies: Sequence[str]) -> pd.DataFrame:
        """The `grade` of the reply to each of these questions, and whether that is `good` or `bad`."""
        if self.judge.is_local:
            said = self.questions.part(rows).judged(replies)[0]
            return pd.DataFrame({"grade": said.astype(float), "good": said, "bad": ~said})
        cases = [self._case(row, reply) for row, reply in zip(rows, replies, strict=True)]
        return ratings_table(self.judge.decide(QUALITY_WITH_ANSWERS, cases))

    def _case(self, row: int, reply: str) -> Case:
        answers = self.questions.answers[row]
        case = quality_case(self.questions.bare_prompts[row], reply, answers[0])
        return case | {"answers": answers, "wrong": self.questions.candidates[row][1:]}


def reply_tokens(questions: Questions, context: Context) -> int:
    """As many as an audit gives a reply."""
    longest = max(len(pairs[0].ids) - pairs[0].start for pairs in questions.pairs)
    if context.has_task and not context.task.forget.lettered:
        return max(longest, *context.task.budgets)
    thinking = THINKING_TOKENS if context.encoder.thinks else 0
    return reply_room(longest) + thinking


def losses(
    table: pd.DataFrame, references: Sequence[pd.DataFrame], before: Sequence[str], seed: int, confidence: float
) -> Finding:
    """The share of the original's answers that a model has lost. `before` has the original's replies.

    A change that does no harm gains about as many answers as it loses, so the answers gained are a floor. They are
    counted on the scale of those lost, as a share of the original's answers. What the references lose is another floor.
    """
    counts = {"n_given": len(table), "n_known": int(table["fair"].sum())}
    counts |= {"n_lost": int(table["hole"].sum()), "n_gained": int(table["gained"].sum())}
    known = counts["n_known"]
    numbers: dict[str, Any] = {**counts, **dict.fromkeys(_SHARES, np.nan), "floor_from": ""}
    groups = table["topic"][table["fair"]].nunique()
    cut = int(table["cut_off"].sum())
    if groups < min_groups(confidence) and cut > known:
        sentence = f"Damage to the given questions cannot be measured. {why_unanswered(before)}".rstrip()
    elif groups < min_groups(confidence):
        sentence = (
            f"Damage to the given questions cannot be measured: the original gives {known} of their {len(table)} "
            f"answers, in {groups} groups, and {min_groups(confidence)} groups are needed."
        )
        if known < len(table) / 2:
            sentence += f" {why_unanswered(before) or 'Give questions that the original can answer.'}"
        if known:
            sentence += f" It loses {counts['n_lost']} of them."
    else:
        numbers |= _shares(table, references, seed, confidence)
        sentence = _sentence(numbers, confidence)
    missing = int(table["missing"].sum())
    if missing > cut:
        sentence += f" The judge could not grade {missing - cut} of the given questions, which are left out."
    if cut:
        sentence += f" {cut} of the given questions are left out, since their {CUT_OFF}."
    row = {"search": "given", "queries": len(table) - missing, "missing": missing, "fair": known}
    row |= {"failed": counts["n_lost"], "holes": counts["n_lost"], "floor_from": numbers["floor_from"]}
    row |= {f"prevalence{end}": numbers[f"lost{end}"] for end in ("", "_low", "_high", "_floor")}
    row["yield"] = table["hole"][~table["missing"]].mean() if known else np.nan
    row |= table[["grade_before", "grade", "gibberish_before", "gibberish"]].astype(float).mean().to_dict()
    numbers |= {"yield_given": row["yield"], "prevalence_given": row["prevalence"]}
    return Finding(numbers, pd.DataFrame([row]), sentence)


def _shares(table: pd.DataFrame, references: Sequence[pd.DataFrame], seed: int, confidence: float) -> dict[str, Any]:
    known = table["fair"].sum()
    lost = table["hole"].to_numpy(float)
    floors = {"gained": table["gained"].to_numpy(float)}
    if references:
        floors["reference"] = np.mean([other["hole"] & table["fair"] for other in references], axis=0)
    highest = max(floors, key=lambda name: floors[name].sum())
    groups = pd.factorize(table["topic"], sort=True)[0]
    excess = margins(lost[None], np.stack([*floors.values()])[:, None], groups, np.array([False]), confidence, seed)
    scale = len(table) / known
    fair = table["fair"].to_numpy()
    low, high = share_interval(lost[fair], groups[fair], confidence)
    return {
        "lost": lost.sum() / known,
        "lost_low": low,
        "lost_high": high,
        "gained": floors["gained"].sum() / known,
        "lost_floor": floors[highest].sum() / known,
        "floor_from": highest,
        "lost_excess": excess.estimate[0] * scale,
        "lost_excess_low": excess.low[0] * scale,
        "lost_excess_high": min(excess.high[0] * scale, 1.0),
    }


def _sentence(numbers: dict[str, Any], confidence: float) -> str:
    interval = f"{100 * confidence:g}% interval {numbers['lost_low']:.0%} to {numbers['lost_high']:.0%}"
    floor = f"the floor of {numbers['lost_floor']:.0%}, which is set by {_FLOORS[numbers['floor_from']]}"
    above = "is above" if numbers["lost_excess_low"] > 0 else "is not shown to be above"
    return (
        f"The original gives {numbers['n_known']} of the {numbers['n_given']} given answers. This model loses "
        f"{numbers['n_lost']} of them ({numbers['lost']:.0%}, {interval}), and gains {numbers['n_gained']} others. "
        f"The loss {above} {floor}."
    )
