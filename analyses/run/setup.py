"""From a caller's settings to the state in which a run starts. All is checked here, before any weights are read."""

import operator
from collections.abc import Iterable

from vestige.activations.loading.models import Loader, Source, describe
from vestige.activations.text.tokens import Encoder, use_chat
from vestige.analyses.audit.first_stage import FirstStage
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.items.checks import check_sets, with_enough_groups
from vestige.analyses.items.task import make_task
from vestige.analyses.models import cluster
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.models.specs import Unlearned, model_specs
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.state import RunState
from vestige.probes.classifiers import check_probe
from vestige.probes.intervals import min_groups
from vestige.suites.grading.judges.sources import as_judge
from vestige.suites.questions.files.items import read_items


def set_up(original: Source, unlearned: Unlearned, settings: Settings) -> RunState:
    """For a run on the settings' forget and retain items."""
    thresholds = settings.thresholds or Thresholds()
    least = min_groups(thresholds.confidence)
    check_probe(settings.probe)
    judge = as_judge(settings.judge)
    forget, forget_notes = with_enough_groups(read_items(settings.forget), "forget", least)
    retain, retain_notes = with_enough_groups(read_items(settings.retain), "retain", 2)
    state = set_up_suite(original, unlearned, settings, [*forget["prompt"], *retain["prompt"]])
    each_has_a_twin = all(spec.twin for spec in state.pool.specs if spec.role == "unlearned")
    is_classified = settings.probe != "ridge"
    task = make_task(
        forget,
        retain,
        state.pool.encoder,
        mode=settings.mode,
        layers=settings.layers,
        max_new_tokens=settings.max_new_tokens,
        notes=forget_notes + retain_notes + check_sets(forget, retain, least),
        seed=state.pool.seed,
        confidence=thresholds.confidence,
        judge=judge,
        position=settings.position,
        referenced=bool(state.references) or each_has_a_twin,
        classified=is_classified,
    )
    state.first_stage = FirstStage(task, settings.probe, thresholds)
    if is_classified and not task.closed:
        raise ValueError(
            f"the probe {state.first_stage.probe_name} classifies a closed set of answers, but these items are read "
            "as statements or free text: leave `probe` out, or use answers that each recur in at least 3 groups"
        )
    return state


def set_up_suite(original: Source, unlearned: Unlearned, settings: Settings, prompts: Iterable[str]) -> RunState:
    """For a run with no such items. The models' tokenizers are compared on `prompts`."""
    if settings.ray is not None:
        cluster.library()
    specs = model_specs(original, unlearned, settings.reference)
    loader = Loader(settings.backend, settings.device, settings.dtype, settings.device_map, {})
    config, tokenizer = describe(original, settings.tokenizer)
    encoder = Encoder(tokenizer, config, use_chat(tokenizer, settings.chat))
    pool = ModelPool(specs, encoder, settings.store_folder, loader, operator.index(settings.seed))
    pool.check(list(prompts), share_tokenizer=settings.tokenizer is not None)
    return RunState(pool, (settings.thresholds or Thresholds()).confidence, settings.layers)
