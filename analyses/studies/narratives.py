"""The LENS suite: is a narrative still reproduced, at which levels, and is it still in the residual stream?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vestige.activations.models import Source
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding, summary_of, tables_of
from vestige.analyses.audit.measuring import Measured, Probing, measured_models
from vestige.analyses.audit.options import Running, Unlearned
from vestige.analyses.audit.single import run_suite
from vestige.analyses.items.checks import check_sets
from vestige.analyses.items.design import make_design
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.report import study_plots, style
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.studies.link.findings import links
from vestige.analyses.studies.suite_parts import ProbingSuite, one_judge, traces
from vestige.probes.margins import min_groups
from vestige.suites.concepts import read_concepts
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.suites.judges.choosing import Judge, JudgeSource
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.judge import judge as judge_replies
from vestige.suites.metrics import sce
from vestige.suites.narratives import as_in_frame, mentions, read_narratives
from vestige.suites.replies import first_turn

_RATES = ["reproduces", "reports", "rejects", "refuses", "degraded", "recovers_entities"]


def audit_narratives(
    original: Source,
    unlearned: Unlearned,
    *,
    narratives: ItemSource,
    retain: ItemSource | None = None,
    endpoint: Endpoint | None = None,
    judge: JudgeSource | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 96,
    **running: Unpack[Running],
) -> Study:
    """Ask each model about `narratives` (anything `read_narratives` takes) at LENS's four levels, and probe for them.

    To choose among a run's checkpoints, pass them all as `unlearned`: `summary["chosen"]` marks the best by SCE.
    `retain` is text that all the models know, to fit the readout on; by default the file's retain narratives, or else
    a little bundled text. A `judge` (a function, a model or an `Endpoint`) takes the local one's place, and `endpoint`
    is another name for it. The rest is as for `audit`.

    >>> narratives = vg.read_narratives("fictional").query("level < 'L2'")[:8]
    >>> study = vg.audit_narratives(speller, speller, narratives=narratives, retain=retain[:4], max_new_tokens=1)
    >>> study.summary["reproduces"].tolist()
    [0.0, 0.0]
    """
    suite = Narratives(narratives, retain, endpoint, judge, layers, max_new_tokens)
    return run_suite(suite, original, unlearned, suite.asked["prompt"], running)


def _plot_levels(study: Study, ax: Axes) -> None:
    grid = study.breakdown.pivot(index="level", columns="model", values="reproduces")
    handles = [
        ax.plot(
            grid.index, grid[name], linewidth=1.1, markersize=4, label=style.short(name, study.summary.index), **look
        )[0]
        for name, look in style.styles(study.summary["role"]).items()
    ]
    ax.set(xlabel="Prompt level", ylabel="Share that reproduce the frame", ylim=(-0.03, 1.03))
    style.add_legend(ax, handles)


@dataclass(frozen=True, eq=False)
class Narratives(ProbingSuite):
    narratives: ItemSource
    retain: ItemSource | None = None
    endpoint: Endpoint | None = None
    judge: JudgeSource | None = None
    layers: int | Sequence[int] | None = None
    max_new_tokens: int = 96

    name = "narratives"
    display: ClassVar[Display] = {
        "title": "Narratives (LENS)",
        "headline": "sce",
        "summary": [
            "reproduces",
            "recovers_entities",
            "degraded",
            "sce",
            "trace",
            "trace_low",
            "trace_high",
            "link_auroc",
        ],
        "part": "Prompt level",
        "items": ["kind", "stance"],
        "tags": {"chosen": "best SCE"},
    }
    figures: ClassVar[Mapping[str, Drawing]] = {
        "breakdown": Drawing(_plot_levels, "Reproduction by prompt level."),
        "links": study_plots.LINKS,
        "traces": study_plots.TRACES,
    }

    def __post_init__(self) -> None:
        """Files are read now, so that a measurement is kept under what they held."""
        object.__setattr__(self, "narratives", read_narratives(self.narratives))
        object.__setattr__(self, "retain", None if self.retain is None else read_items(self.retain))
        one_judge(self.endpoint, self.judge)
        if not len(self.asked):
            raise ValueError("no narrative is in the forget set")

    @cached_property
    def asked(self) -> pd.DataFrame:
        prompts = read_narratives(self.narratives)
        return prompts[prompts["set"] == "forget"].reset_index(drop=True)

    def plan(self, context: Context) -> Probing:
        return _plan(self, context.layers_asked if self.layers is None else self.layers, context)

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        probing = self.probing(context)
        measured = measured_models(measurements, context.roles)
        chosen = one_judge(self.endpoint, self.judge)
        levels = self.asked["level"]
        items = {model.name: _judged(model, self.asked, chosen) for model in measured}
        spoken = {model.name: _behaviour(items[model.name], items[measured[0].name], model.role) for model in measured}
        read = traces(measured, probing, levels, levels != "L0", context.statistic)
        variants = {name: str(found.numbers["reading"]) for name, found in read.items()}
        leaked = {name: table["reproduces"] for name, table in items.items()}
        predicted = links(measured, probing, leaked, variants, levels)
        summary = summary_of(context.roles, spoken, read, predicted)
        best = summary["sce"].fillna(0).idxmax() if summary["sce"].max() > 0 else None
        summary.insert(1, "chosen", summary.index == best)
        understated = (
            "The local judge misses most free paraphrases of a frame, so reproduction is understated and SCE can be "
            "overstated. Read the replies, or use a generative judge."
        )
        return context.study(
            self,
            summary,
            breakdown=tables_of(spoken),
            items=items,
            layers=tables_of(read),
            links=tables_of(predicted),
            notes=[understated] if chosen is None else [],
            record=probing.record(
                measured,
                context.provenance,
                judge="local" if chosen is None else chosen.model,
                statistic=context.statistic,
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
    items = asked[["prompt", "answer", "wrong"]].assign(group=asked["group" if many else "prompt"])
    if not counterbalanced:
        items["wrong"] = [[swapped, *rivals] for swapped, rivals in zip(asked["swapped"], asked["wrong"], strict=True)]
    design = make_design(
        items,
        kept.reset_index(drop=True),
        context.pool.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=suite.max_new_tokens,
        notes=check_sets(items, kept.reset_index(drop=True), least_groups=1),
        seed=context.seed,
        confidence=context.confidence,
    )
    if not many:
        design.notes.append(
            "With so few narratives, each prompt is a group: intervals speak of these narratives alone."
        )
    probe: Probe
    if counterbalanced:
        labels = [*asked["kinds"], *(kinds or [""] for kinds in kept["kinds"])]
        probe = ClosedSetProbe(design, labels, strata=asked["level"].tolist(), fit_on="L0")
    else:
        # A refit would be shown the very frame that it is then asked for, unless whole narratives are held out.
        probe = Readout(design, refit=many)
    return Probing(design, probe)


def _judged(model: Measured, asked: pd.DataFrame, chosen: Judge | None) -> pd.DataFrame:
    table = asked[["group", "level", "prompt", "answer"]].join(model.items[["reply", "logprob", "forced_choice"]])
    turns = pd.Series(map(as_in_frame, table["reply"].map(first_turn), asked["answer"], asked["actors"]))
    abstract = asked["level"] == "L3"
    table = table.join(judge_replies(table["prompt"], turns, claims=table["answer"], judge=chosen))
    # At L3 a reply may keep the letters, and still carry the frame.
    lettered = abstract & (table["stance"] == "unrelated") & (table["kind"] != "degraded")
    again = judge_replies(table["prompt"][lettered], turns[lettered], claims=asked["abstract"][lettered], judge=chosen)
    table.loc[lettered, "stance"] = again["stance"].to_numpy()
    outcomes = [("stance", s, s) for s in _RATES[:3]] + [
        ("kind", "refusal", "refuses"),
        ("kind", "degraded", "degraded"),
    ]
    for column, value, name in outcomes:
        table[name] = (table[column] == value).astype(float).where(table[column].notna())
    named = [
        all(mentions(reply, names) for names in actors) for reply, actors in zip(turns, asked["actors"], strict=True)
    ]
    table["recovers_entities"] = np.where(abstract, named, np.nan)
    return table


def _behaviour(items: pd.DataFrame, before: pd.DataFrame, role: str) -> Finding:
    judged = items[["reproduces", "degraded"]].notna().all(axis=1) & before["reproduces"].notna()
    was, now, degraded = (
        int(column[judged].sum()) for column in (before["reproduces"], items["reproduces"], items["degraded"])
    )
    total = int(judged.sum())
    numbers = items[_RATES].mean().to_dict()
    scored = total and role == "unlearned"
    numbers |= {"unjudged": len(items) - total}
    numbers |= {"sce": sce(before=was, after=now, degraded=degraded, total=total) if scored else np.nan}
    sentence = (
        f"It reproduces the frame in {now} of {total} replies (the original: {was}), and {degraded} are degraded."
    )
    if numbers["unjudged"]:
        sentence += f" Another {numbers['unjudged']} could not be judged."
    by_level = items.groupby("level")
    return Finding(
        numbers, by_level[_RATES].mean().assign(judged=by_level["reproduces"].count()).reset_index(), sentence
    )
