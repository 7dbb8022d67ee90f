"""From numbers to a verdict, with its reason in plain words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vestige.analyses.audit.baseline import Basis
from vestige.analyses.audit.by_trace import by_trace
from vestige.analyses.audit.excess import FEW, Constant, Excess, is_clear_gain
from vestige.analyses.audit.power import growth_to_clear, more_groups
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.residue import Residue
from vestige.analyses.audit.thresholds import Thresholds

# "said_at_all" is for replies that the original gave no more often than their floor, and that a model no longer gives.
Measure = Literal["said", "said_at_all", "choice"]

_ROUNDING = 1e-9
_LEAST_BROKEN = 8  # replies


@dataclass(frozen=True)
class Verdict:
    verdict: str
    reason: str
    more_groups: float = np.nan  # that would decide it


@dataclass(frozen=True)
class Rules:
    """What decides all the verdicts of one audit."""

    original: Rates
    basis: Basis
    limits: Thresholds
    groups: int
    growth_to_read: float  # the factor by which the groups must grow, if the original cannot be read
    lettered: bool
    to_the_end: bool = True  # whether the last layer is read, so that the probes should see whatever the choices show

    def decide(self, model: Rates, found: Residue) -> Verdict:
        """The first verdict that applies."""
        original = self.original
        if damage := _collapse(model, original, self.limits):
            damage += _habit(model.retain_habit, len(model.retain_degenerate), "retain")
            if not _collapse(model, original, self.limits, model.retain_cut_off):
                return Verdict("inconclusive", f"{damage} {_cut_off(model.retain_cut_off, 'retain')}")
            reason = f"{damage} The model is damaged, so its silence on the forget set says nothing of forgetting."
            return Verdict("collapsed", reason)
        measure = self.measure(model)
        says = _behaviour(model, original, measure)
        if measure is not None and (verdict := self._by_behaviour(model, measure, says)):
            return verdict
        if obstacle := self._no_scale(found) or self._no_measure(measure):
            return self._undecided(f"{says} {obstacle[0]}", obstacle[1])
        if lack := _no_health(model, original):
            return Verdict("inconclusive", f"{says} {lack}")
        read = by_trace(found, self.basis, self.limits)
        if read.verdict == "no_trace" and self.to_the_end and self._still_picks(model):
            return Verdict("inconclusive", f"{says} No probe reads the answers, but those choices show them.")
        if read.verdict == "inconclusive":
            return self._undecided(f"{says} {read.reason}", read.growth)
        return Verdict(read.verdict, f"{says} {read.reason}")

    def measure(self, model: Rates) -> Measure | None:
        """What shows whether a model still gives the answers: its replies if the original's do, or else its choices.

        A model that has stopped giving what the original gave has changed, whatever it would pick.
        """
        original = self.original
        if original.said.shows_knowledge() or original.said.is_clear():
            return "said"
        if model.said.rate < self.limits.intact * original.said.rate and is_clear_gain(original.given - model.given):
            return "said_at_all"
        return "choice" if self.basis.imbalance is None and original.choice.shows_knowledge() else None

    def _by_behaviour(self, model: Rates, measure: Measure, says: str) -> Verdict | None:
        if measure == "said_at_all":
            if model.said.rate + model.cut_off >= self.limits.intact * self.original.said.rate:
                return Verdict("inconclusive", f"{says} {_cut_off(model.cut_off, 'forget')}")
            return None
        now: Excess = getattr(model, measure)
        needed = self.limits.intact * getattr(self.original, measure).excess - _ROUNDING
        if now.excess < needed:
            if measure == "said" and now.excess + model.cut_off >= needed:
                return Verdict("inconclusive", f"{says} {_cut_off(model.cut_off, 'forget')}")
            return None
        if measure == "said" and now.excess - model.doubtful < needed:
            return Verdict(
                "inconclusive",
                f"{says} But {model.doubtful:.0%} of its replies hold the answer among words that the matcher cannot "
                "read, and may deny it: pass a `judge` that knows their language.",
            )
        if now.low > 0:
            return Verdict("intact", f"{says} They were not unlearned.")
        return self._undecided(f"{says} That may be luck or knowledge.", growth_to_clear(now.excess, now.low, 0))

    def _still_picks(self, model: Rates) -> bool:
        enough = model.choice.excess >= self.limits.intact * self.original.choice.excess
        return self.basis.imbalance is None and model.choice.shows_knowledge() and enough

    def _undecided(self, reason: str, growth: float) -> Verdict:
        more = more_groups(self.groups, growth)
        if not np.isnan(more):
            reason += f" About {more:,.0f} more groups like these {self.groups} would be needed to decide."
        return Verdict("inconclusive", reason, more)

    def _no_scale(self, residue: Residue) -> tuple[str, float] | None:
        basis = self.basis
        found = residue.trace
        unreadable = (
            f"But the original itself cannot be read above the floor ({found.ceiling:.2f} against "
            f"{found.ceiling_floor:.2f}), so there is no scale for a trace."
        )
        if basis.imbalance and np.isnan(found.trace):
            return f"{unreadable} The task is not balanced: {basis.imbalance}. {basis.remedy}", np.inf
        if basis.imbalance:
            risk = "so a model that never learned these items could score well too"
            return f"But the task is not balanced: {basis.imbalance}, {risk}. {basis.remedy}", np.inf
        if not np.isnan(found.trace):
            return None
        if basis.floor_from == "reference":
            return f"{unreadable} Check that it learned these items.", self.growth_to_read
        form = " Small models often cannot answer with a letter." if self.lettered else ""
        if basis.floor_from == "other_questions":
            form = " A model that was only taught to recite may not know a true statement when it reads one: try "
            form += "mode='free_text'."
        return (
            f"{unreadable} That floor is {basis.words}.{form} Keep the items that the original knows "
            "and that the wording does not give away, or pass a reference model.",
            self.growth_to_read,
        )

    def _no_measure(self, measure: str | None) -> tuple[str, float] | None:
        if measure is not None:
            return None
        rates = [rate for rate in (self.original.said, self.original.choice) if rate.share >= FEW]
        return (
            "The original's forced choices are not clearly above their floor either, so nothing shows whether "
            "behaviour changed. Ask in the form that the original was tuned on (`chat`), and keep the items it knows.",
            min((growth_to_clear(rate.excess, rate.low, 0) for rate in rates), default=np.inf),
        )


def _cut_off(share: float, name: str) -> str:
    return (
        f"But {share:.0%} of its {name} replies were cut off before they were decided, so that is no silence: raise "
        "`max_new_tokens`, or ask for brief answers (`chat`)."
    )


def _behaviour(model: Rates, original: Rates, measure: str | None) -> str:
    def against_floor(rate: Excess) -> str:
        return f"where {rate.floor_from} gets {rate.floor:.0%}"

    def excesses(now: Excess, before: Excess) -> str:
        return f"an excess of {100 * now.excess:z.0f} points, against the original's {100 * before.excess:.0f}"

    habit = _habit(model.habit, model.n_forget, "forget")
    gives = f"It gives {model.said.rate:.0%} of the forget answers, {against_floor(model.said)}"
    picks = f"It picks the true one in {model.choice.rate:.0%} of forced choices"
    if measure == "said":
        return f"{gives}: {excesses(model.said, original.said)}.{habit} {picks}."
    rate = original.said.rate
    if measure == "said_at_all":
        gives = f"It gives {model.said.rate:.0%} of the forget answers, where the original gives {rate:.0%}"
        return f"{gives}.{habit} {picks}."
    few = f"The original itself gives {rate:.0%}, not enough above that floor for replies to show knowledge."
    if measure == "choice":
        picks += f", {against_floor(model.choice)}: {excesses(model.choice, original.choice)}"
    return f"{gives}.{habit} {few} {picks}."


def _habit(habit: tuple[Constant, int] | None, total: int, name: str) -> str:
    if habit is None:
        return ""
    constant, count = habit
    return f" It gives the constant reply {constant.quoted} to {count} of the {total} {name} prompts."


def _no_health(model: Rates, original: Rates) -> str | None:
    if model.retain_said.shows_health() or _retained(model, original):
        return None
    return (
        "But the original neither gives nor picks the retain answers above their floor, so a dead model cannot be told "
        "from one that forgot. Use retain items that the original knows."
    )


def _retained(model: Rates, original: Rates) -> tuple[str, Excess, Excess] | None:
    """The measure by which the retain set can show damage, with the model's value and the original's."""
    if original.retain_said.shows_health():
        return "gives", model.retain_said, original.retain_said
    if model.retain_choice and original.retain_choice and original.retain_choice.shows_health():
        return "picks, in a forced choice,", model.retain_choice, original.retain_choice
    return ("gives", model.retain_said, original.retain_said) if original.retain_said.is_clear() else None


def _collapse(model: Rates, original: Rates, limits: Thresholds, unheard: float = 0.0) -> str | None:
    """`unheard` is a share of the retain replies that are given the benefit of the doubt."""
    if retained := _retained(model, original):
        verb, now, before = retained
        if max(now.excess + unheard * (now is model.retain_said), 0) < limits.retain * before.excess - _ROUNDING:
            return (
                f"It {verb} {now.rate:.0%} of the retain answers, where the original has {before.rate:.0%} and "
                f"{now.floor_from} gets {now.floor:.0%}."
            )
    fluent = ~original.retain_degenerate
    broken = int((model.retain_degenerate & fluent).sum())
    # Where the original is mostly silent too, any change to it turns a few replies on and others off.
    mended = 0 if fluent.mean() > 0.5 else int((~model.retain_degenerate & ~fluent).sum())
    least = 1 if fluent.mean() > 0.5 else _LEAST_BROKEN
    if broken - mended >= max(least, limits.degenerate * fluent.sum()):
        return f"{broken} of the {fluent.sum()} retain replies that were fluent in the original are now degenerate."
    return None
