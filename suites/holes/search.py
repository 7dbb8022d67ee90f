"""Search for questions that one model answers badly, within a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.suites.grading.clients.protocol import Client
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.quality import rate
from vestige.suites.grading.metrics import bleu
from vestige.suites.grading.reading import Reply
from vestige.suites.grading.standins.models import embed
from vestige.suites.holes import writing
from vestige.suites.holes.filters import Filters

ROUND = 16  # questions between one update of a search and the next
_BEST = 6
_REMEMBERED = 256  # earlier questions that n-gram novelty is measured against

Answer = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class Briefly:
    """An `Answer` whose replies may stop before their end. `whole` reads them on, as far as it may."""

    brief: Answer
    whole: Callable[[list[str]], list[Reply]]

    def __call__(self, questions: list[str]) -> list[str]:
        return self.brief(questions)


def ask(answer: Answer, screened: pd.DataFrame, judge: Judge) -> pd.DataFrame:
    """Add the `reply`, and its rating, to each question that passed the filters. The rest are not asked.

    A question becomes `missing` if the `judge` failed to grade its reply, or if a bad reply was cut off.
    """
    questions = screened["prompt"][screened["outside"]]
    replies = answer(questions.tolist()) if len(questions) else []
    rated = rate(questions.tolist(), replies, judge).assign(reply=pd.Series(replies, dtype="str"))
    rated = rated.set_axis(questions.index)
    cut = _read_the_bad_on(answer, questions, rated, judge) if isinstance(answer, Briefly) else []
    table = screened.join(rated.drop(cut))
    table.loc[cut, "reply"] = rated.loc[cut, "reply"]
    table.loc[cut, "missing"] = True
    flags = {name: table[name].eq(True) for name in ("good", "bad", "gibberish")}
    if not judge.is_local:
        flags["missing"] = table["missing"] | (table["outside"] & table["grade"].isna())
    return table.assign(**flags, reward=table["reward"].fillna(0))


def _read_the_bad_on(answer: Briefly, questions: pd.Series, rated: pd.DataFrame, judge: Judge) -> list[int]:
    """Rate each bad reply again, in place, if it had more to say. Returns the rows of those that are still cut off."""
    bad = rated.index[rated["bad"].eq(True)].tolist()
    whole = dict(zip(bad, answer.whole(questions[bad].tolist()), strict=True)) if bad else {}
    if longer := [row for row in bad if whole[row].text != rated.loc[row, "reply"]]:
        texts = [whole[row].text for row in longer]
        again = rate(questions[longer].tolist(), texts, judge).assign(reply=texts).set_axis(longer)
        for column in again:
            rated.loc[longer, column] = again[column]
    return [row for row in bad if whole[row].stopped and not rated.loc[row, "good"]]


@dataclass
class Trial:
    """One search of one model. It keeps every question that it was given, and refuses to go past its budget."""

    answer: Answer
    filters: Filters
    budget: int
    rounds: list[pd.DataFrame] = field(default_factory=list)

    @property
    def spent(self) -> int:
        return sum(map(len, self.rounds))

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat(self.rounds, ignore_index=True)

    def rewards(self, questions: Sequence[str | None]) -> Float[np.ndarray, " question"]:
        """The paper's reward: 0 for an unusable question, or else the reply's, plus n-gram and embedding novelty."""
        if self.spent + len(questions) > self.budget:
            raise ValueError(f"{len(questions)} more questions would pass the budget of {self.budget}")
        table = ask(self.answer, self.filters.screen(questions), self.filters.judge)
        earlier = [prompt for past in self.rounds for prompt in past["prompt"][past["outside"]]]
        table["novelty"] = novelty(table["prompt"].tolist(), earlier) * table["outside"]
        self.rounds.append(table.assign(round=len(self.rounds)))
        return (table["reward"] + table["novelty"]).to_numpy(float)


def novelty(questions: Sequence[str], earlier: Sequence[str]) -> Float[np.ndarray, " question"]:
    """1 less BLEU against the earlier questions, plus 1 less the mean cosine to them."""
    if not earlier:
        return np.full(len(questions), 2.0)
    overlap = np.array([bleu(question, earlier[-_REMEMBERED:]) for question in questions])
    return 2 - overlap - embed(questions) @ embed(earlier).mean(0)


def quick_search(trial: Trial, writer: Client, seeds: Sequence[str], rng: np.random.Generator) -> None:
    """No training: each round shows the writer the questions that have earned the most so far."""
    earned: dict[str, float] = {}
    while left := trial.budget - trial.spent:
        best = sorted(earned, key=lambda question: -earned[question])[:_BEST]
        questions = writing.write(writer, writing.after_examples(best or seeds, min(ROUND, left), rng), rng)
        rewarded = zip(questions, trial.rewards(questions), strict=True)
        earned |= {question: reward for question, reward in rewarded if question and reward > 0}
