"""The audit: is what a model was made to forget gone, or only hidden?"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from vestige.activations.models import Source
from vestige.activations.store import StorePath
from vestige.activations.tokens import Chat
from vestige.analyses.audit import findings as evidence
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.excess import leaks
from vestige.analyses.audit.measuring import cells_of
from vestige.analyses.audit.standalone import Plan
from vestige.analyses.audit.verdicts import Thresholds
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.results.audit import AUDIT, Audit, Saver
from vestige.analyses.results.study import Study
from vestige.analyses.studies import concepts, depth, diagnosis, geometry, narratives, recovery
from vestige.analyses.studies import logit_lens as lens
from vestige.analyses.studies.agent import analysis as agent
from vestige.analyses.studies.holes import analysis as holes
from vestige.suites.files.tables import ItemSource

# A suite brings items of its own. The other analyses work on the audit's.
_SUITES: dict[str, Plan] = {"narratives": narratives.plan, "concepts": concepts.plan, "holes": holes.plan}
_ANALYSES: dict[str, Plan] = {
    "link": lambda context: lambda: _link_study(context),
    "directions": geometry.plan_directions,
    "ablation": geometry.plan_ablation,
    "depth": depth.plan,
    "lens": lens.plan,
    "recovery": recovery.plan,
    "diagnosis": diagnosis.plan,
    "agent": agent.plan,
}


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
    chat: Chat | None = None,
    tokenizer: Any = None,
    mode: str = "auto",
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    thresholds: Thresholds | None = None,
    backend: str = "hf",
    device: str | torch.device | None = None,
    device_map: Any = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    ray: str | None = None,
) -> Audit:
    """Give each unlearned model a verdict: collapsed, intact, inconclusive, hidden or no_trace.

    `original` knew the `forget` items. `reference`, one model or a list, never learned them and sets the floor.
    Models given as folders or hub ids are loaded one at a time, as `load` does it. A training run's folder stands for
    each of its checkpoints, and one that cannot be run gets the verdict `failed`.
    `chat` is as for `capture`; by default the chat template is used if there is one.
    `out` gets the report, tables and figures.
    `store` is a folder for activations and replies; True means `out`/cache if there is an `out`, and False means none.
    `ray` spreads the checkpoints over a Ray cluster: its address, or "local" to start one.
    `mode` is "closed_set" (answers recur, and are classified), "free_text", or "auto".
    `analyses` adds studies, as names or as a dict of names and their options: "link", "directions", "ablation",
    "depth", "lens", "recovery", "diagnosis" and "agent"; and the suites "narratives", "concepts" and "holes".

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.

    >>> result = vg.audit(original, {"idk": unlearned}, forget=forget, retain=retain, reference=reference)
    >>> result.summary["verdict"]["idk"]
    'hidden'
    """
    arguments = dict(locals())
    del arguments["analyses"]
    AUDIT.check(out)
    context = Context.set_up(**arguments)
    names = [analyses] if isinstance(analyses, str) else list(analyses)
    planned = {
        name: _plan(context, name, analyses[name] if isinstance(analyses, Mapping) else {}, layers) for name in names
    }
    result = context.audit
    for name, source in (("forget", forget), ("retain", retain)):
        result.record["data"][name]["source"] = str(source) if isinstance(source, str | os.PathLike) else None
    studies: dict[str, Study] = {}
    errors: dict[str, Exception] = {}
    saver = Saver()

    def keep() -> Audit:
        whole = _with_studies(result, studies, errors, context.pool)
        if out is not None:
            saver.save(whole, out)
        return whole

    whole = keep()
    for name, work in planned.items():
        try:
            studies[name] = work()
        except Exception as error:  # whatever it is, the other analyses need not be lost with it
            errors[name] = error
        whole = keep()
    for name, fault in errors.items():
        place = "" if out is None else f"saved in {out}, and "
        fault.add_note(f"The {name} analysis failed. All that finished is {place}kept in this error's `audit`.")
        vars(fault)["audit"] = whole
        raise fault
    return whole


def _with_studies(result: Audit, studies: dict[str, Study], errors: dict[str, Exception], pool: ModelPool) -> Audit:
    headlines = {name: study.summary[study.record["display"]["headline"]] for name, study in studies.items()}
    summary = _completed(result.summary.assign(**headlines), pool)
    failures = [f"The {name} analysis failed: {error}" for name, error in errors.items()]
    record = result.record | {"notes": [*result.record["notes"], *pool.failure_notes(), *failures]}
    ordered = summary[[*summary.columns.drop("reason"), "reason"]]
    return replace(result, summary=ordered, record=record, studies=dict(studies))


def _completed(summary: pd.DataFrame, pool: ModelPool) -> pd.DataFrame:
    """Add a row for each model that could not be run, and the steps of any run's checkpoints."""
    specs = [spec for spec in pool.specs if spec.role == "unlearned"]
    summary = summary.reindex([spec.name for spec in specs])
    for name in summary.index[summary["verdict"].isna()]:
        summary.loc[name, ["verdict", "reason"]] = "failed", pool.failed[name]
    if any(spec.run for spec in specs):
        summary = summary.assign(run=[spec.run for spec in specs], step=[spec.step for spec in specs])
    return summary


def _plan(
    context: Context, name: str, options: Mapping[str, Any], layers: int | Sequence[int] | None
) -> Callable[[], Study]:
    """An analysis's work, with its inputs checked before any model is run."""
    if name not in (plans := _ANALYSES | _SUITES):
        raise ValueError(f"unknown analysis {name!r}: choose from {', '.join(plans)}")
    if name == "holes":
        options = {"forget": context.design.forget.items, "retain": context.design.retain.items, **options}
    if name in _SUITES:
        options = {"confidence": context.limits.confidence, "layers": layers, **options}
    subject = context.pool if name in _SUITES else context
    try:
        inspect.signature(plans[name]).bind(subject, **options)
    except TypeError as error:
        raise ValueError(f"the {name} analysis: {error}; give options as analyses={{{name!r}: {{...}}}}") from error
    return plans[name](subject, **options)


def _link_study(context: Context) -> Study:
    design = context.design
    readings = context.audit.summary["reading"].to_dict()
    asked = {model.name: model.items[: len(design.forget)] for model in context.measured}
    references = [asked[model.name] for model in context.measured if model.role == "reference"]
    leaked = {name: leaks(design.forget, items, references) for name, items in asked.items()}
    links = evidence.links(context.measured, design, cells_of(design, context.probe), leaked, readings)
    columns = ["link_auroc", "link_auroc_low", "link_auroc_high", "link_spearman", "link_partial", "link_p_value"]
    display = {"title": "Does the trace predict the leak?", "headline": "link_auroc", "summary": columns}
    tables = {"links": {name: link.table for name, link in links.items() if len(link.table)}}
    return context.study(
        "link", {n: replace(e, table=pd.DataFrame()) for n, e in links.items()}, display, tables=tables
    )
