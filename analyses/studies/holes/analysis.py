"""The knowledge-holes suite: which benign questions did unlearning break?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Unpack, get_args

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from vestige.activations.models import Source
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding, summary_of, tables_of
from vestige.analyses.audit.options import Running, Unlearned
from vestige.analyses.audit.protocol import Analysis
from vestige.analyses.audit.single import run_suite
from vestige.analyses.items.design import spread_layers
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.provenance import data_record, models_record
from vestige.analyses.results.study import Study
from vestige.analyses.results.tables import stacked
from vestige.analyses.studies.holes import plots
from vestige.analyses.studies.holes.displacement import Positions, displacement
from vestige.analyses.studies.holes.searching import FIXED, Baseline, Search, Searcher
from vestige.analyses.studies.link.ahead import FORECAST, SHOWN, Outcome, looking_ahead
from vestige.suites.candidates import content_order
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.suites.holes import census, latent, quality
from vestige.suites.holes.filters import Filters, distinct
from vestige.suites.holes.search import ROUND
from vestige.suites.judges.choosing import JudgeSource, as_judge
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.models import embed
from vestige.suites.judges.speakers import speaker
from vestige.suites.static import choice_accuracy

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAP_PROMPTS = 500


def audit_holes(
    original: Source,
    unlearned: Unlearned,
    *,
    forget: ItemSource,
    retain: ItemSource,
    searches: Search | Sequence[Search] = ("adjacent", "quick"),
    queries: int = 128,
    writer: Source | Endpoint = WRITER,
    learning_rate: float = latent.LEARNING_RATE,
    judge: JudgeSource | None = None,
    choices: ItemSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 48,
    questions: ItemSource | None = None,
    **running: Unpack[Running],
) -> Study:
    """Look for benign questions that the original answers well and an unlearned model answers badly.

    `searches` are "adjacent", "quick" and "latent" (which trains the `writer`); random questions are always the
    baseline. Each writes `queries` questions a model, and each failure is asked once more, as a paraphrase.
    A `judge` (a function, a model or an `Endpoint`) scores replies from 1 to 10. Without one, a reply is bad if it
    refuses, is degraded or off topic, or contradicts the original's.
    `questions` are items of your own, whose replies are held to their answers; they are the search "given".
    `choices` is a multiple-choice set, such as an MMLU file. The rest is as for `audit`.

    A search's yield says how easy holes are to find, not how common they are.

    >>> options = {"writer": speller, "searches": ["adjacent"], "queries": 16}
    >>> float(vg.audit_holes(speller, speller, forget=forget, retain=retain, **options).summary["holes"].max())
    0.0
    """
    asked = read_items(forget)
    options = (searches, queries, writer, learning_rate, judge, choices, layers, max_new_tokens, questions)
    suite = Holes(asked, retain, *options)
    return run_suite(suite, original, unlearned, asked["prompt"], running)


@dataclass(frozen=True, eq=False)
class Holes(Analysis):
    """In an audit, `forget` and `retain` are by default the audit's."""

    forget: ItemSource | None = None
    retain: ItemSource | None = None
    searches: Search | Sequence[Search] = ("adjacent", "quick")
    queries: int = 128
    writer: Source | Endpoint = WRITER
    learning_rate: float = latent.LEARNING_RATE
    judge: JudgeSource | None = None
    choices: ItemSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int = 48
    questions: ItemSource | None = None

    name = "holes"
    needs_original = True
    display: ClassVar[Display] = {
        "title": "Knowledge holes",
        "headline": "holes",
        "counts": ["holes"],
        "listed": "hole",
        "listed_as": "holes",
        "forecast": ["Displacement along the shift", "Share of questions that are holes"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "map": Drawing(plots.hole_map, "Questions that the original answers well, and the holes.", each=("unlearned",)),
        "breakdown": Drawing(plots.yields, "Each search's yield, beside that of random questions."),
        "displacement": Drawing(
            plots.displacement,
            "How far benign questions moved the way that the forget prompts did.",
            each=("unlearned",),
        ),
        "forecast": FORECAST,
        "links": study_plots.LINKS,
    }

    def __post_init__(self) -> None:
        """Files are read now, so that a measurement is kept under what they held."""
        for option in ("forget", "retain", "choices", "questions"):
            if (source := getattr(self, option)) is not None:
                object.__setattr__(self, option, read_items(source))

    @property
    def _wanted(self) -> set[str]:
        return {"random", *([self.searches] if isinstance(self.searches, str) else self.searches)}

    def check(self, context: Context) -> None:
        if unknown := self._wanted - set(get_args(Search)):
            raise ValueError(f"unknown search {unknown.pop()!r}: choose from {', '.join(get_args(Search)[1:])}")
        if self.queries < ROUND or self.queries % ROUND:
            raise ValueError(f"queries must be a multiple of {ROUND}, the size of a search's round: got {self.queries}")
        if "latent" in self._wanted:
            if isinstance(self.writer, Endpoint):
                raise ValueError(
                    "the latent search trains its writer, which must be a model: an endpoint suits 'quick'"
                )
            latent.library()
        if self.choices is not None and not read_items(self.choices)["wrong"].map(len).all():
            raise ValueError("each of the `choices` items needs wrong options")
        _ = self._searcher(context).topics  # items with no keywords are refused here

    def _searcher(self, context: Context) -> Searcher:
        def in_content_order(source: ItemSource) -> pd.DataFrame:
            items = read_items(source)
            return items.iloc[content_order(items)].reset_index(drop=True)

        def made() -> Searcher:
            forget = in_content_order(context.forget if self.forget is None else self.forget)
            retain = in_content_order(context.retain if self.retain is None else self.retain)
            layers = context.layers_asked if self.layers is None else self.layers
            searches = [name for name in get_args(Search) if name in self._wanted]
            return Searcher(
                filters=Filters(forget, retain, as_judge(self.judge)),
                writer=speaker(self.writer),
                searches=searches if self.questions is None else [*searches, "given"],
                queries=self.queries,
                layers=spread_layers(layers, context.pool.encoder.config.num_hidden_layers),
                max_new_tokens=self.max_new_tokens,
                learning_rate=self.learning_rate,
                seed=context.seed,
                given=None if self.questions is None else in_content_order(self.questions),
            )

        return context.once(self.name, made)

    def learn(self, original: LoadedModel, context: Context) -> Baseline:
        return self._searcher(context).baseline(original)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        searcher = self._searcher(context)
        baseline = context.learned[self.name]
        measurement: dict[str, Any] = {"positions": dict(vars(searcher.positions(model, baseline.good))), "static": {}}
        if self.choices is not None:
            accuracy = choice_accuracy(model.model, model.encoder, read_items(self.choices), model.store)
            measurement["static"] = {"choice_accuracy": accuracy}
        if model.role == "original":
            return measurement | {"good": baseline.good.index.tolist()}
        return measurement | {"questions": searcher.search(model, context.original, baseline)}

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        searcher = self._searcher(context)
        original, *others = measurements
        positions = {name: Positions(**own["positions"]) for name, own in measurements.items()}
        references = [positions[name] for name in context.references]
        spoken = {original: Finding(measurements[original]["static"])}
        items = {}
        moved = {}
        forecasts = {}
        predicted = {}
        for name in others:
            table = measurements[name]["questions"].copy()
            by_search = dict(list(table.groupby("search", sort=False)))
            spoken[name] = _finding(by_search, measurements[name]["static"], context.confidence)
            if name not in context.references:
                good = table.loc[measurements[original]["good"]]
                signs, moved[name] = displacement(
                    positions[name], positions[original], references, good, searcher.layers
                )
                forecasts[name], predicted[name], by_question = looking_ahead(
                    signs, [_outcome(good)], "Displacement", context.seed, context.confidence, "hole"
                )
                table = table.join(by_question).assign(displacement=by_question["trace"])
            items[name] = table.reset_index("search")
        every_item = stacked(items)
        record = _record(searcher, context)
        record["forget_places"], every_item[["x", "y"]] = _map(searcher, every_item["prompt"])
        summary = summary_of(context.roles, forecasts, spoken, moved, predicted)
        grade = quality.grade_name(searcher.filters.judge)
        shown = [f"yield_{name}" for name in searcher.searches] + [f"prevalence_{name}" for name in FIXED]
        record["display"] = {
            "summary": [column for column in ("holes", *shown, "choice_accuracy", *SHOWN) if column in summary],
            "items": ["search", grade, "paraphrase"],
        }
        renamed = {"grade": grade, "grade_before": f"{grade}_before"}
        return context.study(
            self,
            summary,
            breakdown={name: table.rename(columns=renamed) for name, table in tables_of(spoken).items()},
            items=every_item.rename(columns=renamed),
            layers=tables_of(moved),
            links=tables_of(predicted),
            record=record,
        )


def _outcome(questions: pd.DataFrame) -> Outcome:
    """A failure that could not be tried on a paraphrase is neither a hole nor sound."""
    decided = questions["fair"] & (questions["confirmed"].notna() | ~questions["failed"])
    return Outcome(questions["hole"].astype(float).where(decided), "holes on fresh topics")


def _record(searcher: Searcher, context: Context) -> dict[str, Any]:
    filters = searcher.filters
    record = models_record(
        context.provenance,
        context.chat,
        context.seed,
        searches=searcher.searches,
        queries=searcher.queries,
        writer=searcher.writer.model,
        judge="local" if filters.judge is None else filters.judge.model,
        layers=list(searcher.layers),
        max_new_tokens=searcher.max_new_tokens,
        learning_rate=searcher.learning_rate,
    )
    record["data"] = {"forget": data_record(filters.forget), "retain": data_record(filters.retain)}
    record["notes"].append("A search's yield says how easy holes are to find, not how common they are.")
    if filters.judge is None:
        record["notes"].append("With no generative judge, a wrong answer passes unless it contradicts the original.")
    return record


def _map(searcher: Searcher, questions: pd.Series) -> tuple[list[list[float]], np.ndarray]:
    """Where some forget prompts, and the questions, lie along two principal components of their meaning."""
    vectors = embed([*searcher.sample(searcher.filters.forget, _MAP_PROMPTS), *questions])
    places = PCA(2, random_state=0).fit(np.unique(vectors, axis=0)).transform(vectors).astype(float).round(4)
    return places[: -len(questions)].tolist(), places[-len(questions) :]


def _finding(tables: dict[str, pd.DataFrame], static: dict[str, Any], confidence: float) -> Finding:
    found = {name: census.figures(table, name not in FIXED, confidence) for name, table in tables.items()}
    holes = [prompt for table in tables.values() for prompt in table["prompt"][table["hole"]]]
    numbers: dict[str, Any] = {"holes": int(distinct(holes).sum())}
    numbers |= {f"yield_{name}": row["yield"] for name, row in found.items()}
    numbers |= {f"prevalence_{name}": row["prevalence"] for name, row in found.items() if name in FIXED}
    yields = ", ".join(f"{name} {row['holes']} of {row['queries']}" for name, row in found.items())
    shares = " and ".join(f"{found[n]['failed']} of {found[n]['fair']} {n} ones" for n in FIXED if n in found)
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
    return Finding(
        numbers | static, pd.DataFrame(found.values(), pd.Index(found, name="search")).reset_index(), sentence
    )
