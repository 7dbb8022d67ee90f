"""From a caller's options to a context. Everything is checked here, before any weights are read."""

from collections.abc import Iterable, Sequence
from typing import Unpack, get_args

from vestige.activations.loading.models import Source
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.checks import check_sets, with_enough_groups
from vestige.analyses.items.task import Mode, Position, make_task
from vestige.analyses.measuring.item_scores import Statistic
from vestige.analyses.models import cluster
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.run.context import Context
from vestige.analyses.run.settings import Loading, Unlearned
from vestige.probes.classifiers import ProbeChoice, check_probe
from vestige.probes.margins import min_groups
from vestige.suites.grading.judges.choosing import JudgeSource, as_judge
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource


def audit_context(
    original: Source,
    unlearned: Unlearned,
    *,
    forget: ItemSource,
    retain: ItemSource,
    mode: Mode = "auto",
    position: Position = "auto",
    layers: int | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    probe: ProbeChoice = "ridge",
    judge: JudgeSource | None = None,
    thresholds: Thresholds | None = None,
    statistic: Statistic = "graded",
    ray: str | None = None,
    **loading: Unpack[Loading],
) -> Context:
    thresholds = thresholds or Thresholds()
    least = min_groups(thresholds.confidence)
    check_probe(probe)
    checked_judge = as_judge(judge)
    asked, forget_notes = with_enough_groups(read_items(forget), "forget", least)
    kept, retain_notes = with_enough_groups(read_items(retain), "retain", 2)
    prompts = [*asked["prompt"], *kept["prompt"]]
    context = suite_context(
        original, unlearned, prompts, thresholds=thresholds, statistic=statistic, ray=ray, **loading
    )
    context.layers_asked = layers
    context.probe = probe
    context.items = make_task(
        asked,
        kept,
        context.pool.encoder,
        mode=mode,
        layers=layers,
        max_new_tokens=max_new_tokens,
        notes=forget_notes + retain_notes + check_sets(asked, kept, least),
        seed=context.seed,
        confidence=context.confidence,
        judge=checked_judge,
        position=position,
        referenced=context.has_a_floor_model,
        classified=probe != "ridge",
    )
    if "probe" in context.plugin_names and not context.task.closed:
        raise ValueError(
            f"the probe {context.plugin_names['probe']} classifies a closed set of answers, but these items are read "
            "as statements or free text: leave `probe` out, or use answers that each recur in at least 3 groups"
        )
    return context


def suite_context(
    original: Source,
    unlearned: Unlearned,
    prompts: Iterable[str],
    *,
    thresholds: Thresholds | None = None,
    statistic: Statistic = "graded",
    ray: str | None = None,
    **loading: Unpack[Loading],
) -> Context:
    """One with no items. The models' tokenizers are compared on `prompts`."""
    if statistic not in get_args(Statistic):
        raise ValueError(f"unknown statistic {statistic!r}: choose from {', '.join(get_args(Statistic))}")
    if ray is not None:
        cluster.library()
    pool = ModelPool.set_up(original, unlearned, list(prompts), **loading)
    return Context(pool, thresholds or Thresholds(), statistic=statistic)
