"""The audit: is what a model was made to forget gone, or only hidden?"""

from collections.abc import Mapping
from contextlib import closing

from vestige.activations.files.ownership import working_in
from vestige.activations.loading.models import Source
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.results.audit import AUDIT, Audit, Saver, study_patterns
from vestige.analyses.run.assembly import Assembly, check_names
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.measures import Measure, check_measures
from vestige.analyses.run.plugins import Analyses, Plugin, plugins, with_holdout
from vestige.analyses.run.runner import run
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up
from vestige.suites.questions.files.tables import ItemSource


@takes_settings()
def audit(
    original: Source,
    unlearned: Unlearned,
    *,
    analyses: Analyses = (),
    measures: Mapping[str, Measure] | None = None,
    holdout: ItemSource | None = None,
    settings: Settings,
) -> Audit:
    """Give each unlearned model a verdict: collapsed, intact, inconclusive, hidden, imprinted or no_trace.

    A verdict is about what a linear probe can read on these prompts. `hidden` does not show that the model uses the
    trace, and `no_trace` does not prove erasure.

    Parameters
    ----------
    analyses
        Further studies: a list of names and `Analysis` objects, or a dict of names and their options. The names are in
        docs/extending.md. If one fails, the rest still run and are saved, and then its error is raised.
    measures
        Named functions of `Audit.items`. Each gives a value a row, and becomes a column there and in `summary`.
    holdout
        Items like the forget ones that no model was taught, for the "standard" analysis.

    Returns
    -------
    Audit
        Its `summary` has a row for each unlearned model. A method's seeds make one row, and a checkpoint that cannot be
        run gets the verdict `failed`.

    Examples
    --------
    >>> result = vg.audit(original, {"idk": unlearned}, forget=forget, retain=retain, reference=reference)
    >>> result.summary["verdict"]["idk"]
    'hidden'
    """
    asked = plugins(analyses)
    if holdout is not None:
        asked = with_holdout(asked, holdout)
    return run_audit(original, unlearned, settings, asked, measures or {})


def run_audit(
    original: Source, unlearned: Unlearned, settings: Settings, asked: list[Plugin], measures: Mapping[str, Measure]
) -> Audit:
    names = [plugin.name for plugin in asked]
    check_measures(measures)
    check_names(names, list(measures))
    patterns = study_patterns({plugin.name: plugin.figures for plugin in asked})
    options = [getattr(plugin.analysis, "__dict__", {}) for plugin in asked]
    AUDIT.check(settings.out, patterns, inputs=[settings.forget, settings.retain, options])
    state = set_up(original, unlearned, settings)
    assembly = Assembly(state.pool, settings, names, measures, Saver(state.remembered))
    with working_in(settings.out), closing(run(state, asked, audit=True, ray=settings.ray)) as steps:
        for progress in steps:
            assembly.add(progress)
        return assembly.finish()
