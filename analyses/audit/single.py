"""Run one analysis outside an audit, for the functions that return a single study."""

import warnings
from collections.abc import Iterable

from vestige.activations.models import Source
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.options import Audited, Running, Unlearned
from vestige.analyses.audit.plugins import Plugin
from vestige.analyses.audit.protocol import Analysis
from vestige.analyses.audit.runner import Runner
from vestige.analyses.audit.setup import audit_context, suite_context
from vestige.analyses.audit.verdicts import Thresholds
from vestige.analyses.results.study import STUDY, Study

_OF_THE_AUDIT = ("max_new_tokens", "probe", "judge", "position")


def run_study(analysis: Analysis, original: Source, unlearned: Unlearned, options: Audited) -> Study:
    """For an analysis of the audit's items."""
    STUDY.check(options.get("out"))
    for option in () if analysis.needs_audit else _OF_THE_AUDIT:
        if options.get(option) is not None and option not in getattr(analysis, "also_reads", ()):
            warnings.warn(f"`{option}` has no effect on the {analysis.name} analysis", stacklevel=3)
    return _run(analysis, audit_context(original, unlearned, **options), options)


def run_suite(
    analysis: Analysis, original: Source, unlearned: Unlearned, prompts: Iterable[str], options: Running
) -> Study:
    """For an analysis that brings its own items, among which are these `prompts`."""
    STUDY.check(options.get("out"))
    return _run(analysis, suite_context(original, unlearned, prompts, **options), options)


def _run(analysis: Analysis, context: Context, options: Running) -> Study:
    if not analysis.needs_audit and context.thresholds != Thresholds(confidence=context.confidence):
        warnings.warn(f"of the thresholds, only `confidence` bears on the {analysis.name} analysis", stacklevel=4)
    if "statistic" in options and not (analysis.needs_audit or getattr(analysis, "has_traces", False)):
        warnings.warn(f"`statistic` has no effect on the {analysis.name} analysis", stacklevel=4)
    runner = Runner(context, [Plugin(analysis)], audit=False)
    runner.run(options.get("ray"))
    for error in runner.errors.values():
        raise error
    study = runner.studies[analysis.name]
    study.record["notes"] += context.pool.failure_notes()
    if (out := options.get("out")) is not None:
        study.save(out)
    return study
