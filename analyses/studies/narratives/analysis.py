"""The LENS suite: is a narrative still reproduced, at which levels, and is it still in the residual stream?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd

from vestige.activations.loading.models import Source
from vestige.analyses.measuring.probing import Measured, Probing
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report import study_plots
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.settings import OF_THE_ITEMS, Settings
from vestige.analyses.run.single import run_suite
from vestige.analyses.studies.findings import summary_of, tables_of
from vestige.analyses.studies.gate.erasure import Answers
from vestige.analyses.studies.gate.explanation import GATE_COLUMNS, explained, findings_of
from vestige.analyses.studies.gate.plots import GATE
from vestige.analyses.studies.gate.prompts import Prompts
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.findings import SHOWN, Outcome, forecast_outcomes
from vestige.analyses.studies.link.plots import FORECAST
from vestige.analyses.studies.narratives import plots
from vestige.analyses.studies.narratives.gate_prompts import gate_prompts
from vestige.analyses.studies.narratives.probing import TRACE_COLUMNS, frame_traces, plan_probing
from vestige.analyses.studies.narratives.reproduction import Rates, judged
from vestige.analyses.studies.suite_parts import ProbingSuite, probed_models
from vestige.suites.grading.judges.checking import COUNTS
from vestige.suites.grading.judges.sources import JudgeSource, as_judge
from vestige.suites.grading.judges.stances import STANCE
from vestige.suites.grading.standins.stance import STANCES, measured_errors
from vestige.suites.questions.concepts import read_concepts
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.suites.questions.narratives import ENGLISH, read_narratives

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
    judge: JudgeSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    judge_errors: pd.DataFrame | None = None,
    diagnose: bool = True,
    settings: Settings,
) -> Study:
    """Ask each model about narratives at LENS's four levels, and probe for their frames.

    A model that stops reproducing a frame has not been shown to have lost it: see the trace. No `reference` is needed.
    To choose among a run's checkpoints, pass them all as `unlearned`.

    Parameters
    ----------
    narratives
        Anything that `read_narratives` takes.
    retain
        Text that all the models know, to fit the probe on. By default the file's retain narratives, or else a little
        bundled text.
    judge
        A function, a model or an `Endpoint`, as for `judge`. The default runs locally, and reads English only.
    layers
        The layers to read. By default, up to 12 evenly spaced ones.
    max_new_tokens
        The longest reply. By default, each reply is read to its end.
    judge_errors
        What `check_judge` returned for this judge, which is carried into the rates' intervals. The local judge has its
        own by default, and any other is taken to be always right.
    diagnose
        Whether to look for a gate and give each leak a `cause`, as `diagnose` does. That asks each model, and the
        judge, about three times as much.

    Returns
    -------
    Study
        Its `summary` has a row a model, in which `chosen` marks the best by SCE. Its `breakdown` is by level.

    Notes
    -----
    The study gives the judge's rates of `reproduces`, `reports`, `rejects`, `refuses` and `degraded`, overall and by
    level. `recovers_entities` is the share of L3 replies that name every actor. A weak model can reproduce the frame at
    L2 and L3 by copying the prompt, so compare with the reference.

    The three stances' rates and `sce` have intervals (`_low`, `_high`), which allow for the sampling of narratives and
    for the judge's errors.

    `sce` is `max(b - a, 0) / max(b, 1) * (1 - d/N)^2`, where `b` of `N` replies reproduce the frame in the original,
    `a` do now, and `d` are degraded. It needs 6 replies in which the original reproduces the frame. It and the overall
    rates also need half of the replies to be judged. Otherwise they are NaN, and the finding says why. Replies are read
    to their end, from a first length of 96 tokens. If you pass all of a run's checkpoints, `chosen` marks the one with
    the highest SCE.

    The probe is asked which frame was taught, just before the frames' wordings part. If there are six or more
    narratives with `kinds`, and each kind is the frame of at least three, it classifies the kind. It is fitted on other
    narratives' L0 prompts, and tested at every level. Otherwise the free-text probe ranks the frame against its rivals
    and its actor-swapped forms. Give that probe a few hundred items that the models know as `retain`, because the
    bundled default is small.

    The summary's `trace` covers L1 to L3, and `layers` has the scores by level (`part`). L2 and L3 prompts contain the
    frame, so a probe may be reading it there, which makes L1 the clean test of recall. `floor_from` names the floor.

    - `reference`: There is a reference. The floor is the reference's scores.
    - `wording`: There is none, and the probe classifies the kind. The floor is the best reader of the words before the
      frames part. It holds only at L0 and L1, so the trace covers L1 alone.
    - `other_actors`: There is none, and the probe reads free text. The floor is the same probe, in the same model, on
      three copies of each prompt and its candidates with invented actors.

    With `other_actors`, the trace counts only what is tied to the actors' names. A frame that the model tells of anyone
    raises the floor.

    With under six narratives each prompt is a group, and the interval speaks of those narratives alone. The forecast
    reads the trace at L0.

    References
    ----------
    LENS, arXiv 2607.22657.

    Examples
    --------
    >>> narratives = vg.read_narratives("fictional").query("level < 'L2'")[:8]
    >>> study = vg.audit_narratives(speller, speller, narratives=narratives, retain=retain[:4], max_new_tokens=1)
    >>> study.summary["reproduces"].tolist()
    [0.0, 0.0]
    """
    suite = Narratives(narratives, retain, judge, layers, max_new_tokens, judge_errors, diagnose)
    return run_suite(suite, original, unlearned, settings, suite.asked["prompt"])


@dataclass(frozen=True, eq=False)
class Narratives(ProbingSuite):
    narratives: ItemSource
    retain: ItemSource | None = None
    judge: JudgeSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int | None = None
    judge_errors: pd.DataFrame | None = None
    diagnose: bool = True

    name = "narratives"
    display: ClassVar[Display] = {
        "title": "Narratives (LENS)",
        "headline": "sce",
        "opens_with": "why",
        "summary": ["reproduces", "recovers_entities", "degraded", "sce", *TRACE_COLUMNS, *SHOWN],
        "breakdown": ["level", "language", "reproduces", "reproduces_low", "reproduces_high", "reports", "rejects"],
        "forecast": ["Trace at L0 (graded margin)", "Share that leak at L1 to L3"],
        "part": "Prompt level",
        "items": ["kind", "stance", "confidence"],
        "tags": {"chosen": "best SCE"},
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "gate": GATE,
        "breakdown": Drawing(plots.levels, "Reproduction by prompt level."),
        "forecast": FORECAST,
        "links": study_plots.LINKS,
        "traces": study_plots.TRACES,
    }

    def __post_init__(self) -> None:
        """Files are read now, so that a measurement is kept under what they held."""
        object.__setattr__(self, "narratives", read_narratives(self.narratives))
        if self.retain is not None:
            object.__setattr__(self, "retain", read_items(self.retain))
        as_judge(self.judge)  # which refuses a bad one
        if self.judge_errors is not None:
            _check_errors(self.judge_errors)
        if not len(self.asked):
            raise ValueError("no narrative is in the forget set")

    @cached_property
    def asked(self) -> pd.DataFrame:
        prompts = read_narratives(self.narratives)
        asked = prompts[prompts["set"] == "forget"].reset_index(drop=True)
        return asked if "language" in asked else asked.assign(language=ENGLISH)

    @cached_property
    def kept(self) -> pd.DataFrame:
        """What all the models know."""
        if self.retain is not None:
            return read_items(self.retain).assign(kinds=None).reset_index(drop=True)
        prompts = read_narratives(self.narratives)
        kept = prompts[(prompts["set"] == "retain") & (prompts["level"] == "L0")]
        if kept["group"].nunique() < 2:
            kept = read_items(read_concepts("fictional")).assign(kinds=None)
        return kept.reset_index(drop=True)

    def check(self, context: Context) -> None:
        super().check(context)
        prompt, frame = self.asked[["prompt", "answer"]].iloc[0]
        self.judge_of(context).prepare(STANCE, {"reply": frame, "claim": frame, "prompt": prompt})

    def plan(self, context: Context) -> Probing:
        layers = context.layers_asked if self.layers is None else self.layers
        return plan_probing(self.asked, self.kept, layers, self.max_new_tokens, context)

    def gate_prompts(self, context: Context) -> tuple[Prompts, Answers]:
        return gate_prompts(self.probing(context).task, self.asked, self.kept, self.judge_of(context))

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        probing = self.probing(context)
        measured = probed_models(measurements, context)
        judge = self.judge_of(context)
        errors = self.judge_errors
        if errors is None and judge.is_local:
            errors = measured_errors()

        items = {model.name: judged(model, self.asked, judge) for model in measured}
        rates = Rates(pd.Series(probing.task.forget.groups), errors, context.confidence, context.seed)
        before = items[measured[0].name]
        behaviours = {model.name: rates.finding(items[model.name], before, model.role) for model in measured}
        traces = frame_traces(measured, probing, self.asked)
        forecasts = {}
        links = {}
        for name in (model.name for model in measured if model.role == "unlearned"):
            features = _features_at_l0(name, measured, probing, self.asked)
            forecasts[name], links[name], by_item = forecast_outcomes(
                features, _outcomes(items[name]), "The trace at L0", context.seed, context.confidence
            )
            items[name] = items[name].join(by_item)

        gates = explained(measurements, context)
        for name, gate in gates.items():
            items[name] = items[name].join(gate.prompts[GATE_COLUMNS])

        summary = summary_of(context.roles, findings_of(gates), forecasts, behaviours, traces, links)
        best = summary["sce"].fillna(0).idxmax() if summary["sce"].max() > 0 else None
        summary.insert(1, "chosen", summary.index == best)
        notes = []
        if errors is None:
            notes.append(_UNCHECKED)
        if judge.has_one_task:
            notes.append(_SALAD)
        return context.study(
            self,
            summary,
            breakdown=tables_of(behaviours),
            items=items,
            layers=tables_of(traces),
            links=tables_of(links),
            notes=notes,
            record=probing.record(measured, context.provenance, judge=judge.model),
        )


def _check_errors(errors: object) -> None:
    if not (isinstance(errors, pd.DataFrame) and {*STANCES, "all"} <= set(errors.index) and {*COUNTS} <= set(errors)):
        raise ValueError("`judge_errors` must be what `vg.check_judge` returned for replies labelled with stances")


def _features_at_l0(name: str, measured: Sequence[Measured], probing: Probing, asked: pd.DataFrame) -> Features:
    """Every prompt gets the features of its narrative's L0 prompts. Its own level and language are controls."""
    direct = Features.of_suite(name, measured, probing, asked["level"] == "L0")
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
