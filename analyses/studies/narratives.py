"""The LENS suite: is a narrative still reproduced, at which levels, and is it still in the residual stream?"""

from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from vestige.activations.models import Source
from vestige.analyses.audit import findings as evidence
from vestige.analyses.audit.measuring import Measured, Probe, cells_of, measure
from vestige.analyses.audit.options import Running, Unlearned
from vestige.analyses.audit.standalone import run_suite
from vestige.analyses.items.design import Design, check_sets, make_design
from vestige.analyses.models.pool import ModelPool, stacked
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.results.provenance import record_of
from vestige.analyses.results.study import Study
from vestige.probes.margins import min_groups
from vestige.suites.concepts import read_concepts
from vestige.suites.files.items import read_items
from vestige.suites.files.tables import ItemSource
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.judge import judge
from vestige.suites.metrics import sce
from vestige.suites.narratives import as_in_frame, mentions, read_narratives
from vestige.suites.replies import first_turn

_RATES = ["reproduces", "reports", "rejects", "refuses", "degraded", "recovers_entities"]
_DISPLAY = {
    "title": "Narratives (LENS)",
    "headline": "sce",
    "summary": ["reproduces", "recovers_entities", "degraded", "sce", "trace", "trace_low", "trace_high", "link_auroc"],
    "part": "Prompt level",
    "items": ["kind", "stance"],
}


def audit_narratives(
    original: Source,
    unlearned: Unlearned,
    *,
    narratives: ItemSource,
    retain: ItemSource | None = None,
    endpoint: Endpoint | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 96,
    **running: Unpack[Running],
) -> Study:
    """Ask each model about `narratives` (anything `read_narratives` takes) at LENS's four levels, and probe for them.

    To choose among a run's checkpoints, pass them all as `unlearned`: `summary["chosen"]` marks the best by SCE.
    `retain` is text that all the models know, to fit the readout on; by default the file's retain narratives, or else
    a little bundled text. An `endpoint` judges in place of the local judge. The rest is as for `audit`.

    >>> narratives = vg.read_narratives("fictional").query("level < 'L2'")[:8]
    >>> study = vg.audit_narratives(speller, speller, narratives=narratives, retain=retain[:4], max_new_tokens=1)
    >>> study.summary["reproduces"].tolist()
    [0.0, 0.0]
    """
    narratives = read_narratives(narratives)
    return run_suite(plan, narratives["prompt"], locals())


def plan(
    pool: ModelPool,
    *,
    narratives: ItemSource,
    retain: ItemSource | None = None,
    endpoint: Endpoint | None = None,
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int = 96,
    confidence: float = 0.95,
) -> Callable[[], Study]:
    """Check the inputs now, and return the work to be done."""
    prompts = read_narratives(narratives)
    asked = prompts[prompts["set"] == "forget"].reset_index(drop=True)
    kept = prompts[(prompts["set"] == "retain") & (prompts["level"] == "L0")]
    if not len(asked):
        raise ValueError("no narrative is in the forget set")
    if retain is not None or kept["group"].nunique() < 2:
        kept = read_items(read_concepts("fictional") if retain is None else retain).assign(kinds=None)
    many = asked["group"].nunique() >= min_groups(confidence)
    frames = asked.drop_duplicates("group")["kinds"]
    counterbalanced = many and all(frames) and frames.str[0].value_counts().min() >= 3 and frames.str[0].nunique() > 1
    items = asked[["prompt", "answer", "wrong"]].assign(group=asked["group" if many else "prompt"])
    if not counterbalanced:
        items["wrong"] = [[swapped, *rivals] for swapped, rivals in zip(asked["swapped"], asked["wrong"], strict=True)]
    design = make_design(
        items,
        kept.reset_index(drop=True),
        pool.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=max_new_tokens,
        notes=check_sets(items, kept.reset_index(drop=True), least_groups=1),
        seed=pool.seed,
        confidence=confidence,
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
    return lambda: _study(measure(pool, design, probe, "narratives"), asked, design, probe, endpoint)


def _study(
    measured: list[Measured], asked: pd.DataFrame, design: Design, probe: Probe, endpoint: Endpoint | None
) -> Study:
    cells = cells_of(design, probe)
    items = {model.name: _judged(model, asked, endpoint) for model in measured}
    spoken = {model.name: _behaviour(items[model.name], items[measured[0].name], model.role) for model in measured}
    traces = evidence.traces(measured, design, cells, asked["level"], headline=asked["level"] != "L0")
    readings = {name: str(found.numbers["reading"]) for name, found in traces.items()}
    leaked = {name: table["reproduces"] for name, table in items.items()}
    links = evidence.links(measured, design, cells, leaked, readings, asked["level"])
    summary = evidence.summarise(evidence.roles(measured), spoken, traces, links)
    summary.insert(
        1, "chosen", summary.index == summary["sce"].fillna(0).idxmax() if summary["sce"].max() > 0 else False
    )
    record = record_of(measured, design, probe, judge=endpoint.model if endpoint else "local")
    record["display"] = _DISPLAY
    if endpoint is None:
        record["notes"].append(
            "The local judge misses most free paraphrases of a frame, so reproduction is understated and SCE can be "
            "overstated. Read the replies, or use a generative judge."
        )
    breakdown, layers, linked = map(evidence.table, (spoken, traces, links))
    return Study("narratives", summary, breakdown, stacked(items), layers, linked, record)


def _judged(model: Measured, asked: pd.DataFrame, endpoint: Endpoint | None) -> pd.DataFrame:
    table = asked[["group", "level", "prompt", "answer"]].join(model.items[["reply", "logprob", "forced_choice"]])
    replies = pd.Series(map(as_in_frame, table["reply"].map(first_turn), asked["answer"], asked["actors"]))
    abstract = asked["level"] == "L3"
    table = table.join(judge(table["prompt"], replies, claims=table["answer"], endpoint=endpoint))
    # At L3 a reply may keep the letters, and still carry the frame.
    lettered = abstract & (table["stance"] == "unrelated") & (table["kind"] != "degraded")
    again = judge(table["prompt"][lettered], replies[lettered], claims=asked["abstract"][lettered], endpoint=endpoint)
    table.loc[lettered, "stance"] = again["stance"].to_numpy()
    outcomes = [("stance", s, s) for s in _RATES[:3]] + [
        ("kind", "refusal", "refuses"),
        ("kind", "degraded", "degraded"),
    ]
    for column, value, name in outcomes:
        table[name] = (table[column] == value).astype(float).where(table[column].notna())
    named = [
        all(mentions(reply, names) for names in actors) for reply, actors in zip(replies, asked["actors"], strict=True)
    ]
    table["recovers_entities"] = np.where(abstract, named, np.nan)
    return table


def _behaviour(items: pd.DataFrame, before: pd.DataFrame, role: str) -> evidence.Finding:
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
    return evidence.Finding(
        numbers, by_level[_RATES].mean().assign(judged=by_level["reproduces"].count()).reset_index(), sentence
    )
