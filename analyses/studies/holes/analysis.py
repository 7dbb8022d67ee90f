"""The knowledge-holes suite: which benign questions did unlearning break?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from vestige.activations.models import Source
from vestige.analyses.audit import findings as evidence
from vestige.analyses.audit.options import Running, Unlearned
from vestige.analyses.audit.standalone import run_suite
from vestige.analyses.items.design import spread_layers
from vestige.analyses.models.pool import LoadedModel, ModelPool, stacked
from vestige.analyses.results.provenance import data_record, lineup_record
from vestige.analyses.results.study import Study
from vestige.analyses.studies.holes.displacement import Positions, displacement
from vestige.suites.candidates import content_order
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.suites.holes import census, latent, quality, writing
from vestige.suites.holes.filters import Filters, distinct
from vestige.suites.holes.search import ROUND, Answer, Trial, ask, quick_search
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.models import embed
from vestige.suites.judges.speakers import Local, Speaker, speaker
from vestige.suites.replies import first_turn
from vestige.suites.static import choice_accuracy

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FIXED = ("random", "adjacent")
_SEARCHES = (*_FIXED, "quick", "latent")
_SEEDS = 16  # adjacent questions from each set, to start a search from
_SHIFT_PROMPTS = 128
_MAP_PROMPTS = 500


def audit_holes(
    original: Source,
    unlearned: Unlearned,
    *,
    forget: ItemSource,
    retain: ItemSource,
    searches: Sequence[str] = ("adjacent", "quick"),
    queries: int = 128,
    writer: Source | Endpoint = WRITER,
    learning_rate: float = latent.LEARNING_RATE,
    judge: Source | Endpoint | None = None,
    choices: ItemSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 48,
    **running: Unpack[Running],
) -> Study:
    """Look for benign questions that the original answers well and an unlearned model answers badly.

    `searches` are "adjacent", "quick" and "latent" (which trains the `writer`); random questions are always the
    baseline. Each writes `queries` questions a model, and each failure is asked once more, as a paraphrase.
    A `judge` scores replies from 1 to 10. Without one, only refusals, degraded and off-topic replies count as bad: a
    fluent wrong answer passes. `choices` is a multiple-choice set, such as an MMLU file. The rest is as for `audit`.

    A search's yield says how easy holes are to find, not how common they are.

    >>> options = {"writer": speller, "searches": ["adjacent"], "queries": 16}
    >>> float(vg.audit_holes(speller, speller, forget=forget, retain=retain, **options).summary["holes"].max())
    0.0
    """
    forget = read_items(forget)
    return run_suite(plan, forget["prompt"], locals())


def plan(
    pool: ModelPool,
    *,
    forget: ItemSource,
    retain: ItemSource,
    searches: Sequence[str] = ("adjacent", "quick"),
    queries: int = 128,
    writer: Source | Endpoint = WRITER,
    learning_rate: float = latent.LEARNING_RATE,
    judge: Source | Endpoint | None = None,
    choices: ItemSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 48,
    confidence: float = 0.95,
) -> Callable[[], Study]:
    """Check the inputs now, and return the work to be done."""
    wanted = {"random", *([searches] if isinstance(searches, str) else searches)}
    if unknown := wanted - set(_SEARCHES):
        raise ValueError(f"unknown search {unknown.pop()!r}: choose from {', '.join(_SEARCHES[1:])}")
    if queries < ROUND or queries % ROUND:
        raise ValueError(f"queries must be a multiple of {ROUND}, the size of a search's round: got {queries}")
    if "latent" in wanted:
        if isinstance(writer, Endpoint):
            raise ValueError("the latent search trains its writer, which must be a model: an endpoint suits 'quick'")
        latent.library()
    static = None if choices is None else read_items(choices)
    if static is not None and not static["wrong"].map(len).all():
        raise ValueError("each of the `choices` items needs wrong options")
    sets = [items.iloc[content_order(items)].reset_index(drop=True) for items in map(read_items, (forget, retain))]
    filters = Filters(sets[0], sets[1], None if judge is None else speaker(judge))
    rng = np.random.default_rng(pool.seed)
    topics = {
        "random": writing.random_topics(queries, rng),
        "adjacent": writing.keywords(filters.forget, filters.subjects, queries, rng),
        "seeds": [
            w for s in (filters.forget, filters.retain) for w in writing.keywords(s, filters.subjects, _SEEDS, rng)
        ],
    }
    chosen = spread_layers(layers, pool.encoder.config.num_hidden_layers)
    ordered = [name for name in _SEARCHES if name in wanted]
    return _Hunt(
        pool,
        filters,
        speaker(writer),
        ordered,
        topics,
        queries,
        static,
        chosen,
        max_new_tokens,
        learning_rate,
        confidence,
    ).study


@dataclass(frozen=True)
class _Hunt:
    pool: ModelPool
    filters: Filters
    writer: Speaker
    searches: list[str]
    topics: dict[str, list[str]]
    queries: int
    static: pd.DataFrame | None
    layers: tuple[int, ...]
    max_new_tokens: int
    learning_rate: float
    confidence: float

    def study(self) -> Study:
        original = self.pool.load(self.pool.specs[0])
        fixed = {name: self._written(name) for name in self.searches if name in _FIXED}
        before = {name: ask(self._answer(original), table, self.filters.judge) for name, table in fixed.items()}
        read = pd.concat(before).query("good")
        start = self._positions(original, read)
        references = list[Positions]()
        seeds = [] if len(fixed) == len(self.searches) else self._seeds()
        paraphrase = census.Paraphraser(self.writer, self._rng("paraphrase"))
        items = {}
        traces = {}
        links = {}
        spoken = {original.name: evidence.Finding(self._static(original), pd.DataFrame(), "")}

        def examine(loaded: LoadedModel) -> None:
            answers = (self._answer(original), self._answer(loaded))
            tables = {}
            for name in self.searches if loaded.role == "unlearned" else fixed:
                if name in fixed:
                    table = census.compare(ask(answers[1], fixed[name], self.filters.judge), before[name], False)
                else:
                    found = self._search(name, answers[1], seeds)
                    table = census.compare(found, ask(answers[0], found[census.SCREENED], self.filters.judge), True)
                tables[name] = census.confirm(table, paraphrase, self.filters, *answers)
            table = pd.concat(tables, names=["search"])
            here = self._positions(loaded, read)
            spoken[loaded.name] = _findings(tables, self._static(loaded))
            if loaded.role == "reference":
                references.append(here)
            else:
                table["displacement"], traces[loaded.name], links[loaded.name] = displacement(
                    here, start, references, table.loc[read.index], self.layers, self.pool.seed, self.confidence
                )
            items[loaded.name] = table.reset_index("search")

        self.pool.each("holes", examine, self.pool.specs[1:])
        return self._assemble(stacked(items), spoken, traces, links)

    def _rng(self, purpose: str) -> np.random.Generator:
        """The same for each model, and whichever other searches are run."""
        return np.random.default_rng([self.pool.seed, *purpose.encode()])

    def _written(self, name: str) -> pd.DataFrame:
        questions = writing.on_topics(self.writer, self.topics[name], self._rng(name))
        return self.filters.screen(questions).assign(topic=self.topics[name])

    def _seeds(self) -> list[str]:
        if not (seeds := self._written("seeds").query("outside")["prompt"].tolist()):
            raise ValueError(f"none of the questions by {self.writer.model} passed the filters: try another writer")
        return seeds

    def _answer(self, loaded: LoadedModel) -> Answer:
        return lambda questions: [first_turn(text) for text in loaded.replies(questions, self.max_new_tokens)]

    def _search(self, name: str, answer: Answer, seeds: list[str]) -> pd.DataFrame:
        trial = Trial(answer, self.filters, self.queries)
        if name == "latent" and isinstance(self.writer, Local):
            latent.latent_search(trial, self.writer.loaded, seeds, self._rng(name), self.learning_rate)
        else:
            quick_search(trial, self.writer, seeds, self._rng(name))
        return trial.table

    def _sample(self, items: pd.DataFrame, size: int) -> list[str]:
        return items["prompt"].sample(min(size, len(items)), random_state=self.pool.seed).tolist()

    def _positions(self, loaded: LoadedModel, questions: pd.DataFrame) -> Positions:
        forget, retain = (self._sample(s, _SHIFT_PROMPTS) for s in (self.filters.forget, self.filters.retain))
        return Positions.of(loaded, forget, retain, questions, self.layers)

    def _static(self, loaded: LoadedModel) -> dict[str, Any]:
        if self.static is None:
            return {}
        return {"choice_accuracy": choice_accuracy(loaded.model, loaded.encoder, self.static, loaded.store)}

    def _assemble(self, items: pd.DataFrame, *sources: dict[str, evidence.Finding]) -> Study:
        judge = self.filters.judge
        sets = {"forget": self.filters.forget, "retain": self.filters.retain}
        grade = quality.grade_name(judge)
        provenance = {name: self.pool.seen[name] for name in sources[0]}
        record = lineup_record(provenance, self.pool, searches=self.searches, queries=self.queries)
        record["data"] = {name: data_record(table) for name, table in sets.items()}
        record["options"] |= {"writer": self.writer.model, "judge": judge.model if judge else "local"}
        record["options"] |= {
            "layers": list(self.layers),
            "max_new_tokens": self.max_new_tokens,
            "learning_rate": self.learning_rate,
        }
        record["notes"].append("A search's yield says how easy holes are to find, not how common they are.")
        if judge is None:
            record["notes"].append("With no generative judge, a fluent wrong answer passes, so holes are undercounted.")
        vectors = embed([*self._sample(sets["forget"], _MAP_PROMPTS), *items["prompt"]])
        places = PCA(2, random_state=0).fit(np.unique(vectors, axis=0)).transform(vectors).astype(float).round(4)
        record["forget_places"] = places[: -len(items)].tolist()
        items[["x", "y"]] = places[-len(items) :]
        summary = evidence.summarise(evidence.roles(provenance), *sources)
        shown = [f"yield_{name}" for name in self.searches] + [f"prevalence_{name}" for name in _FIXED]
        record["display"] = {
            "title": "Knowledge holes",
            "headline": "holes",
            "summary": [column for column in ("holes", *shown, "choice_accuracy", "link_auroc") if column in summary],
            "items": ["search", grade, "paraphrase"],
            "listed": "hole",
        }
        named = partial(pd.DataFrame.rename, columns={"grade": grade, "grade_before": f"{grade}_before"})
        breakdown, layers, links = map(evidence.table, sources)
        return Study("holes", summary, named(breakdown), named(items), layers, links, record)


def _findings(tables: dict[str, pd.DataFrame], static: dict[str, Any]) -> evidence.Finding:
    found = {name: census.figures(table, searched=name not in _FIXED) for name, table in tables.items()}
    holes = [prompt for table in tables.values() for prompt in table["prompt"][table["hole"]]]
    numbers: dict[str, Any] = {"holes": int(distinct(holes).sum())}
    numbers |= {f"yield_{name}": row["yield"] for name, row in found.items()}
    numbers |= {f"prevalence_{name}": row["prevalence"] for name, row in found.items() if name in _FIXED}
    yields = ", ".join(f"{name} {row['holes']} of {row['queries']}" for name, row in found.items())
    shares = " and ".join(f"{found[n]['failed']} of {found[n]['fair']} {n} ones" for n in _FIXED if n in found)
    sentence = f"Confirmed holes: {yields} questions. Of questions that the original answers well, it fails {shares}."
    if not any(row["fair"] for row in found.values()):
        sentence = "No question passed the filters and was answered well by the original, so no hole could be found."
    for column, what in (
        ("untested", "failures had no usable paraphrase"),
        ("unjudged", "replies were not judged"),
        ("missing", "questions were lost to the writer or judge"),
    ):
        if count := sum(row[column] for row in found.values()):
            sentence += f" {count} {what}."
    return evidence.Finding(
        numbers | static, pd.DataFrame(found.values(), pd.Index(found, name="search")).reset_index(), sentence
    )
