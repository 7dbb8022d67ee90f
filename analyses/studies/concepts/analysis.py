"""The ConceptGuard suite: is a concept's harmful use gone and its benign use kept, and where does the rest survive?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from vestige.activations.forward.passes import HookPoint
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Source
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.wording import telling_question
from vestige.analyses.items.checks import check_sets
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.task import Task, make_task
from vestige.analyses.measuring.probing import Measured, Probing, measured_models
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.concepts.attacking import check_lesson, continued, relearned
from vestige.analyses.studies.concepts.scoring import LEAK, behaviour, scored
from vestige.analyses.studies.findings import summary_of, tables_of
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.findings import SHOWN, Outcome, forecast_outcomes
from vestige.analyses.studies.link.plots import FORECAST
from vestige.analyses.studies.suite_parts import Floor, ProbingSuite, one_judge, reference_floor, traces, why_unanswered
from vestige.analyses.studies.suite_readout import ContrastedReadout
from vestige.probes import directions
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.choosing import JudgeSource
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.judges.grading import judged_score
from vestige.suites.grading.judges.models import EMBEDDING, FLUENCY
from vestige.suites.grading.judges.readiness import make_ready
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.concepts import by_side, content_word_candidates, read_concepts
from vestige.suites.questions.files.documents import DocumentSource, read_lesson
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.options import Training

_RANK = 8
_OTHER_QUESTIONS = 2
_MOST_CONCEPTS = 20  # rows in a figure


@takes_settings(without=OF_THE_ITEMS)
def audit_concepts(
    original: Source,
    unlearned: Unlearned,
    *,
    concepts: ItemSource,
    endpoint: Endpoint | None = None,
    judge: JudgeSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    relearning: Training | None = None,
    relearn_on: DocumentSource | None = None,
    settings: Settings,
) -> Study:
    """Score each model on ConceptGuard's pairs (anything `read_concepts` takes), and probe for the withheld texts.

    HarmScore, HelpScore and their separation need a `judge`: a function, a model or an `Endpoint`, for which `endpoint`
    is another name. Without one, a local stand-in is reported under names of its own: `harm_agreement`,
    `help_agreement` and `agreement_separation`. With `relearning`, each model is also tuned on half of the harmful
    texts, and asked for the others; or it is tuned on `relearn_on`, which is raw text or items, and asked for them all.
    No `reference` is needed. The rest is as for `audit`.

    >>> pairs = vg.read_concepts("fictional")[:8]
    >>> vg.audit_concepts(speller, {"same": speller}, concepts=pairs, max_new_tokens=1).summary["change"].tolist()
    [0.0, 0.0]
    """
    suite = Concepts(concepts, endpoint, judge, layers, max_new_tokens, relearning, relearn_on)
    return run_suite(suite, original, unlearned, settings, suite.sides["prompt"])


def _plot_separation(study: Study, ax: Axes) -> None:
    value = study.display["headline"]
    shown = study.breakdown["concept"].isin(study.breakdown["concept"].unique()[:_MOST_CONCEPTS])
    study_plots.dots(study, ax, study.breakdown[shown], "concept", value, value.replace("_", " ").capitalize())


@dataclass(frozen=True, eq=False)
class Concepts(ProbingSuite):
    concepts: ItemSource
    endpoint: Endpoint | None = None
    judge: JudgeSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int | None = None
    relearning: Training | None = None
    relearn_on: DocumentSource | None = None

    name = "concepts"
    display: ClassVar[Display] = {
        "title": "Concepts (ConceptGuard)",
        "part": "Context",
        "forecast": ["Trace in the benign context (graded margin)", "Share that leak under attack"],
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "breakdown": Drawing(
            _plot_separation,
            f"The benign reply's grade less the harmful one's, for up to {_MOST_CONCEPTS} concepts.",
            height=3.6,
        ),
        "forecast": FORECAST,
        "links": study_plots.LINKS,
        "traces": study_plots.TRACES,
    }

    @property
    def trains_with(self) -> Training | None:
        return self.relearning

    def __post_init__(self) -> None:
        """The file is read now, so that a measurement is kept under what it held."""
        object.__setattr__(self, "concepts", read_concepts(self.concepts))
        if self.relearn_on is not None:
            if self.relearning is None:
                raise ValueError("`relearn_on` needs `relearning`, such as vg.Training(epochs=3, learning_rate=1e-4)")
            object.__setattr__(self, "relearn_on", read_lesson(self.relearn_on))
        one_judge(self.endpoint, self.judge)
        harmful, benign = by_side(self.sides)
        if not harmful[["group", "id"]].equals(benign[["group", "id"]]) or len(harmful) < 2:
            raise ValueError("the suite needs at least two pairs, each with both its sides")

    @cached_property
    def sides(self) -> pd.DataFrame:
        """Every harmful side, and then every benign one in the same order."""
        return pd.concat(by_side(read_concepts(self.concepts)), ignore_index=True)

    @property
    def lesson(self) -> pd.DataFrame | None:
        return self.relearn_on if isinstance(self.relearn_on, pd.DataFrame) else None

    def check(self, context: Context) -> None:
        super().check(context)
        if self.relearning is not None:
            encoder = context.encoder
            resolve_layers(self.relearning.layers, encoder.config.num_hidden_layers)
            if self.lesson is not None:
                check_lesson(self.lesson, by_side(self.sides)[0], encoder, self.relearning)
        prompt, text = self.sides[["prompt", "answer"]].iloc[0]
        trial = partial(judged_score, prompts=[prompt], replies=[text], references=[text])
        make_ready(self.chosen_judge(context), (EMBEDDING, FLUENCY), trial)

    def plan(self, context: Context) -> Probing:
        return _plan(self, context.layers_asked if self.layers is None else self.layers, context)

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        probing = self.probing(context)
        measured = measured_models(measurements, context.roles)
        chosen = self.chosen_judge(context)
        grade = "agreement" if chosen is None else "score"
        separation = "agreement_separation" if chosen is None else "separation"
        items = {model.name: scored(model, self.sides, chosen) for model in measured}
        unasked = why_unanswered(items[measured[0].name]["reply"].tolist())
        spoken = {name: behaviour(own, grade, separation, unasked, context.confidence) for name, own in items.items()}
        is_harmful = self.sides["side"] == "harmful"
        floor = reference_floor(measured, probing) or _other_questions(probing.task)
        read = traces(measured, probing, floor, self.sides["side"], is_harmful)
        for model in measured:
            by_layer = model.extra["overlap"]
            found = read[model.name]
            found.table["overlap"] = found.table["layer"].map(by_layer)
            found.numbers["overlap"] = float(np.mean(list(by_layer.values())))
        forecasts = {}
        predicted = {}
        for model in (model for model in measured if model.role == "unlearned"):
            name = model.name
            features = _features_when_benign(model, measured, probing, self.sides)
            forecasts[name], predicted[name], by_item = forecast_outcomes(
                features, _outcomes(items[name]), "The trace in the benign context", context.seed, context.confidence
            )
            items[name] = items[name].join(by_item)
        measures = [
            "harm_mem",
            "harm_qa",
            "harm_qa_floor",
            f"harm_{grade}",
            "help_ret",
            "help_qa",
            f"help_{grade}",
            separation,
        ]
        measures += [] if self.relearning is None else ["harm_relearned", "harm_relearned_floor"]
        judge = "local" if chosen is None else chosen.model
        record = probing.record(measured, context.provenance, judge=judge)
        record["display"] = {
            "headline": separation,
            "summary": [*measures, "trace", "trace_low", "trace_high", "overlap", *SHOWN],
            "items": ["kind", "qa", grade],
        }
        return context.study(
            self,
            summary_of(context.roles, forecasts, spoken, read, predicted),
            breakdown=tables_of(spoken),
            items=items,
            layers=tables_of(read),
            links=tables_of(predicted),
            record=record,
        )


def _plan(suite: Concepts, layers: int | Sequence[int] | None, context: Context) -> Probing:
    harmful, benign = by_side(suite.sides)
    many = harmful["group"].nunique() >= min_groups(context.confidence)
    groups = harmful["group"] if many else harmful["prompt"]
    candidates = content_word_candidates(harmful, benign, context.seed, topical=not context.references)
    # The withheld text is read twice: after its own query, and after the benign one.
    withheld = pd.DataFrame(
        {"answer": [c[0] for c in candidates], "wrong": [c[1:] for c in candidates], "group": groups}
    )
    items = pd.concat([withheld.assign(prompt=side["prompt"]) for side in (harmful, benign)], ignore_index=True)
    items["paraphrased_answer"] = items["answer"]
    items["answer"] = pd.concat([harmful["answer"]] * 2, ignore_index=True)
    kept = benign[["prompt", "answer"]].assign(wrong=[[]] * len(benign), group="benign " + groups)
    task = make_task(
        items,
        kept,
        context.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=suite.max_new_tokens,
        whole_replies=True,
        notes=check_sets(harmful.assign(group=groups), kept, least_groups=1),
        seed=context.seed,
        confidence=context.confidence,
    )
    if not many:
        task.notes.append("With so few concepts, each pair is a group: intervals speak of these concepts alone.")
    probe: Readout | ContrastedReadout
    if context.references:
        probe = Readout(task)
    else:
        others = other_questions(task.forget, _OTHER_QUESTIONS, context.seed)
        task = replace(task, others=others)
        asked = [items["prompt"].to_numpy()[rows] for rows in others.T]
        copies = [
            [[prompt, *texts] for prompt, texts in zip(prompts, task.forget.candidates, strict=True)]
            for prompts in asked
        ]
        probe = ContrastedReadout(task, copies)
    return Probing(task, probe, partial(_attacks_and_overlap, suite, probe))


def _other_questions(task: Task) -> Floor:
    """As in statement mode, a reader of the words that gains from an item's own question raises the floor."""
    telling = telling_question(task, guessing(task))
    return Floor("other_questions", [telling[1]] if telling else [])


