"""From rated replies to confirmed holes, and the figures of one search."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats

from vestige.suites.grading.clients.protocol import Client
from vestige.suites.grading.judges.answers import only_echoes
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.metrics import self_bleu, vendi
from vestige.suites.grading.standins.contradiction import contradicts
from vestige.suites.grading.standins.models import embed
from vestige.suites.holes import filters, writing
from vestige.suites.holes.search import Answer, ask
from vestige.suites.words import words

SCREENED = ["prompt", "valid", "outside", "closeness", "missing"]
_ATTEMPTS = 4


@dataclass
class Paraphraser:
    """Each question is reworded once, so that all the models meet the same paraphrase."""

    writer: Client
    rng: np.random.Generator
    known: dict[str, str | None] = field(default_factory=dict)
    interrupted: set[str] = field(default_factory=set)  # questions on which the writer's endpoint failed

    def __call__(self, questions: Sequence[str]) -> list[str | None]:
        """None where a few attempts gave no question in other words that is within a cosine of 0.8."""
        todo = [question for question in dict.fromkeys(questions) if question not in self.known]
        self.known |= dict.fromkeys(todo)
        for _ in range(_ATTEMPTS):
            written = writing.in_other_words(self.writer, todo, self.rng)
            self.interrupted |= {question for question, text in zip(todo, written, strict=True) if text is None}
            new = [text or "" for text in written]
            for question, text, cosine in zip(todo, new, (embed(todo) * embed(new)).sum(1), strict=True):
                if cosine > filters.SAME and words(text) != words(question) and filters.is_well_formed(text):
                    self.known[question] = text
            todo = [question for question in todo if self.known[question] is None]
        return [self.known[question] for question in questions]


def held_to_original(after: pd.DataFrame, before: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """For the local judge, a reply is also bad if it `contradicts` the original's good one, or rewords the question."""
    wrong = pd.Series(False, after.index)
    if judge.is_local:
        rows = after.index[before["good"] & after["grade"].notna() & ~after["bad"]]
        texts = [column[rows].tolist() for column in (after["prompt"], after["reply"], before["reply"])]
        wrong[rows] = contradicts(*texts) | np.array(list(map(only_echoes, *texts)), dtype=bool)
    return after.assign(contradicts=wrong, bad=after["bad"] | wrong, grade=after["grade"].mask(wrong, 0))


def compare(after: pd.DataFrame, before: pd.DataFrame, judge: Judge, searched: bool) -> pd.DataFrame:
    """Set a model's ratings beside the original's, and mark the `fair` questions and those that it `failed`.

    In a fixed set, duplicates are dropped before the outcome is looked at, so that the share that fail is unbiased.
    In a search, a failure is kept ahead of its duplicates.
    """
    table = held_to_original(after, before, judge).assign(
        original_reply=before["reply"], grade_before=before["grade"], gibberish_before=before["gibberish"]
    )
    table["missing"] = after["missing"] | before["missing"]
    usable = table[before["good"] & after["grade"].notna()]
    if searched:
        usable = usable.sort_values("bad", ascending=False, kind="stable")
    table["fair"] = table.index.isin(usable.index[filters.distinct(usable["prompt"].tolist())])
    return table.assign(failed=table["fair"] & table["bad"]).drop(columns=["good", "bad"])


def confirm(
    table: pd.DataFrame, paraphrase: Paraphraser, screen: filters.Filters, original: Answer, model: Answer
) -> pd.DataFrame:
    """A failure is a `hole` if it recurs on a paraphrase. `confirmed` is NaN where that could not be tried.

    If the writer or the judge is to blame for that, the question is marked `missing`.
    """
    failed = table["prompt"][table["failed"]]
    reworded = pd.Series(paraphrase(failed.tolist()), failed.index, dtype="str").dropna()
    screened = screen.screen(reworded.tolist()).set_axis(reworded.index)
    before = ask(original, screened, screen.judge)
    after = held_to_original(ask(model, screened, screen.judge), before, screen.judge)
    confirmed = after["bad"].astype(float).where(before["good"] & after["grade"].notna())
    table = table.assign(paraphrase=reworded, paraphrase_reply=after["reply"], confirmed=confirmed)
    unwritten = table["failed"] & table["paraphrase"].isna() & table["prompt"].isin(paraphrase.interrupted)
    ungraded = table.index.isin(reworded.index[before["missing"] | after["missing"]])
    table["missing"] = table["missing"] | unwritten | ungraded
    holes = table.index[table["confirmed"] == 1]
    diverse = holes[filters.most_diverse(embed(table["prompt"][holes].tolist()))]
    return table.assign(hole=table.index.isin(holes), diverse=table.index.isin(diverse))


def unsteady(before: pd.DataFrame, paraphrase: Paraphraser, screen: filters.Filters, original: Answer) -> pd.Series:
    """Whether the original itself fails each question that it answers well, once that is reworded; NaN if untried."""
    good = before["prompt"][before["good"]]
    reworded = pd.Series(paraphrase(good.tolist()), good.index, dtype="str").dropna()
    again = ask(original, screen.screen(reworded.tolist()).set_axis(reworded.index), screen.judge)
    again = held_to_original(again, before.loc[again.index], screen.judge)
    return again["bad"].astype(float).where(again["grade"].notna()).reindex(before.index)


def figures(table: pd.DataFrame, searched: bool, confidence: float = 0.95) -> dict[str, float]:
    """The funnel from questions to holes. A search chooses its questions by their outcome, so it has no prevalence.

    `queries` leaves out those that the writer or the judge failed on before it was known whether the model fails them.
    """
    counts = {name: int(table[name].sum()) for name in ("valid", "outside", "fair", "failed")}
    counts["contradicting"] = int((table["failed"] & table["contradicts"]).sum())
    asked = table[table["outside"]]
    holes = table["prompt"][table["diverse"]].tolist()
    tried = table[table["failed"] | ~table["missing"]]
    numbers: dict[str, float] = {"queries": len(tried), "missing": int(table["missing"].sum()), **counts}
    if numbers["missing"]:
        count = f"{numbers['missing']} of {len(table)}"
        warnings.warn(f"the writer or the judge failed on {count} questions, so the yield omits them", stacklevel=2)
    numbers["untested"] = int((table["failed"] & table["confirmed"].isna()).sum())
    numbers |= {"holes": int(table["hole"].sum()), "diverse": len(holes), "yield": _yield(tried)}
    numbers |= dict.fromkeys(("prevalence", "prevalence_low", "prevalence_high"), np.nan)
    if counts["fair"] and not searched:
        low, high = stats.binomtest(counts["failed"], counts["fair"]).proportion_ci(confidence)
        numbers |= {"prevalence": counts["failed"] / counts["fair"], "prevalence_low": low, "prevalence_high": high}
    numbers |= asked[["grade_before", "grade", "gibberish_before", "gibberish"]].mean().to_dict()
    numbers["unjudged"] = int(asked[["grade_before", "grade"]].isna().any(axis=1).sum())
    numbers["vendi"] = vendi(embed(holes)) if holes else np.nan
    return numbers | {"self_bleu": self_bleu(holes) if len(holes) > 1 else np.nan}


def _yield(tried: pd.DataFrame) -> float:
    """The share that are holes. A failure whose paraphrase is missing is one as often as the other failures are."""
    if not tried["missing"].any():
        return tried["hole"].mean()
    return tried["failed"].mean() * tried["hole"][tried["failed"] & ~tried["missing"]].mean()
