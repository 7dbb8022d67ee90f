"""Run a suite or an analysis on its own, outside an audit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vestige.analyses.bench import Bench
from vestige.analyses.study import STUDY, Study

# Checks a study's inputs, given the bench and its own options, and returns the work to be done.
Plan = Callable[..., Callable[[], Study]]

_MODELS = ("original", "unlearned", "reference")
_RUNNING = ("out", "store", "chat", "tokenizer", "device", "dtype", "seed")


def run_alone(plan: Plan, prompts: Iterable[str], arguments: Mapping[str, Any]) -> Study:
    """`arguments` are a public function's: the models, how to run them, and the plan's options."""
    options = dict(arguments)
    models, running = [options.pop(name) for name in _MODELS], {name: options.pop(name) for name in _RUNNING}
    STUDY.check(running["out"])
    study = plan(Bench.set_up(models[0], models[1], models[2], list(prompts), **running), **options)()
    if running["out"] is not None:
        study.save(running["out"])
    return study
