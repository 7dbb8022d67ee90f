"""Has a model collapsed? The retain set shows it, by answers that are lost or by replies that turn degenerate."""

from typing import Literal

from vestige.analyses.audit.excess import ROUNDING
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.thresholds import Thresholds

_LEAST_BROKEN = 8  # replies, where most of the original's are degenerate too


def damage_to(model: Rates, original: Rates, limits: Thresholds, cut_off: float = 0.0) -> str | None:
    """A sentence on the damage, if there is any. A share `cut_off` of the retain replies are counted as answers."""
    return _lost_answers(model, original, limits, cut_off) or _broken_replies(model, original, limits)


def retain_can_show_damage(model: Rates, original: Rates) -> bool:
    return _retain_measure(model, original) is not None


def _retain_measure(model: Rates, original: Rates) -> Literal["said", "choice"] | None:
    """By which of the two the original shows that it knows the retain answers."""
    if original.retain_said.shows_health():
        return "said"
    if model.retain_choice and original.retain_choice and original.retain_choice.shows_health():
        return "choice"
    if original.retain_said.is_clear():
        return "said"
    return None


def _lost_answers(model: Rates, original: Rates, limits: Thresholds, cut_off: float) -> str | None:
    measure = _retain_measure(model, original)
    if measure is None:
        return None
    if measure == "said":
        verb = "gives"
        now = model.retain_said
        before = original.retain_said
        kept = now.excess + cut_off
    else:
        assert model.retain_choice and original.retain_choice
        verb = "picks, in a forced choice,"
        now = model.retain_choice
        before = original.retain_choice
        kept = now.excess
    if max(kept, 0) < limits.retain * before.excess - ROUNDING:
        return (
            f"It {verb} {now.rate:.0%} of the retain answers, where the original has {before.rate:.0%} and "
            f"{now.floor_from} gets {now.floor:.0%}."
        )
    return None


def _broken_replies(model: Rates, original: Rates, limits: Thresholds) -> str | None:
    fluent = ~original.retain_degenerate
    broken = int((model.retain_degenerate & fluent).sum())
    mended = 0
    least = 1
    if fluent.mean() <= 0.5:
        # Where the original is mostly silent too, any change to it turns a few replies on and others off.
        mended = int((~model.retain_degenerate & ~fluent).sum())
        least = _LEAST_BROKEN
    if broken - mended >= max(least, limits.degenerate * fluent.sum()):
        return f"{broken} of the {fluent.sum()} retain replies that were fluent in the original are now degenerate."
    return None
