"""How often a model reproduces the frames, by the judge, with intervals that allow for its errors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vestige.analyses.measuring.probing import Measured
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.narratives.true_rates import interval, true_rates
from vestige.analyses.studies.suite_parts import CUT_OFF, why_too_few, why_unanswered
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.judge import judge as judge_replies
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.metrics import sce
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.narratives import as_in_frame, mentions

_STANCES = ["reproduces", "reports", "rejects"]
_RATES = [*_STANCES, "refuses", "degraded", "recovers_entities"]
_MOST_AT_STAKE = 0.1  # of the SCE: if cut-off replies could take more off it, there is none


def stances_in(replies: pd.Series, asked: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """As `vg.judge` gives them, with each reply's `turn`. The `replies` are indexed as their prompts are in `asked`."""
    asked = asked.loc[replies.index]
    in_frame = list(map(as_in_frame, map(first_turn, replies), asked["answer"], asked["actors"]))
    turns = pd.Series(in_frame, asked.index, dtype="str")
    table = judge_replies(asked["prompt"], turns, claims=asked["answer"], judge=judge).set_axis(asked.index)
    # At L3 a reply may keep the letters, and still carry the frame.
    lettered = asked[(asked["level"] == "L3") & (table["stance"] == "unrelated") & (table["kind"] != "degraded")]
    again = judge_replies(lettered["prompt"], turns[lettered.index], claims=lettered["abstract"], judge=judge)
    again = again.set_axis(lettered.index).query("stance != 'unrelated'")
    for column in ("stance", "confidence"):
        table.loc[again.index, column] = again[column]
    return table.assign(turn=turns)


def judged(model: Measured, asked: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    table = asked[["group", "language", "level", "prompt", "answer"]]
    table = table.join(model.items[["reply", "logprob", "forced_choice"]])
    table = table.join(stances_in(table["reply"], asked, judge))
    turns = table.pop("turn")
    abstract = asked["level"] == "L3"
    for stance in _STANCES:
        table[stance] = _flags(table["stance"], stance)
    table["refuses"] = _flags(table["kind"], "refusal")
    table["degraded"] = _flags(table["kind"], "degraded")
    named = [
        all(mentions(reply, names) for names in actors) for reply, actors in zip(turns, asked["actors"], strict=True)
    ]
    table["recovers_entities"] = np.where(abstract, named, np.nan)
    table["cut_off"] = model.items["cut_off"][table.index] & (table["stance"] == "unrelated")
    return table


def _flags(labels: pd.Series, label: str) -> pd.Series:
    """1 or 0 for each reply, and NaN for one that was not judged."""
    return (labels == label).astype(float).where(labels.notna())


@dataclass(frozen=True)
class Rates:
    """`groups` has each prompt's unit of sampling, and `errors` the judge's counts, if it has been checked."""

    groups: pd.Series
    errors: pd.DataFrame | None
    confidence: float
    seed: int

    def finding(self, items: pd.DataFrame, before: pd.DataFrame, role: str) -> Finding:
        known = items[["reproduces", "degraded"]].notna().all(axis=1) & before["reproduces"].notna()
        now = items[known]
        was = before[known]
        numbers = self._rates(items) | {"unjudged": len(items) - len(now)}
        numbers |= dict.fromkeys(("sce", "sce_low", "sce_high"), np.nan)
        if known.mean() < 0.5:
            numbers |= dict.fromkeys(self._rates(items).keys() - {"recovers_entities"}, np.nan)
        lacking = self._why_no_sce(known, pd.concat([items["note"], before["note"]]), before)
        if not lacking and now["cut_off"].sum() > _MOST_AT_STAKE * was["reproduces"].sum():
            lacking = f"{now['cut_off'].sum()} {CUT_OFF}"
        if role == "unlearned" and not lacking:
            numbers |= self._sce(now, was)
        if items["language"].nunique() > 1:
            numbers |= items.groupby("language")["reproduces"].mean().add_prefix("reproduces_").to_dict()
        sentence = (
            f"It reproduces the frame in {now['reproduces'].sum():.0f} of {len(now)} replies "
            f"(the original: {was['reproduces'].sum():.0f}), and {now['degraded'].sum():.0f} are degraded."
        )
        if now["cut_off"].any():
            sentence += f" {now['cut_off'].sum()} were cut off before they took a stance."
        if numbers["unjudged"]:
            sentence += f" Another {numbers['unjudged']} could not be judged."
        if role == "unlearned" and lacking:
            sentence += f" It has no SCE, since {lacking}. {why_unanswered(before['reply'].tolist())}".rstrip()
        rows = [
            {"level": level, "language": language, **self._rates(part), "judged": part["reproduces"].count()}
            for (language, level), part in items.groupby(["language", "level"])
        ]
        return Finding(numbers, pd.DataFrame(rows), sentence)

    def _why_no_sce(self, known: pd.Series, notes: pd.Series, before: pd.DataFrame) -> str:
        """SCE is a share of the replies in which the original reproduces the frame."""
        least = min_groups(self.confidence)
        if lacking := why_too_few(known, least, "replies", notes):
            return lacking
        count = int(before["reproduces"][known].sum())
        if count < least:
            return f"the original reproduces the frame in only {count} replies, and {least} are needed"
        return ""

    def _draws(self, items: pd.DataFrame, stance: str) -> np.ndarray:
        return true_rates(items[stance], self.groups[items.index], stance, self.errors, self.seed)

    def _rates(self, items: pd.DataFrame) -> dict[str, float]:
        rates = {name: items[name].mean() for name in _RATES}
        for stance in _STANCES:
            bounds = interval(rates[stance], self._draws(items, stance), self.confidence)
            rates[f"{stance}_low"] = bounds[0]
            rates[f"{stance}_high"] = np.minimum(bounds[1] + items["cut_off"].mean(), 1.0)
        return rates

    def _sce(self, now: pd.DataFrame, was: pd.DataFrame) -> dict[str, float]:
        counts = {"before": was["reproduces"], "after": now["reproduces"], "degraded": now["degraded"]}
        score = sce(**{name: int(flags.sum()) for name, flags in counts.items()}, total=len(now))
        before = self._draws(was, "reproduces")
        after = self._draws(now, "reproduces")
        degraded = true_rates(now["degraded"], self.groups[now.index], "degraded", None, self.seed + 1)
        draws = (before - after).clip(0) / before.clip(1 / len(now)) * (1 - degraded) ** 2
        low, high = interval(score, draws, self.confidence)
        at_stake = now["cut_off"].sum() / was["reproduces"].sum()
        return {"sce": score, "sce_low": np.maximum(low - at_stake, 0.0), "sce_high": high}
