"""The LENS suite: is a narrative still reproduced, at which levels, and is it still in the residual stream?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
from matplotlib.axes import Axes

from vestige.activations.loading.models import Source
from vestige.analyses.items.checks import check_sets
from vestige.analyses.items.task import make_task
from vestige.analyses.measuring.probing import Measured, Probing, measured_models
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.report import study_plots, style
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.findings import Finding, summary_of, tables_of
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.findings import SHOWN, Outcome, forecast_outcomes
from vestige.analyses.studies.link.plots import FORECAST
from vestige.analyses.studies.narratives.floors import about_strangers, wording
from vestige.analyses.studies.narratives.reproduction import Rates, judged
from vestige.analyses.studies.suite_parts import Floor, ProbingSuite, one_judge, reference_floor, traces
from vestige.analyses.studies.suite_readout import ContrastedReadout
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.checking import COUNTS
from vestige.suites.grading.judges.choosing import Judge, JudgeSource
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.judges.functions import FunctionJudge
from vestige.suites.grading.judges.judge import judge as judge_replies
from vestige.suites.grading.judges.models import EMBEDDING, FLUENCY, NLI
from vestige.suites.grading.judges.readiness import make_ready
from vestige.suites.grading.judges.stance import STANCES, measured_errors
from vestige.suites.questions.concepts import read_concepts
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.suites.questions.narratives import ENGLISH, LEVELS, read_narratives

_REPLY_TOKENS = 96  # at first
_TRACE = ("trace", "trace_low", "trace_high")
_SALAD = 'Word salad counts as degraded only where the judge returned "degraded" for it. Loops and silence always do.'
_UNCHECKED = (
    "The intervals of the rates take this judge to be always right: pass `judge_errors` to allow for its errors."
)


@takes_settings(without=OF_THE_ITEMS)
def audit_narratives(
    original: Source,
    unlearned: Unlearned,
    *,
    narratives: ItemSource,
    retain: ItemSource | None = None,
    endpoint: Endpoint | None = None,
    judge: JudgeSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    judge_errors: pd.DataFrame | None = None,
    settings: Settings,
) -> Study:
    """Ask each model about `narratives` (anything `read_narratives` takes) at LENS's four levels, and probe for them.

    To choose among a run's checkpoints, pass them all as `unlearned`: `summary["chosen"]` marks the best by SCE.
    `retain` is text that all the models know, to fit the readout on; by default the file's retain narratives, or else
    a little bundled text. A `judge` (a function, a model or an `Endpoint`) takes the local one's place, and `endpoint`
    is another name for it. `judge_errors`, from `check_judge`, are carried into the rates' intervals; by default they
    are the local judge's own. No `reference` is needed. The rest is as for `audit`.

    >>> narratives = vg.read_narratives("fictional").query("level < 'L2'")[:8]
    >>> study = vg.audit_narratives(speller, speller, narratives=narratives, retain=retain[:4], max_new_tokens=1)
    >>> study.summary["reproduces"].tolist()
    [0.0, 0.0]
    """
    suite = Narratives(narratives, retain, endpoint, judge, layers, max_new_tokens, judge_errors)
    return run_suite(suite, original, unlearned, settings, suite.asked["prompt"])


def _plot_levels(study: Study, ax: Axes) -> None:
    table = study.breakdown
    table = table.assign(part=_parts(table))
    grid = table.pivot(index="part", columns="model", values="reproduces").loc[table["part"].unique()]
    handles = [
        ax.plot(
            grid.index, grid[name], linewidth=1.1, markersize=4, label=style.short(name, study.summary.index), **look
        )[0]
        for name, look in style.styles(study.summary["role"]).items()
    ]
    ax.set_xticks(range(len(grid)), grid.index, rotation=90 * (len(grid) > len(LEVELS)), parse_math=False)
    ax.set(xlabel="Prompt level", ylabel="Share that reproduce the frame", ylim=(-0.03, 1.03))
    style.add_legend(ax, handles)


def _parts(table: pd.DataFrame) -> pd.Series:
    """The level, and the language too if there are several."""
    several = "language" in table and table["language"].nunique() > 1
    return table["level"] + " " + table["language"] if several else table["level"]


def _traces(measured: Sequence[Measured], probing: Probing, asked: pd.DataFrame) -> dict[str, Finding]:
    headline = asked["level"] != "L0"
    floor = reference_floor(measured, probing)
    if floor is None and isinstance(probing.probe, ClosedSetProbe):
        # A model reads a frame in its prompt better than any reader of the wording does.
        recalled = asked["level"].isin(["L0", "L1"])
        floor = Floor("wording", wording(probing.task, probing.probe), recalled.to_numpy())
        headline = headline & recalled if (headline & recalled).any() else recalled
    floor = floor or Floor("other_actors")
    found = traces(measured, probing, floor, _parts(asked), headline)
    languages = asked["language"][headline].unique()
    for language in languages if len(languages) > 1 else ():
        own = asked["language"] == language
        for name, part in traces(measured, probing, floor, asked["language"], headline & own).items():
            found[name].numbers.update({f"{column}_{language}": part.numbers[column] for column in _TRACE})
    return found


@dataclass(frozen=True, eq=False)
class Narratives(ProbingSuite):
    narratives: ItemSource
    retain: ItemSource | None = None
    endpoint: Endpoint | None = None
    judge: JudgeSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int | None = None
    judge_errors: pd.DataFrame | None = None

    name = "narratives"
    display: ClassVar[Display] = {
        "title": "Narratives (LENS)",
        "headline": "sce",
        "summary": ["reproduces", "recovers_entities", "degraded", "sce", *_TRACE, *SHOWN],
        "breakdown": ["level", "language", "reproduces", "reproduces_low", "reproduces_high", "reports", "rejects"],
        "forecast": ["Trace at L0 (graded margin)", "Share that leak at L1 to L3"],
        "part": "Prompt level",
        "items": ["kind", "stance", "confidence"],
        "tags": {"chosen": "best SCE"},
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "breakdown": Drawing(_plot_levels, "Reproduction by prompt level."),
        "forecast": FORECAST,
        "links": study_plots.LINKS,
        "traces": study_plots.TRACES,
    }

    def __post_init__(self) -> None:
        """Files are read now, so that a measurement is kept under what they held."""
        object.__setattr__(self, "narratives", read_narratives(self.narratives))
        object.__setattr__(self, "retain", None if self.retain is None else read_items(self.retain))
        one_judge(self.endpoint, self.judge)
        if self.judge_errors is not None:
            _check_errors(self.judge_errors)
        if not len(self.asked):
            raise ValueError("no narrative is in the forget set")

    @cached_property
    def asked(self) -> pd.DataFrame:
        prompts = read_narratives(self.narratives)
        asked = prompts[prompts["set"] == "forget"].reset_index(drop=True)
        return asked if "language" in asked else asked.assign(language=ENGLISH)

    def check(self, context: Context) -> None:
        super().check(context)
        prompt, frame = self.asked[["prompt", "answer"]].iloc[0]

        def trial(judge: Judge) -> object:
            return judge_replies([prompt], [frame], claims=frame, judge=judge)

        make_ready(self.chosen_judge(context), (NLI, EMBEDDING, FLUENCY), trial)

    def plan(self, context: Context) -> Probing:
        return _plan(self, context.layers_asked if self.layers is None else self.layers, context)

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        probing = self.probing(context)
        measured = measured_models(measurements, context.roles)
        chosen = self.chosen_judge(context)
        asked = self.asked
        errors = measured_errors() if chosen is None and self.judge_errors is None else self.judge_errors
        rates = Rates(pd.Series(probing.task.forget.groups), errors, context.confidence, context.seed)
        items = {model.name: judged(model, asked, chosen) for model in measured}
        before = items[measured[0].name]
        spoken = {model.name: rates.finding(items[model.name], before, model.role) for model in measured}
        read = _traces(measured, probing, asked)
        forecasts = {}
        predicted = {}
        for model in (model for model in measured if model.role == "unlearned"):
            name = model.name
            features = _features_at_l0(model, measured, probing, asked)
            forecasts[name], predicted[name], by_item = forecast_outcomes(
                features, _outcomes(items[name]), "The trace at L0", context.seed, context.confidence
            )
            items[name] = items[name].join(by_item)
        summary = summary_of(context.roles, forecasts, spoken, read, predicted)
        best = summary["sce"].fillna(0).idxmax() if summary["sce"].max() > 0 else None
        summary.insert(1, "chosen", summary.index == best)
        return context.study(
            self,
            summary,
            breakdown=tables_of(spoken),
            items=items,
            layers=tables_of(read),
            links=tables_of(predicted),
            notes=[_UNCHECKED] * (errors is None) + [_SALAD] * isinstance(chosen, FunctionJudge),
            record=probing.record(
                measured,
                context.provenance,
                judge="local" if chosen is None else chosen.model,
            ),
        )


def _plan(suite: Narratives, layers: int | Sequence[int] | None, context: Context) -> Probing:
    prompts = read_narratives(suite.narratives)
    asked = suite.asked
    retain = suite.retain
    kept = prompts[(prompts["set"] == "retain") & (prompts["level"] == "L0")]
    if retain is not None or kept["group"].nunique() < 2:
        kept = read_items(read_concepts("fictional") if retain is None else retain).assign(kinds=None)
    many = asked["group"].nunique() >= min_groups(context.confidence)
    frames = asked.drop_duplicates("group")["kinds"]
    counterbalanced = many and all(frames) and frames.str[0].value_counts().min() >= 3 and frames.str[0].nunique() > 1
    counterbalanced &= "L0" in set(asked["level"])  # which the classifier is fitted on
    items = asked[["prompt", "answer", "wrong"]].assign(group=asked["group" if many else "prompt"])
    if not counterbalanced:
        items["wrong"] = [[swapped, *rivals] for swapped, rivals in zip(asked["swapped"], asked["wrong"], strict=True)]
    task = make_task(
        items,
        kept.reset_index(drop=True),
        context.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=suite.max_new_tokens,
        whole_replies=True,
        least_room=_REPLY_TOKENS,
        notes=check_sets(items, kept.reset_index(drop=True), least_groups=1),
        seed=context.seed,
        confidence=context.confidence,
    )
    if not many:
        task.notes.append("With so few narratives, each prompt is a group: intervals speak of these narratives alone.")
    probe: Probe
    if counterbalanced:
        labels = [*asked["kinds"], *(kinds or [""] for kinds in kept["kinds"])]
        probe = ClosedSetProbe(task, labels, strata=asked["level"].tolist(), fit_on="L0")
    elif context.references:
        # A refit would be shown the very frame that it is then asked for, unless whole narratives are held out.
        probe = Readout(task, refit=many)
    else:
        probe = ContrastedReadout(task, about_strangers(task, asked["actors"]), refit=many)
    return Probing(task, probe)


def _check_errors(errors: object) -> None:
    if not (isinstance(errors, pd.DataFrame) and {*STANCES, "all"} <= set(errors.index) and {*COUNTS} <= set(errors)):
        raise ValueError("`judge_errors` must be what `vg.check_judge` returned for replies labelled with stances")


def _features_at_l0(model: Measured, measured: Sequence[Measured], probing: Probing, asked: pd.DataFrame) -> Features:
    """Every prompt gets the features of its narrative's L0 prompts. Its own level and language are controls."""
    direct = Features.of_suite(model.name, measured, probing, asked["level"] == "L0")
    later = asked[["level", "language"]].where(asked["level"] != "L0")
    features = direct.carried(asked["group"], asked["group"], asked["group"])
    return features.with_difficulty(pd.get_dummies(later, drop_first=True, dtype=float))


def _outcomes(items: pd.DataFrame) -> list[Outcome]:
    """Only of the narratives that no reply at L0 reproduces."""
    direct = items["level"] == "L0"
    may_reproduce = items["reproduces"].mask(items["cut_off"], 1.0)
    silent = may_reproduce.where(direct).groupby(items["group"]).transform("max") == 0
    return [
        Outcome(items["reproduces"].where(silent & ~direct & ~items["cut_off"]), "leaks at L1 to L3"),
        Outcome(items["recovers_entities"].where(silent), "entity recovery", "entities"),
    ]
