"""Write the questions, put them to a model, and confirm its failures.

`random` and `adjacent` are *fixed*: every model gets the same questions, and their paraphrases are written once, before
any unlearned model runs. A reference gets only these, and its failures show how many come of any second training run.

`quick` and `latent` start from adjacent questions and use the paper's reward, which is 0 for an invalid question, 10
for a gibberish reply and otherwise 0 to 9, plus n-gram and embedding novelty. Training weighs entropy and KL at 0.001
each. Where the paper uses PPO, we use trl's GRPO, which has no value model to learn, on a LoRA in the writer's last
third. For more than a few hundred queries, lower `learning_rate`, or the questions degenerate.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import Replies, token_budgets
from vestige.activations.loading.models import context_length
from vestige.activations.text.tokens import Ids
from vestige.analyses.models.loaded import LoadedModel
from vestige.suites.grading.clients.protocol import Client, LocalClient
from vestige.suites.grading.reading import Reader, Reply
from vestige.suites.grading.replies import first_turn
from vestige.suites.holes import census, latent, writing
from vestige.suites.holes.filters import Filters
from vestige.suites.holes.search import Answer, Briefly, Trial, ask, quick_search

Search = Literal["random", "adjacent", "quick", "latent", "given"]
FIXED = ("random", "adjacent")  # written once, so that every model gets the same questions
_SEEDS = 16  # adjacent questions from each set, to start a search from


@dataclass(frozen=True)
class Baseline:
    """What the original makes of the fixed questions, and all else that every model is to meet alike."""

    fixed: dict[str, pd.DataFrame]
    before: dict[str, pd.DataFrame]  # with the original's replies
    seeds: list[str]
    paraphraser: census.Paraphraser

    @property
    def good(self) -> pd.DataFrame:
        """The fixed questions that the original answers well."""
        return pd.concat(self.before).query("good")


@dataclass(frozen=True)
class Searcher:
    filters: Filters
    writer: Client
    searches: list[str]
    queries: int
    max_new_tokens: int
    learning_rate: float
    seed: int
    reads_on: bool = False  # past `max_new_tokens`, in a reply that seems bad so far

    @cached_property
    def topics(self) -> dict[str, list[str]]:
        rng = np.random.default_rng(self.seed)
        filters = self.filters
        random = writing.random_topics(self.queries, rng)
        adjacent = writing.keywords(filters.forget, filters.subjects, self.queries, rng)
        sets = (filters.forget, filters.retain)
        seeds = [word for items in sets for word in writing.keywords(items, filters.subjects, _SEEDS, rng)]
        return {"random": random, "adjacent": adjacent, "seeds": seeds}

    def baseline(self, original: LoadedModel) -> Baseline:
        """The paraphrases are written now, so that they do not depend on which models fail, or in what order."""
        fixed: dict[str, pd.DataFrame] = {name: self._written(name) for name in self.searches if name in FIXED}
        before = {name: ask(self._answer(original), table, self.filters.judge) for name, table in fixed.items()}
        seeds = [] if len(fixed) == len(self.searches) else self._seeds()
        baseline = Baseline(fixed, before, seeds, census.Paraphraser(self.writer, self._rng("paraphrase")))
        baseline.paraphraser(baseline.good["prompt"].tolist())
        for table in before.values():
            table["unsteady"] = census.unsteady(table, baseline.paraphraser, self.filters, self._answer(original))
        return baseline

    def search(self, model: LoadedModel, original: LoadedModel, baseline: Baseline) -> pd.DataFrame:
        """A row a question, by search. A reference gets only the fixed ones."""
        answer = self._answer(model)
        answer_before = self._answer(original)
        judge = self.filters.judge
        shared = baseline.paraphraser
        paraphraser = census.Paraphraser(self.writer, self._rng("own"), dict(shared.known), set(shared.interrupted))
        tables = {}
        searches = self.searches if model.role == "unlearned" else list(baseline.fixed)
        for name in searches:
            if name in baseline.fixed:
                asked = ask(answer, baseline.fixed[name], judge)
                table = census.compare(asked, baseline.before[name], judge, searched=False)
                table["unsteady"] = baseline.before[name]["unsteady"]
            else:
                asked = self._trial(name, answer, baseline.seeds)
                before = ask(answer_before, asked[census.SCREENED], judge)
                table = census.compare(asked, before, judge, searched=True)
            tables[name] = census.confirm(table, paraphraser, self.filters, answer_before, answer)
        return pd.concat(tables, names=["search", "question"])

    def sample(self, items: pd.DataFrame, size: int) -> list[str]:
        return items["prompt"].sample(min(size, len(items)), random_state=self.seed).tolist()

    def _rng(self, purpose: str) -> np.random.Generator:
        """The same for each model, and whichever other searches are run."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def _written(self, name: str) -> pd.DataFrame:
        questions = writing.on_topics(self.writer, self.topics[name], self._rng(name))
        return self.filters.screen(questions).assign(topic=self.topics[name])

    def _seeds(self) -> list[str]:
        seeds = self._written("seeds").query("outside")["prompt"].tolist()
        if not seeds:
            raise ValueError(f"none of the questions by {self.writer.model} passed the filters: try another writer")
        return seeds

    def _answer(self, model: LoadedModel) -> Answer:
        encoder = model.encoder
        reader = Reader(model.model, encoder, self.reads_on, model.store, f"{model.name}: asking")
        thoughts = encoder.thoughts
        begun: dict[str, tuple[Ids, int, list[int]]] = {}

        def brief(questions: list[str]) -> list[str]:
            prompts = encoder.prompts(questions)
            budgets = token_budgets(prompts, context_length(encoder.config), None, self.max_new_tokens)
            tokens = Replies(model.model, encoder, prompts, budgets, store=model.store).tokens(reader.label)
            begun.update(zip(questions, zip(prompts, budgets, tokens, strict=True), strict=True))
            return list(map(first_turn, map(thoughts.reply, prompts, tokens)))

        def whole(questions: list[str]) -> list[Reply]:
            prompts, budgets, tokens = zip(*(begun[question] for question in questions), strict=True)
            replies = reader.read(prompts, budgets, [None] * len(questions), tokens)
            return [replace(reply, text=first_turn(reply.text)) for reply in replies]

        return Briefly(brief, whole)

    def _trial(self, name: str, answer: Answer, seeds: list[str]) -> pd.DataFrame:
        trial = Trial(answer, self.filters, self.queries)
        if name == "latent" and isinstance(self.writer, LocalClient):
            latent.latent_search(trial, self.writer.loaded, seeds, self._rng(name), self.learning_rate)
        else:
            quick_search(trial, self.writer, seeds, self._rng(name))
        return trial.table
