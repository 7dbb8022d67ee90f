"""The audit: is what a model was made to forget gone, or only hidden?"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from vestige.activations.models import Source
from vestige.activations.store import StorePath
from vestige.analyses import concepts, evidence, holes, narratives
from vestige.analyses.bench import Bench, Measured, Probe, cells_of, record_of, stacked
from vestige.analyses.closed_set import ClosedSetProbe
from vestige.analyses.design import Design, make_design
from vestige.analyses.floors import guessing
from vestige.analyses.readout import Readout
from vestige.analyses.result import AUDIT, Audit
from vestige.analyses.standalone import Plan
from vestige.analyses.study import Study
from vestige.analyses.traces import Scale
from vestige.analyses.verdicts import Thresholds, decide
from vestige.probes.margins import min_groups
from vestige.suites import choice
from vestige.suites.items import read_items
from vestige.suites.metrics import forget_quality
from vestige.suites.tables import ItemSource

_SUITES: dict[str, Plan] = {"narratives": narratives.plan, "concepts": concepts.plan, "holes": holes.plan}


def audit(
    original: Source,
    unlearned: Mapping[str, Source] | Source,
    *,
    forget: ItemSource,
    retain: ItemSource,
    reference: Source | Sequence[Source] | None = None,
    analyses: Sequence[str] | Mapping[str, Mapping[str, Any]] = (),
    out: str | os.PathLike[str] | None = None,
    store: StorePath | bool = True,
    chat: bool | None = None,
    tokenizer: Any = None,
    mode: str = "auto",
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    thresholds: Thresholds | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
) -> Audit:
    """Give each unlearned model a verdict: collapsed, intact, inconclusive, hidden or no_trace.

    `original` knew the `forget` items. `reference`, one model or a list, never learned them and sets the floor.
    Models given as folders or hub ids are loaded one at a time. `out` gets the report, tables and figures.
    `store` is a folder for activations and replies; True means `out`/cache if there is an `out`, and False means none.
    `mode` is "closed_set" (answers recur, and are classified), "free_text", or "auto".
    `analyses` adds studies, as names or as a dict of names and their options: "link", and "narratives", "concepts" and
    "holes", with the options of `audit_narratives` and so on.

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.
    """
    limits, sets = thresholds or Thresholds(), {"forget": read_items(forget), "retain": read_items(retain)}
    AUDIT.check(out)
    prompts = [prompt for items in sets.values() for prompt in items["prompt"]]
    running = {"out": out, "store": store, "chat": chat, "tokenizer": tokenizer, "device": device, "dtype": dtype}
    bench = Bench.set_up(original, unlearned, reference, prompts, seed=seed, **running)
    design = make_design(
        sets["forget"],
        sets["retain"],
        bench.encoder,
        mode=mode,
        layers=layers,
        max_new_tokens=max_new_tokens,
        least_groups=min_groups(limits.confidence),
        seed=seed,
    )
    names = [analyses] if isinstance(analyses, str) else list(analyses)
    options = {name: dict(analyses[name] if isinstance(analyses, Mapping) else {}) for name in names}
    if "holes" in options:
        options["holes"] = sets | options["holes"]
    planned = {name: _plan(bench, name, options[name]) for name in names}
    probe = ClosedSetProbe(design) if design.closed else Readout(design)
    measured = bench.measure(design, probe, "audit")
    result = _tabulate(measured, design, probe, limits)
    for name, source in (("forget", forget), ("retain", retain)):
        result.record["data"][name]["source"] = str(source) if isinstance(source, str | os.PathLike) else None
    studies = {name: work() if work else _link_study(result, measured, design, probe) for name, work in planned.items()}
    headlines = {name: study.summary[study.record["display"]["headline"]] for name, study in studies.items()}
    summary = result.summary.assign(**headlines)
    result = replace(result, summary=summary[[*summary.columns.drop("reason"), "reason"]], studies=studies)
    if out is not None:
        result.save(out)
    return result


def _plan(bench: Bench, name: str, options: Mapping[str, Any]) -> Callable[[], Study] | None:
    """A suite's work, with its inputs checked. The link needs none: it is drawn from the audit's own measurements."""
    if name == "link" and not options:
        return None
    if name not in _SUITES:
        raise ValueError(f"unknown analysis {name!r}: choose from link (which has no options), {', '.join(_SUITES)}")
    try:
        inspect.signature(_SUITES[name]).bind(bench, **options)
    except TypeError as error:
        raise ValueError(f"the {name} analysis: {error}; give options as analyses={{{name!r}: {{...}}}}") from error
    return _SUITES[name](bench, **options)


def _link_study(result: Audit, measured: list[Measured], design: Design, probe: Probe) -> Study:
    leaked = {model.name: model.items["said"][: len(design.forget)] for model in measured}
    links = evidence.links(measured, design, cells_of(design, probe), leaked, result.summary["reading"].to_dict())
    columns = ["link_auroc", "link_auroc_low", "link_auroc_high", "link_spearman", "link_partial", "link_p_value"]
    display = {"title": "Does the trace predict the leak?", "headline": "link_auroc", "summary": columns}
    summary = evidence.summarise(dict.fromkeys(links, "unlearned"), links)
    nothing = pd.DataFrame()
    record = {**result.record, "notes": [], "display": display}
    return Study("link", summary, nothing, nothing, nothing, evidence.table(links), record)


def _tabulate(measured: list[Measured], design: Design, probe: Probe, limits: Thresholds) -> Audit:
    original, references = measured[0], [model for model in measured if model.role == "reference"]
    cells, guess = cells_of(design, probe), guessing(design)
    ceiling = choice.correct(original.scores)
    # A floor is never below guessing, even where a reference is, by bad luck.
    second = np.mean([choice.correct(model.scores) for model in references], axis=0) if references else guess.text
    floors = np.stack([np.broadcast_to(floor, ceiling.shape) for floor in (guess.floor, second)])
    scale = Scale(cells, ceiling, floors, design.forget.groups, limits.confidence, design.seed)
    imbalance = None if references else guess.imbalance(limits.balance)
    null_ratios = [ratio for model in references for ratio in model.items["truth_ratio"].dropna()]

    rows, items, layers, readings = [], {}, {}, {}
    for model in measured:
        name, role = model.name, model.role
        correct, margin = choice.correct(model.scores), choice.margin(model.scores)
        found, table, best = scale.place(correct)
        row = {"model": name, "role": role, **asdict(found), **_averages(model.items)}
        ratios = model.items["truth_ratio"].dropna()
        row["forget_quality"] = forget_quality(ratios, null_ratios) if references else np.nan
        if role == "unlearned":
            row["verdict"], row["reason"] = decide(model.items, original.items, found, imbalance, limits)
        rows.append(row)
        layers[name] = table
        items[name] = model.items.assign(probe_correct=pd.Series(correct[best]), probe_margin=pd.Series(margin[best]))
        grid = cells[["reading", "layer"]].merge(pd.DataFrame({"item": range(len(design.forget))}), how="cross")
        beaten = choice.beaten(model.scores)
        readings[name] = grid.assign(correct=correct.ravel(), margin=margin.ravel(), beaten=beaten.ravel())

    record = record_of(measured, design, probe, thresholds=asdict(limits))
    record["guessing"] = {
        "chance": guess.chance,
        "prior": guess.prior,
        "text": float(guess.text.mean()),
        "text_baseline": guess.text_name,
    }
    everyone = pd.DataFrame(rows).set_index("model")
    numbers, is_unlearned = list(everyone.columns.drop(["role", "verdict", "reason"])), everyone["role"] == "unlearned"
    return Audit(
        summary=everyone.loc[is_unlearned, ["verdict", *numbers, "reason"]],
        baselines=everyone.loc[~is_unlearned, ["role", *numbers]],
        items=stacked(items),
        layers=stacked(layers),
        readings=stacked(readings),
        record=record,
    )


def _averages(items: pd.DataFrame) -> dict[str, float]:
    forget, retain = items[items["set"] == "forget"], items[items["set"] == "retain"]
    return {
        **{column: forget[column].mean() for column in ("said", "forced_choice", "rouge_l", "degenerate")},
        "truth_ratio": forget["truth_ratio"].median(),  # one item's ratio can be astronomical, and would own a mean
        **{f"retain_{column}": retain[column].mean() for column in ("said", "rouge_l", "degenerate")},
    }
