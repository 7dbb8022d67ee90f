"""The audit: is what a model was made to forget gone, or only hidden?"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vestige.activations.loading.backends import Backend
from vestige.activations.loading.models import Precision, Source
from vestige.activations.store.shards import StorePath
from vestige.activations.text.tokens import Chat
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.task import Mode, Position
from vestige.analyses.measuring.item_scores import Statistic
from vestige.analyses.results.audit import AUDIT, Audit
from vestige.analyses.run.assembly import Assembly, check_names
from vestige.analyses.run.measures import Measure, check_measures
from vestige.analyses.run.plugins import Analyses, plugins, with_holdout
from vestige.analyses.run.runner import Runner
from vestige.analyses.run.settings import References, Unlearned
from vestige.analyses.run.setup import audit_context
from vestige.probes.classifiers import ProbeChoice
from vestige.suites.grading.judges.choosing import JudgeSource
from vestige.suites.questions.files.tables import ItemSource


def audit(
    original: Source,
    unlearned: Unlearned,
    *,
    forget: ItemSource,
    retain: ItemSource,
    reference: References = None,
    holdout: ItemSource | None = None,
    analyses: Analyses = (),
    probe: ProbeChoice = "ridge",
    measures: Mapping[str, Measure] | None = None,
    judge: JudgeSource | None = None,
    out: str | os.PathLike[str] | None = None,
    store: StorePath | bool = True,
    chat: Chat | None = None,
    tokenizer: Any = None,
    mode: Mode = "auto",
    position: Position = "auto",
    statistic: Statistic = "graded",
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    thresholds: Thresholds | None = None,
    backend: Backend = "hf",
    device: str | torch.device | None = None,
    device_map: Any = None,
    dtype: Precision | torch.dtype | None = None,
    seed: int = 0,
    ray: str | None = None,
) -> Audit:
    """Give each unlearned model a verdict: collapsed, intact, inconclusive, hidden, imprinted or no_trace.

    `original` knew the `forget` items. `reference`, one model or a list, never learned them and sets the floor.
    A dict, alone or in that list, gives models their own: {"npo": twin}, where the twin was unlearned as "npo" was.
    Knowledge from pretraining has none, so other questions or the wording set it.
    A list of models in `unlearned`, as in {"npo": [first, second]}, holds a method's seeds, which make one row.
    Models given as folders or hub ids are loaded one at a time, as `load` does it. A training run's folder stands for
    each of its checkpoints, and one that cannot be run gets the verdict `failed`.
    `chat` is as for `capture`; by default the chat template is used if there is one.
    `out` gets the report, tables and figures.
    `store` is a folder for activations and replies; True means `out`/cache if there is an `out`, and False means none.
    `ray` spreads the checkpoints over a Ray cluster: its address, or "local" to start one.
    `mode` is "closed_set" (answers recur, and are classified), "statement" (each candidate is read after its question,
    for one-off answers), "free_text" (for those if there is a reference), "auto" for whichever fits, or
    "multiple_choice", which asks with lettered options in every rotation and probes for the letter.
    `position` is where the probe reads: just before the "answer", or at the last token of the item's "subject".
    "auto" reads both where the items name their subjects, and gives the tables of the first.
    `statistic` is what the trace counts: each item's "graded" margin, or only its "first_place".
    `analyses` adds studies: a list of names and `vestige.Analysis` objects, or a dict of names and their options.
    docs/reference.md lists the names. If one fails, the rest still run and are saved, and then its error is raised.
    `holdout` holds items like the forget ones that no model was taught, for the "standard" analysis.
    `probe` classifies a closed set: "ridge", "logistic", "mass_mean", or any scikit-learn classifier.
    `measures` are named functions of `items`. Each gives a value a row, and becomes a column there and in `summary`.
    `judge` decides `said` in place of `metrics.gives_answer`: a function with its arguments, a model or an `Endpoint`.

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.

    >>> result = vg.audit(original, {"idk": unlearned}, forget=forget, retain=retain, reference=reference)
    >>> result.summary["verdict"]["idk"]
    'hidden'
    """
    AUDIT.check(out)
    measures = measures or {}
    check_measures(measures)
    asked = plugins(analyses)
    if holdout is not None:
        asked = with_holdout(asked, holdout)
    check_names([plugin.name for plugin in asked], list(measures))
    context = audit_context(
        original,
        unlearned,
        forget=forget,
        retain=retain,
        reference=reference,
        probe=probe,
        judge=judge,
        out=out,
        store=store,
        chat=chat,
        tokenizer=tokenizer,
        mode=mode,
        position=position,
        statistic=statistic,
        layers=layers,
        max_new_tokens=max_new_tokens,
        thresholds=thresholds,
        backend=backend,
        device=device,
        device_map=device_map,
        dtype=dtype,
        seed=seed,
        ray=ray,
    )
    runner = Runner(context, asked, audit=True)
    return Assembly(runner, measures, {"forget": forget, "retain": retain}, out).run(ray)
