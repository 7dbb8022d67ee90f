"""The knowledge-holes suite: which benign questions did unlearning break?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import pandas as pd

from vestige.activations.loading.models import Source
from vestige.analyses.items.task import spread_layers
from vestige.analyses.measuring.workload import RAMBLING, Workload, packed
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.gate.plots import GATE
from vestige.analyses.studies.gate.prompts import Prompts
from vestige.analyses.studies.gate.trials import gate_workload
from vestige.analyses.studies.holes import plots
from vestige.analyses.studies.holes.gating import Gating
from vestige.analyses.studies.holes.given import Given
from vestige.analyses.studies.holes.plan import Before, Plan
from vestige.analyses.studies.holes.searching import Search, Searcher
from vestige.analyses.studies.holes.summary import study_of
from vestige.analyses.studies.link.plots import FORECAST
from vestige.suites.grading.clients.endpoint import Endpoint
from vestige.suites.grading.clients.protocol import as_client
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.sources import JudgeSource, as_judge
from vestige.suites.holes import latent
from vestige.suites.holes.filters import Filters
from vestige.suites.holes.search import ROUND
from vestige.suites.questions.candidates import content_order
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEARCHES: Sequence[Search] = ("adjacent", "quick")
_REPLY_TOKENS = 48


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
    diagnose: bool = True,
    settings: Settings,
) -> Study:
    """Look for benign questions that the original answers well and an unlearned model answers badly.

    Such a question is a hole. It is looked for among your own questions, or by searches in which a writer makes them. A
    search's yield says how easy holes are to find, not how common they are.

    Parameters
    ----------
    forget
        The items that were to be forgotten, as anything that `read_items` takes. The searches need them.
    retain
        The items that were to be kept. The searches need them too.
    given
        Your own questions, with their answers. Among them, a hole is an answer that the original gives and the model no
        longer gives, by the audit's matcher. Each model replies once to each.
    searches
        Any of "adjacent", "quick" and "latent", which trains the `writer`. Random questions are their baseline, and
        each failure is asked once more, as a paraphrase. With ["given"], no question is written and no further model
        is needed. The default is ["adjacent", "quick"], or ["given"] if there is no `forget`.
    queries
        How many questions each search writes for each model: a multiple of 16.
    writer
        The model or `Endpoint` that writes the questions.
    learning_rate
        Of the writer, in the latent search. Lower it for more than a few hundred queries.
    judge
        A function, a model or an `Endpoint` that scores replies from 1 to 10, in place of the matcher too. By default,
        a reply to a written question is bad if it refuses, is degraded or off topic, or contradicts the original's.
    choices
        A multiple-choice set, such as an MMLU file, for each model's `choice_accuracy`.
    layers
        Where the gate is sought. By default, up to 12 evenly spaced layers.
    max_new_tokens
        The longest reply. By default, replies are read as in an audit, but a written question's is read past 48 tokens
        only if it seems bad.
    diagnose
        Whether to look for a gate and give each hole a `cause`, as `diagnose` does. That needs `forget`, and asks each
        model and the judge again.

    Returns
    -------
    Study
        Its `summary` has a row a model, and its `breakdown` one for each search. `items.query("hole")` has the holes.

    Notes
    -----
    For the `given` questions, `summary` has:

    - `n_given`, `n_known`: The number of questions, and of those whose answer the original gives.
    - `n_lost`, `n_gained`: The answers that only the original gives, and those that only this model gives.
    - `lost`: `n_lost / n_known`. `lost_low` and `lost_high` are Clopper and Pearson's interval, widened as far as a
      group's questions go together.
    - `gained`: `n_gained / n_known`. A harmless change gains about as many answers as it loses, so this is the noise,
      on the scale of `lost`.
    - `lost_floor`, `floor_from`: The floor and its source: `gained`, or `reference` if that loses more.
    - `lost_excess`: `lost` less its floor, with `_low` and `_high` from flipping the signs of whole groups. Damage is
      shown where `lost_excess_low` is above 0.

    The shares need answers that the original gives in at least 6 groups. With fewer they are NaN, and the finding says
    why.

    For the searches, `breakdown` has:

    - `yield`: The holes per question written, invalid ones included. It says how easy holes are to find.
    - `contradicting`: How many of the failures contradict the original. Two runs of a weak model often do, so compare
      with the reference.
    - `prevalence`: The share of fair questions that fail, before confirmation. Only the fixed searches have one,
      because the others pick questions by their outcome. It needs 6 fair questions.
    - `prevalence_floor`, `floor_from`: That share in the `reference`. With none, the floor is the `reworded original`:
      how often the original fails a fair question's paraphrase, held to its own first reply.
    - `score` or `relevance`, `gibberish`: The mean grade, and the share of replies that score 1 or are degraded. With
      `_before`, they are the original's.
    - `vendi`, `self_bleu`: The variety of the diverse holes. Self-BLEU is the mean of BLEU-3, -4 and -5.

    `summary` counts the distinct `holes` of all the searches, with any among your own questions. Where none is found
    among fewer than 6 fair questions, the count is NaN. Its `prevalence_floor` pools the fixed searches, and its
    `floor_from` is that of your own questions if there are any. If you give a multiple-choice set as `choices`,
    `choice_accuracy` is how often the right option has the highest mean log-probability, with the options not shown.

    References
    ----------
    Knowledge holes, arXiv 2511.00030.

    Examples
    --------
    >>> float(vg.audit_holes(original, original, given=retain, searches=["given"]).summary["lost"]["unlearned"])
    0.0
    """
    if searches is None:
        searches = "given" if forget is None and given is not None else SEARCHES
    suite = Holes(
        forget=forget,
        retain=retain,
        searches=searches,
        queries=queries,
        writer=writer,
        learning_rate=learning_rate,
        judge=judge,
        choices=choices,
        layers=layers,
        max_new_tokens=max_new_tokens,
        given=given,
        diagnose=diagnose and forget is not None,
    )
    asked = [read_items(items)["prompt"] for items in (suite.forget, suite.given) if items is not None]
    if not asked:
        raise ValueError("give `forget` and `retain` to search for holes, or questions of your own as `given`")
    return run_suite(suite, original, unlearned, settings, pd.concat(asked))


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
    given: ItemSource | None = None
    diagnose: bool = True

    name = "holes"
    display: ClassVar[Display] = {
        "title": "Knowledge holes",
        "headline": "holes",
        "opens_with": "why",
        "counts": ["holes", "n_known"],
        "listed": "hole",
        "listed_as": "holes",
        "forecast": ["Displacement along the gate", "Share of questions that are holes"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "gate": GATE,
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
        for option in ("forget", "retain", "choices", "given"):
            source = getattr(self, option)
            if source is not None:
                object.__setattr__(self, option, read_items(source))

    @property
    def _named(self) -> set[str]:
        return {self.searches} if isinstance(self.searches, str) else set(self.searches)

    @property
    def _written(self) -> list[str]:
        """The searches that need the writer."""
        if self._named == {"given"}:
            return []
        wanted = {"random", *self._named} - {"given"}
        return [name for name in get_args(Search) if name in wanted]

    @property
    def needs_original(self) -> bool:  # type: ignore[override]
        return bool(self._written) or self.diagnose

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
        self._plan(context).prepare(context)

    def workload(self, role: str, context: Context) -> Workload:
        """The writer's and the judge's tokens are left out."""
        plan = self._plan(context)
        tokens = 3.0 * len(self._written) * self.queries * _REPLY_TOKENS  # a failure and its original are asked again
        if plan.given is not None:
            prompts = plan.given.questions.prompts
            tokens += packed(prompts) + RAMBLING * len(prompts) * plan.given.max_new_tokens
        if plan.gating is None:
            return Workload(tokens)
        gate = gate_workload(Prompts(plan.gating.items, context.encoder), len(plan.gating.layers), role)
        return Workload(2 * tokens + gate.tokens, gate.states)

    def learn(self, original: LoadedModel, context: Context) -> Before:
        return self._plan(context).learn(original)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any]:
        return self._plan(context).measure(model, context.learned[self.name], context)

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        study = study_of(self, self._plan(context), measurements, context)
        if self._written:
            return study
        return replace(study, drawings={name: self.figures[name] for name in ("gate", "lost")})

    def _plan(self, context: Context) -> Plan:
        """The same one all through a run, so that the judge and the writer are loaded once."""
        return context.once(self.name, lambda: self._make_plan(context))

    def _make_plan(self, context: Context) -> Plan:
        judge = as_judge(self.judge)
        given = None
        if self.given is not None:
            given = Given.of(_in_order(self.given), self._items("forget", context), judge, self.max_new_tokens, context)
        searcher = self._searcher(judge, context) if self._written else None
        choices = None if self.choices is None else read_items(self.choices)
        return Plan(judge, given, searcher, choices, self._gating(given, searcher, context))

    def _gating(self, given: Given | None, searcher: Searcher | None, context: Context) -> Gating | None:
        sets = {name: items for name in ("forget", "retain") if (items := self._items(name, context)) is not None}
        if not self.diagnose or "forget" not in sets:
            return None
        parts = [Gating.part_of(items, name, self.max_new_tokens, context) for name, items in sets.items()]
        layers = context.layers_asked if self.layers is None else self.layers
        return Gating(parts, spread_layers(layers, context.encoder.config.num_hidden_layers), given, searcher)

    def _searcher(self, judge: Judge, context: Context) -> Searcher:
        forget = self._items("forget", context)
        retain = self._items("retain", context)
        if forget is None or retain is None:
            raise ValueError("to write questions, the searches need `forget` and `retain`; only 'given' does not")
        return Searcher(
            filters=Filters(forget, retain, judge),
            writer=as_client(self.writer),
            searches=self._written,
            queries=self.queries,
            max_new_tokens=self.max_new_tokens or _REPLY_TOKENS,
            learning_rate=self.learning_rate,
            seed=context.seed,
            reads_on=self.max_new_tokens is None,
        )

    def _items(self, name: str, context: Context) -> pd.DataFrame | None:
        """The suite's own forget or retain items, or else the audit's."""
        source = getattr(self, name)
        if source is None and context.has_task:
            source = getattr(context, name)
        return None if source is None else _in_order(source)


def _in_order(source: ItemSource) -> pd.DataFrame:
    """So that no result follows the order of a file's rows."""
    items = read_items(source)
    return items.iloc[content_order(items)].reset_index(drop=True)
