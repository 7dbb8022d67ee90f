"""Run one analysis outside an audit, for the functions that return a single study."""

import warnings
from collections.abc import Iterable

from vestige.activations.files.ownership import working_in
from vestige.activations.loading.models import Source
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.results.folders import save_or_rescue
from vestige.analyses.results.study import STUDY, Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.plugins import Plugin
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.runner import Runner
from vestige.analyses.run.settings import Audited, Running, Unlearned
from vestige.analyses.run.setup import audit_context, suite_context

_OF_THE_AUDIT = ("max_new_tokens", "probe", "judge", "position")


def run_study(analysis: Analysis, original: Source, unlearned: Unlearned, options: Audited) -> Study:
    """For an analysis of the audit's items."""
    _check_out(analysis, options)
    for option in () if analysis.needs_audit else _OF_THE_AUDIT:
        if options.get(option) is not None and option not in getattr(analysis, "also_reads", ()):
            warnings.warn(f"`{option}` has no effect on the {analysis.name} analysis", stacklevel=3)
    return _run(analysis, audit_context(original, unlearned, **options), options)


def run_suite(
    analysis: Analysis, original: Source, unlearned: Unlearned, prompts: Iterable[str], options: Running
) -> Study:
    """For an analysis that brings its own items, among which are these `prompts`."""
    _check_out(analysis, options)
    return _run(analysis, suite_context(original, unlearned, prompts, **options), options)


def _check_out(analysis: Analysis, options: Running) -> None:
    patterns = STUDY.patterns(getattr(analysis, "figures", {}))
    STUDY.check(options.get("out"), patterns, inputs=[options, vars(analysis)])


def _run(analysis: Analysis, context: Context, options: Running) -> Study:
    if not analysis.needs_audit and context.thresholds != Thresholds(confidence=context.confidence):
        warnings.warn(f"of the thresholds, only `confidence` bears on the {analysis.name} analysis", stacklevel=4)
    if "statistic" in options and not (analysis.needs_audit or getattr(analysis, "has_traces", False)):
        warnings.warn(f"`statistic` has no effect on the {analysis.name} analysis", stacklevel=4)
    runner = Runner(context, [Plugin(analysis)], audit=False)
    with working_in(out := options.get("out")):
        runner.run(options.get("ray"))
        for error in runner.errors.values():
            raise error
        study = runner.studies[analysis.name]
        study.record["notes"] += context.pool.failure_notes()
        if out is not None:
            save_or_rescue(study.save, out)
    return study
