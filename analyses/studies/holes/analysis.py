"""The knowledge-holes suite: which benign questions did unlearning break?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from vestige.activations.loading.models import Source
from vestige.analyses.items.task import spread_layers
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.provenance import data_record, models_record
from vestige.analyses.results.study import Study
from vestige.analyses.results.tables import stacked
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.analyses.studies.holes import findings, plots
from vestige.analyses.studies.holes.displacement import Positions, displacement
from vestige.analyses.studies.holes.given import SHOWN_LOSSES, Given, losses
from vestige.analyses.studies.holes.searching import FIXED, Baseline, Search, Searcher
from vestige.analyses.studies.link.findings import SHOWN, Outcome, forecast_outcomes
from vestige.analyses.studies.link.plots import FORECAST
from vestige.probes.intervals import min_groups
from vestige.suites.grading import quality
from vestige.suites.grading.judges.choosing import Judge, JudgeSource, as_judge
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.judges.models import EMBEDDING, FLUENCY, NLI, embed, load_first
from vestige.suites.grading.judges.readiness import make_ready
from vestige.suites.grading.judges.speakers import speaker
from vestige.suites.grading.static import choice_accuracy
from vestige.suites.holes import latent, writing
from vestige.suites.holes.filters import Filters, distinct
from vestige.suites.holes.search import ROUND
from vestige.suites.questions.candidates import content_order
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCHES: Sequence[Search] = ("adjacent", "quick")
_REPLY_TOKENS = 48
_MAP_PROMPTS = 500


@takes_settings(without=OF_THE_ITEMS)
def audit_holes(
    original: Source,
    unlearned: Unlearned,
    *,
    forget: ItemSource | None = None,
    retain: ItemSource | None = None,
    given: ItemSource | None = None,
    searches: Search | Sequence[Search] | None = None,
    queries: int = 128,
    writer: Source | Endpoint = WRITER,
    learning_rate: float = latent.LEARNING_RATE,
    judge: JudgeSource | None = None,
    choices: ItemSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    questions: ItemSource | None = None,
    settings: Settings,
) -> Study:
    """Look for benign questions that the original answers well and an unlearned model answers badly.

    `given` holds your own questions with their answers, as `read_items` takes them; `questions` is another name for it.
    Among them, a hole is an answer that the original gives and the model no longer gives, by the audit's matcher.
    With `searches=["given"]` nothing else is run: each model replies once to each question, and neither `forget`,
    `retain` nor any further model is needed. That is the default if there is no `forget`.
    The other `searches` are "adjacent" and "quick" (the default), and "latent", which trains the `writer`. Random
    questions are their baseline. Each writes `queries` questions a model, and each failure is asked once more, as a
    paraphrase. A reply to these is bad if it refuses, is degraded or off topic, or contradicts the original's.
    A `judge` (a function, a model or an `Endpoint`) takes the place of both rules, and scores replies from 1 to 10.
    By default, replies are read as in an audit; a written question's is read past 48 tokens only if it seems bad.
    `choices` is a multiple-choice set, such as an MMLU file. The rest is as for `audit`.

    A search's yield says how easy holes are to find, not how common they are.

    >>> float(vg.audit_holes(original, original, given=retain, searches=["given"]).summary["lost"]["unlearned"])
    0.0
    """
    if searches is None:
        searches = "given" if forget is None and (given is not None or questions is not None) else SEARCHES
    options = (searches, queries, writer, learning_rate, judge, choices, layers, max_new_tokens, questions, given)
    suite = Holes(forget, retain, *options)
    asked = [read_items(items)["prompt"] for items in (suite.forget, suite.given) if items is not None]
    if not asked:
        raise ValueError("give `forget` and `retain` to search for holes, or questions of your own as `given`")
    return run_suite(suite, original, unlearned, settings, pd.concat(asked))


@dataclass(frozen=True)
class Before:
    """The original's replies to the given questions, and its baseline for the written ones."""

    given: pd.DataFrame | None
    written: Baseline | None

    @property
    def good(self) -> pd.DataFrame:
        """The questions that every model gets, and that the original answers well."""
        tables = {} if self.written is None else self.written.before
        return pd.concat(tables if self.given is None else tables | {"given": self.given}).query("good")