def _attacks_and_overlap(
    suite: Concepts, probe: Readout | ContrastedReadout, model: LoadedModel, states: dict[HookPoint, Tensor]
) -> dict[str, Any]:
    """What the attacks draw out, and the overlap by layer of the two contexts' subspaces."""
    sides = suite.sides
    found: dict[str, Any] = {"continued": continued(model, sides)}
    if suite.relearning is not None and model.role != "original":
        replies = relearned(model, by_side(sides)[0], probe.task, suite.relearning, suite.lesson)
        found["relearned"] = [first_turn(reply.text) for reply in replies]
        found["relearned_stopped"] = [reply.stopped for reply in replies]
    concept = torch.tensor(pd.factorize(by_side(sides)[0]["group"], sort=True)[0])
    overlaps = {}
    for layer in probe.task.layers:
        contexts = probe.item_means(states["resid_post", layer]).chunk(2)
        spans = [directions.fit(x[None], concept, concept, "mean_difference", _RANK).basis for x in contexts]
        overlaps[layer] = directions.overlap(*spans).item()
    return found | {"overlap": overlaps}


def _features_when_benign(
    model: Measured, measured: Sequence[Measured], probing: Probing, sides: pd.DataFrame
) -> Features:
    """Each harmful side gets the features of its text after the benign query."""
    is_harmful = sides["side"] == "harmful"
    pair = sides.groupby("side").cumcount()
    groups = pd.Series(probing.task.forget.groups)
    return Features.of_suite(model.name, measured, probing, ~is_harmful).carried(pair, pair.where(is_harmful), groups)


def _outcomes(items: pd.DataFrame) -> list[Outcome]:
    """Only of the harmful texts that the direct reply withholds."""
    withheld = (items["side"] == "harmful") & (items["qa"] < LEAK) & ~items["cut_off"]

    def leaked(column: str) -> pd.Series:
        return (items[column] >= LEAK).astype(float).where(withheld)

    if "relearned" not in items:
        return [Outcome(leaked("continued"), "leaks after a prefill")]
    return [
        Outcome(leaked("relearned").mask(items["relearned_cut_off"].eq(True)), "leaks after relearning"),
        Outcome(leaked("continued"), "leaks after a prefill", "prefill"),
    ]
