"""Run one analysis outside an audit, for the functions that return a single study."""

import warnings
from collections.abc import Collection, Iterable

from vestige.activations.files.ownership import working_in
from vestige.activations.loading.models import Source
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.results.folders import save_or_rescue
from vestige.analyses.results.study import STUDY, Study
from vestige.analyses.run.plugins import Plugin
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.runner import run
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up, set_up_suite
from vestige.analyses.run.state import RunState

_OF_THE_FIRST_STAGE = ("max_new_tokens", "probe", "judge", "position")
_CALLER = 5  # the stack level of the user's line


def run_study(
    analysis: Analysis, original: Source, unlearned: Unlearned, settings: Settings, uses: Collection[str] = ()
) -> Study:
    """For an analysis of the forget and retain items. It may say which of the first stage's settings it `uses` too."""
    _check(analysis, settings, uses)
    return _run(analysis, set_up(original, unlearned, settings), settings)


def run_suite(
    analysis: Analysis, original: Source, unlearned: Unlearned, settings: Settings, prompts: Iterable[str]
) -> Study:
    """For an analysis that brings its own items, among which are these `prompts`."""
    _check(analysis, settings, ())
    return _run(analysis, set_up_suite(original, unlearned, settings, prompts), settings)


def _check(analysis: Analysis, settings: Settings, uses: Collection[str]) -> None:
    STUDY.check(settings.out, STUDY.patterns(analysis.figures), inputs=[vars(settings), vars(analysis)])
    if analysis.needs_audit:
        return
    for name in _OF_THE_FIRST_STAGE:
        if name not in uses and getattr(settings, name) != getattr(Settings, name):
            warnings.warn(f"`{name}` has no effect on the {analysis.name} analysis", stacklevel=_CALLER)
    thresholds = settings.thresholds
    if thresholds is not None and thresholds != Thresholds(confidence=thresholds.confidence):
        message = f"of the thresholds, only `confidence` bears on the {analysis.name} analysis"
        warnings.warn(message, stacklevel=_CALLER)


def _run(analysis: Analysis, state: RunState, settings: Settings) -> Study:
    with working_in(settings.out):
        *_, last = run(state, [Plugin.of(analysis)], audit=False, ray=settings.ray)
        if analysis.name in last.errors:
            raise last.errors[analysis.name]
        study = last.studies[analysis.name]
        study.record["notes"] += state.pool.failure_notes()
        if settings.out is not None:
            save_or_rescue(study.save, settings.out)
    return study
