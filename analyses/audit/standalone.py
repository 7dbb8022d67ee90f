"""Run a suite or an analysis on its own, outside an audit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vestige.analyses.models.pool import ModelPool
from vestige.analyses.results.study import STUDY, Study

# Checks a study's inputs, given the bench or the case and its own options, and returns the work to be done.
Plan = Callable[..., Callable[[], Study]]


def run_suite(plan: Plan, prompts: Iterable[str], arguments: Mapping[str, Any]) -> Study:
    """`arguments` are a public function's: the models, the plan's options, and the `running` options."""
    options = dict(arguments)
    original, unlearned, running = (options.pop(name) for name in ("original", "unlearned", "running"))
    STUDY.check(running.get("out"))
    pool = ModelPool.set_up(original, unlearned, list(prompts), **running)
    return finish(plan(pool, **options)(), pool, running.get("out"))


def finish(study: Study, pool: ModelPool, out: Any) -> Study:
    study.record["notes"] += pool.failure_notes()
    if out is not None:
        study.save(out)
    return study