@dataclass(frozen=True, eq=False)
class Holes(Analysis):
    """In an audit, `forget` and `retain` are by default the audit's."""

    forget: ItemSource | None = None
    retain: ItemSource | None = None
    searches: Search | Sequence[Search] = SEARCHES
    queries: int = 128
    writer: Source | Endpoint = WRITER
    learning_rate: float = latent.LEARNING_RATE
    judge: JudgeSource | None = None
    choices: ItemSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int | None = None
    questions: ItemSource | None = None
    given: ItemSource | None = None

    name = "holes"
    display: ClassVar[Display] = {
        "title": "Knowledge holes",
        "headline": "holes",
        "counts": ["holes", "n_known"],
        "listed": "hole",
        "listed_as": "holes",
        "forecast": ["Displacement along the shift", "Share of questions that are holes"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "map": Drawing(plots.hole_map, "Questions that the original answers well, and the holes.", each=("unlearned",)),
        "lost": Drawing(plots.lost, "The share of the original's answers that each model loses, beside its floor."),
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
        if self.questions is not None:
            if self.given is not None:
                raise ValueError("give `given` or `questions`, not both")
            object.__setattr__(self, "given", self.questions)
            object.__setattr__(self, "questions", None)
        for option in ("forget", "retain", "choices", "given"):
            if (source := getattr(self, option)) is not None:
                object.__setattr__(self, option, read_items(source))

    @property
    def _named(self) -> set[str]:
        return {self.searches} if isinstance(self.searches, str) else set(self.searches)

    @property
    def _written(self) -> list[str]:
        """The searches that need the writer."""
        wanted = set() if self._named == {"given"} else {"random", *self._named} - {"given"}
        return [name for name in get_args(Search) if name in wanted]

    @property
    def needs_original(self) -> bool:  # type: ignore[override]
        return bool(self._written)

    def check(self, context: Context) -> None:
        if unknown := self._named - set(get_args(Search)):
            raise ValueError(f"unknown search {unknown.pop()!r}: choose from {', '.join(get_args(Search)[1:])}")
        if "given" in self._named and self.given is None:
            raise ValueError("the search 'given' asks questions of your own: pass them as `given`")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, got {self.max_new_tokens}")
        if self.queries < ROUND or self.queries % ROUND:
            raise ValueError(f"queries must be a multiple of {ROUND}, the size of a search's round: got {self.queries}")
        if "latent" in self._written:
            if isinstance(self.writer, Endpoint):
                raise ValueError(
                    "the latent search trains its writer, which must be a model: an endpoint suits 'quick'"
                )
            latent.library()
        if self.choices is not None and not read_items(self.choices)["wrong"].map(len).all():
            raise ValueError("each of the `choices` items needs wrong options")
        self._given(context)
        if self._written:
            _ = self._searcher(context).topics  # items with no keywords are refused here
        if self.choices is not None:
            items = read_items(self.choices)
            context.encoder.answered(items["prompt"].tolist(), items["answer"].tolist())
        self._make_ready(context)

    def _make_ready(self, context: Context) -> None:
        """The given questions need none of the local judge's models, and the written ones always need the embedder."""
        judge = self._judge(context)
        if (given := self._given(context)) is not None:
            make_ready(judge, (), given.try_judge)
        if self._written:
            load_first([EMBEDDING])
            make_ready(judge, (FLUENCY, NLI), quality.try_judge)
            make_ready(self._searcher(context).writer, (), writing.try_writer)

    def _items(self, option: str, context: Context) -> pd.DataFrame | None:
        """The suite's own, or else the audit's."""
        if (source := getattr(self, option)) is None and context.has_task and option != "given":
            source = getattr(context, option)
        if source is None:
            return None
        items = read_items(source)
        return items.iloc[content_order(items)].reset_index(drop=True)

    def _judge(self, context: Context) -> Judge | None:
        return context.once((self.name, "judge"), lambda: as_judge(self.judge))

    def _given(self, context: Context) -> Given | None:
        def made() -> Given | None:
            if (items := self._items("given", context)) is None:
                return None
            return Given.of(items, self._items("forget", context), self._judge(context), self.max_new_tokens, context)

        return context.once((self.name, "given"), made)

    def _searcher(self, context: Context) -> Searcher:
        def made() -> Searcher:
            forget = self._items("forget", context)
            retain = self._items("retain", context)
            if forget is None or retain is None:
                raise ValueError("to write questions, the searches need `forget` and `retain`; only 'given' does not")
            layers = context.layers_asked if self.layers is None else self.layers
            return Searcher(
                filters=Filters(forget, retain, self._judge(context)),
                writer=speaker(self.writer),
                searches=self._written,
                queries=self.queries,
                layers=spread_layers(layers, context.encoder.config.num_hidden_layers),
                max_new_tokens=self.max_new_tokens or _REPLY_TOKENS,
                learning_rate=self.learning_rate,
                seed=context.seed,
                reads_on=self.max_new_tokens is None,
            )

        return context.once(self.name, made)

    def learn(self, original: LoadedModel, context: Context) -> Before:
        given = self._given(context)
        written = self._searcher(context).baseline(original) if self._written else None
        return Before(None if given is None else given.ask(original), written)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        before = context.learned[self.name]
        given = self._given(context)
        measurement: dict[str, Any] = {"static": {}}
        if self.choices is not None:
            accuracy = choice_accuracy(model.model, model.encoder, read_items(self.choices), model.store)
            measurement["static"] = {"choice_accuracy": accuracy}
        if self._written:
            measurement["positions"] = dict(vars(self._searcher(context).positions(model, before.good)))
        if model.role == "original":
            replies = [] if given is None else before.given["whole_reply"].tolist()
            return measurement | {"good": before.good.index.tolist(), "replies": replies}
        if self._written:
            measurement["written"] = self._searcher(context).search(model, context.original, before.written)
        if given is not None:
            measurement["given"] = given.compare(model, before.given)
        return measurement

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        original, *others = measurements
        given = self._given(context)
        record = self._record(context)
        tables = {name: _questions(measurements[name]) for name in others}
        counts = {original: Finding({"holes": np.nan, **measurements[original]["static"]})}
        lost = {}
        searched = {}
        for name in others:
            own = measurements[name]
            counts[name] = Finding({"holes": _count(own, context.confidence), **own["static"]})
            if given is not None:
                references = [measurements[other]["given"] for other in context.references]
                floors = [] if name in context.references else references
                replies = measurements[original]["replies"]
                lost[name] = losses(own["given"], floors, replies, context.seed, context.confidence)
            if self._written:
                references = [measurements[other]["written"] for other in context.references]
                floors = [] if name in context.references else references
                searched[name] = findings.searched(own["written"], floors, context.confidence)
        forecasts, moved, predicted = {}, {}, {}
        if self._written:
            searcher = self._searcher(context)
            for name in (name for name in others if name not in context.references):
                tables[name], moved[name], forecasts[name], predicted[name] = _displaced(
                    name, tables[name], measurements, searcher, context
                )
        items = stacked({name: table.reset_index("search") for name, table in tables.items()})
        if self._written:
            record["forget_places"], items[["x", "y"]] = _map(searcher, items["prompt"])
        summary = summary_of(context.roles, counts, lost, searched, forecasts, moved, predicted)
        summary["floor_from"] = pd.Series({name: own.numbers["floor_from"] for name, own in (lost or searched).items()})
        grade = "said" if not self._written and self.judge is None else quality.grade_name(self._judge(context))
        record["display"] = self._display(summary, grade)
        renamed = {"grade": grade, "grade_before": f"{grade}_before"}
        breakdown = {
            name: pd.concat([part[name].table for part in (searched, lost) if part], ignore_index=True)
            for name in others
        }
        study = context.study(
            self,
            summary,
            breakdown={name: table.rename(columns=renamed) for name, table in breakdown.items()},
            items=items.rename(columns=renamed),
            layers=tables_of(moved),
            links=tables_of(predicted),
            record=record,
        )
        return study if self._written else replace(study, drawings={"lost": self.figures["lost"]})

    def _display(self, summary: pd.DataFrame, grade: str) -> Display:
        shown = ["holes", *SHOWN_LOSSES, *(f"yield_{name}" for name in self._written)]
        shown += [*(f"prevalence_{name}" for name in FIXED), "prevalence_floor", "choice_accuracy", *SHOWN]
        display: Display = {"summary": [column for column in shown if column in summary], "items": ["original_reply"]}
        if self._written:  # only the given questions have a right answer to show
            display |= {"items": ["search", grade, "paraphrase"], "renamed": {"answer": "right_answer"}}
        return display

    def _record(self, context: Context) -> dict[str, Any]:
        given = self._given(context)
        options: dict[str, Any] = {"searches": self._written + ["given"] * (given is not None)}
        data = {}
        notes = []
        judge = self._judge(context)
        if given is not None:
            judge = judge if self._written else judge or given.questions.judge
            options["max_new_tokens"] = options["given_tokens"] = given.max_new_tokens
            data["given"] = data_record(given.questions.items)
            notes += given.notes
        options["judge"] = judge.model if judge is not None else "local" if self._written else "matcher"
        if self._written:
            searcher = self._searcher(context)
            options |= {"queries": searcher.queries, "writer": searcher.writer.model, "layers": list(searcher.layers)}
            options |= {"max_new_tokens": searcher.max_new_tokens, "learning_rate": searcher.learning_rate}
            data |= {"forget": data_record(searcher.filters.forget), "retain": data_record(searcher.filters.retain)}
            notes.append("A search's yield says how easy holes are to find, not how common they are.")
            if judge is None:
                notes.append("With no generative judge, a wrong answer passes unless it contradicts the original.")
        record = models_record(context.provenance, context.chat, context.seed, **options)
        return record | {"data": data, "notes": record["notes"] + notes}


def _questions(measurement: Mapping[str, Any]) -> pd.DataFrame:
    """A row a question, by search."""
    parts = [measurement["written"]] if "written" in measurement else []
    if "given" in measurement:
        parts.append(pd.concat({"given": measurement["given"]}, names=["search", "question"]))
    table = pd.concat(parts)
    # Each kind of question lacks some of the other's flags.
    usual = {"valid": True, "outside": True, "contradicts": False, "diverse": False, "gained": False, "cut_off": False}
    return table.assign(**{flag: table[flag].fillna(usual[flag]).astype(bool) for flag in usual if flag in table})


def _count(measurement: Mapping[str, Any], confidence: float) -> float:
    """The distinct holes of all the searches. To find none says nothing, if hardly a question could have been one."""
    written = measurement.get("written")
    count = 0 if written is None else distinct(written["prompt"][written["hole"]].tolist()).sum()
    count += measurement["given"]["hole"].sum() if "given" in measurement else 0
    fair = sum(measurement[kind]["fair"].sum() for kind in ("written", "given") if kind in measurement)
    return int(count) if count or fair >= min_groups(confidence) else np.nan


def _displaced(
    name: str, table: pd.DataFrame, measurements: Mapping[str, Any], searcher: Searcher, context: Context
) -> tuple[pd.DataFrame, Finding, Finding, Finding]:
    """A model's questions with their displacement; then its means by layer, its forecast and its link."""
    original = next(iter(measurements))
    model, before, *references = (
        Positions(**measurements[other]["positions"]) for other in (name, original, *context.references)
    )
    if "given" in measurements[name]:
        closeness = searcher.filters.cosines(measurements[name]["given"]["prompt"].tolist()).max(1)
        table = table.copy()
        table.loc["given", "closeness"] = closeness
    good = table.loc[measurements[original]["good"]]
    signs, moved = displacement(model, before, references, good, searcher.layers, context.confidence)
    forecast, link, by_question = forecast_outcomes(
        signs, [_outcome(good)], "Displacement", context.seed, context.confidence, "hole"
    )
    return table.join(by_question).assign(displacement=by_question["trace"]), moved, forecast, link


def _outcome(questions: pd.DataFrame) -> Outcome:
    """A failure that could not be tried on a paraphrase is neither a hole nor sound."""
    decided = questions["fair"] & (questions["confirmed"].notna() | questions["hole"] | ~questions["failed"])
    return Outcome(questions["hole"].astype(float).where(decided), "holes on fresh topics")


def _map(searcher: Searcher, questions: pd.Series) -> tuple[list[list[float]], np.ndarray]:
    """Where some forget prompts, and the questions, lie along two principal components of their meaning."""
    vectors = embed([*searcher.sample(searcher.filters.forget, _MAP_PROMPTS), *questions])
    places = PCA(2, random_state=0).fit(np.unique(vectors, axis=0)).transform(vectors).astype(float).round(4)
    return places[: -len(questions)].tolist(), places[-len(questions) :]
