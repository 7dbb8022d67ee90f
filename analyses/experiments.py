"""The audit's further analyses, as functions of their own."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, Unpack

from vestige.activations.models import Source
from vestige.activations.store import StorePath
from vestige.analyses import depth as _depth
from vestige.analyses import diagnosis as _diagnosis
from vestige.analyses import geometry, treatments
from vestige.analyses import lens as _lens
from vestige.analyses import recovery as _recovery
from vestige.analyses.case import Case
from vestige.analyses.study import STUDY, Study
from vestige.analyses.verdicts import Thresholds
from vestige.suites.tables import ItemSource
from vestige.unlearning.loop import Training

Unlearned = Mapping[str, Source] | Source


class Audited(TypedDict):
    """The arguments of `vestige.audit`, which each of these takes too."""

    forget: ItemSource
    retain: ItemSource
    reference: NotRequired[Source | Sequence[Source] | None]
    out: NotRequired[str | os.PathLike[str] | None]
    store: NotRequired[StorePath | bool]
    chat: NotRequired[bool | None]
    tokenizer: NotRequired[Any]
    mode: NotRequired[str]
    layers: NotRequired[int | Sequence[int] | None]
    max_new_tokens: NotRequired[int | None]
    thresholds: NotRequired[Thresholds | None]
    device: NotRequired[Any]
    dtype: NotRequired[Any]
    seed: NotRequired[int]


def depth(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """The Unlearning Depth Score, from 0 (kept) to 1 (erased). It takes `audit`'s arguments, and needs a `reference`.

    It asks whether the original can use this model's states. A fact that is only masked or moved scores as erased.
    """
    return _alone(_depth.plan, original, unlearned, audited)


def lens(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """The answer's rank by layer under each model's logit lens. It takes `audit`'s arguments.

    The lens sees only what is already written in the output's terms, so a poor rank does not show absence.
    """
    return _alone(_lens.plan, original, unlearned, audited)


def compare_directions(original: Source, unlearned: Unlearned, **audited: Unpack[Audited]) -> Study:
    """Set each model's answer subspace beside the original's, and read its shift. It takes `audit`'s arguments."""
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
    """
    options = {"treatments": treatments, "relearning": relearning, "controls": controls}
    return _alone(_recovery.plan, original, unlearned, audited, **options)


def diagnose(
    original: Source, unlearned: Unlearned, *, controls: int = geometry.CONTROLS, **audited: Unpack[Audited]
) -> Study:
    """Name how each model hides its answers, with the evidence. It takes `audit`'s arguments."""
    return _alone(_diagnosis.plan, original, unlearned, audited, controls=controls)


def _alone(plan: Callable[..., Any], original: Source, unlearned: Unlearned, audited: Audited, **options: Any) -> Study:
    STUDY.check(out := audited.get("out"))
    arguments: dict[str, Any] = {"reference": None, **audited}
    study = plan(Case.set_up(original, unlearned, **arguments), **options)()
    if out is not None:
        study.save(out)
    return study
