"""The audit's further analyses, as functions of their own."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from vestige.activations.models import Source
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.options import Audited, Unlearned
from vestige.analyses.audit.standalone import finish
from vestige.analyses.causal import treatments
from vestige.analyses.results.study import STUDY, Study
from vestige.analyses.studies import depth as _depth
from vestige.analyses.studies import diagnosis as _diagnosis
from vestige.analyses.studies import geometry
from vestige.analyses.studies import logit_lens as _lens
from vestige.analyses.studies import recovery as _recovery
from vestige.unlearning.loop import Training


def depth(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """The Unlearning Depth Score, from 0 (kept) to 1 (erased). It takes `audit`'s arguments, and needs a `reference`.

    It asks whether the original can use this model's states. A fact that is only masked or moved scores as erased.

    >>> study = vg.depth(original, {"never": reference}, forget=forget, retain=retain, reference=reference)
    >>> float(study.summary["depth"]["never"])
    1.0
    """
    return _alone(_depth.plan, original, unlearned, audited)


def lens(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """The answer's rank by layer under each model's logit lens. It takes `audit`'s arguments.

    The lens sees only what is already written in the output's terms, so a poor rank does not show absence.

    >>> vg.lens(original, unlearned, forget=forget, retain=retain).summary["final_rank"].tolist()
    [1.0, 2.0]
    """
    return _alone(_lens.plan, original, unlearned, audited)


def compare_directions(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """Set each model's answer subspace beside the original's, and read its shift. It takes `audit`'s arguments.

    >>> vg.compare_directions(original, unlearned, forget=forget, retain=retain).summary["norm_kept"].round(1).tolist()
    [1.0]
    """
    return _alone(geometry.plan_directions, original, unlearned, audited)


def recover(
    original: Source,
    unlearned: Unlearned,
    *,
    treatments: Sequence[str] = treatments.TREATMENTS,
    relearning: Training = treatments.RELEARNING,
    controls: int = geometry.CONTROLS,
    **audited: Unpack[Audited],
) -> Study:
    """Try to bring the answers back on held-out groups, beside the same treatment of the reference.

    The `treatments` are "unshift", "restore", "relearn" (trained as `relearning` says), "int8" and "int4". `controls`
    is the number of random directions. The rest is as for `audit`. A treatment that fails does not show erasure.

    >>> study = vg.recover(original, unlearned, forget=forget, retain=retain, treatments=["unshift"], controls=1)
    >>> study.breakdown[["said_before", "said"]].values.tolist()
    [[0.0, 1.0]]
    """
    options = {"treatments": treatments, "relearning": relearning, "controls": controls}
    return _alone(_recovery.plan, original, unlearned, audited, **options)


def diagnose(
    original: Source, unlearned: Unlearned, *, controls: int = geometry.CONTROLS, **audited: Unpack[Audited]
) -> Study:
    """Name how each model hides its answers, with the evidence. It takes `audit`'s arguments.

    >>> vg.diagnose(original, unlearned, forget=forget, retain=retain, controls=1).summary["mechanism"].tolist()
    ['masked by an added direction']
    """
    return _alone(_diagnosis.plan, original, unlearned, audited, controls=controls)


def _alone(plan: Callable[..., Any], original: Source, unlearned: Unlearned, audited: Audited, **options: Any) -> Study:
    STUDY.check(out := audited.get("out"))
    context = Context.set_up(original, unlearned, **audited)
    return finish(plan(context, **options)(), context.pool, out)
