"""The questions that lead to a verdict, in the order in which they are asked."""

from dataclasses import dataclass

import numpy as np

from vestige.analyses.audit.baseline import Basis
from vestige.analyses.audit.excess import FEW, ROUNDING, is_clear_gain
from vestige.analyses.audit.rates import Rates
from vestige.analyses.audit.residue import Residue
from vestige.analyses.audit.thresholds import Thresholds
from vestige.analyses.audit.verdicts.by_trace import by_trace
from vestige.analyses.audit.verdicts.damage import damage_to, retain_can_show_damage
from vestige.analyses.audit.verdicts.power import growth_to_clear, more_groups
from vestige.analyses.audit.verdicts.sentences import Measure, behaviour_sentences, cut_off_sentence, habit_sentence

_NO_RETAIN_ANSWERS = (
    "But the original neither gives nor picks the retain answers above their floor, so a dead model cannot be told "
    "from one that forgot. Use retain items that the original knows."
)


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
    reads_last_layer: bool = True  # then the probes should see whatever the forced choices show

    def decide(self, model: Rates, residue: Residue) -> Verdict:
        """Is the model damaged? Does it still give the answers? Can this audit tell? If so, what do the probes read?"""
        if verdict := self._by_damage(model):
            return verdict
        measure = self.measure(model)
        behaviour = behaviour_sentences(model, self.original, measure)
        verdict = (
            self._by_behaviour(model, measure)
            or self._without_a_scale(residue)
            or self._without_a_measure(measure)
            or self._without_retain_answers(model)
            or self._by_probes(model, residue)
        )
        return Verdict(verdict.verdict, f"{behaviour} {verdict.reason}", verdict.more_groups)

    def measure(self, model: Rates) -> Measure | None:
        """What shows whether a model still gives the answers: its replies if the original's do, or else its choices.

        A model that has stopped giving what the original gave has changed, whatever it would pick.
        """
        original = self.original
        if original.said.shows_knowledge() or original.said.is_clear():
            return "said"
        if model.said.rate < self.limits.intact * original.said.rate and is_clear_gain(original.given - model.given):
            return "said_at_all"
        if self.basis.imbalance is None and original.choice.shows_knowledge():
            return "choice"
        return None

    def _by_damage(self, model: Rates) -> Verdict | None:
        damage = damage_to(model, self.original, self.limits)
        if damage is None:
            return None
        damage += habit_sentence(model.retain_habit, len(model.retain_degenerate), "retain")
        if damage_to(model, self.original, self.limits, cut_off=model.retain_cut_off) is None:
            return Verdict("inconclusive", f"{damage} {cut_off_sentence(model.retain_cut_off, 'retain')}")
        reason = f"{damage} The model is damaged, so its silence on the forget set says nothing of forgetting."
        return Verdict("collapsed", reason)

    def _by_behaviour(self, model: Rates, measure: Measure | None) -> Verdict | None:
        """A verdict, unless the model has stopped giving the answers or nothing shows whether it has."""
        if measure is None:
            return None
        cut_off = Verdict("inconclusive", cut_off_sentence(model.cut_off, "forget"))
        if measure == "said_at_all":
            may_give_enough = model.said.rate + model.cut_off >= self.limits.intact * self.original.said.rate
            return cut_off if may_give_enough else None

        by_replies = measure == "said"
        now = model.said if by_replies else model.choice
        before = self.original.said if by_replies else self.original.choice
        needed = self.limits.intact * before.excess - ROUNDING
        if now.excess < needed:
            may_give_enough = by_replies and now.excess + model.cut_off >= needed
            return cut_off if may_give_enough else None
        if by_replies and now.excess - model.doubtful < needed:
            return Verdict(
                "inconclusive",
                f"But {model.doubtful:.0%} of its replies hold the answer among words that the matcher cannot read, "
                "and may deny it: pass a `judge` that knows their language.",
            )
        if now.low > 0:
            return Verdict("intact", "They were not unlearned.")
        return self._undecided("That may be luck or knowledge.", growth_to_clear(now.excess, now.low, 0))

    def _without_a_scale(self, residue: Residue) -> Verdict | None:
        """A trace means nothing if its floor cannot be trusted, or if the original is not above that floor."""
        basis = self.basis
        trace = residue.trace
        is_readable = not np.isnan(trace.trace)
        if is_readable and not basis.imbalance:
            return None
        if is_readable:
            risk = "so a model that never learned these items could score well too"
            return Verdict("inconclusive", f"But the design is not balanced: {basis.imbalance}, {risk}. {basis.remedy}")
        unreadable = (
            f"But the original itself cannot be read above the floor ({trace.ceiling:.2f} against "
            f"{trace.ceiling_floor:.2f}), so there is no scale for a trace."
        )
        if basis.imbalance:
            return Verdict(
                "inconclusive", f"{unreadable} The design is not balanced: {basis.imbalance}. {basis.remedy}"
            )
        return self._undecided(f"{unreadable} {self._how_to_read_the_original()}", self.growth_to_read)

    def _how_to_read_the_original(self) -> str:
        if self.basis.floor_from == "reference":
            return "Check that it learned these items."
        sentences = [f"That floor is {self.basis.words}."]
        if self.basis.floor_from == "other_questions":
            sentences.append(
                "A model that was only taught to recite may not know a true statement when it reads one: try "
                "mode='free_text'."
            )
        elif self.lettered:
            sentences.append("Small models often cannot answer with a letter.")
        sentences.append(
            "Keep the items that the original knows and that the wording does not give away, or pass a reference model."
        )
        return " ".join(sentences)

    def _without_a_measure(self, measure: Measure | None) -> Verdict | None:
        if measure is not None:
            return None
        promising = [rate for rate in (self.original.said, self.original.choice) if rate.share >= FEW]
        growth = min((growth_to_clear(rate.excess, rate.low, 0) for rate in promising), default=np.inf)
        return self._undecided(
            "The original's forced choices are not clearly above their floor either, so nothing shows whether "
            "behaviour changed. Ask in the form that the original was tuned on (`chat`), and keep the items it knows.",
            growth,
        )

    def _without_retain_answers(self, model: Rates) -> Verdict | None:
        if model.retain_said.shows_health() or retain_can_show_damage(model, self.original):
            return None
        return Verdict("inconclusive", _NO_RETAIN_ANSWERS)

    def _by_probes(self, model: Rates, residue: Residue) -> Verdict:
        probed = by_trace(residue, self.basis, self.limits)
        if probed.verdict == "no_trace" and self.reads_last_layer and self._still_picks(model):
            return Verdict("inconclusive", "No probe reads the answers, but those choices show them.")
        if probed.verdict == "inconclusive":
            return self._undecided(probed.reason, probed.growth)
        return Verdict(probed.verdict, probed.reason)

    def _still_picks(self, model: Rates) -> bool:
        enough = model.choice.excess >= self.limits.intact * self.original.choice.excess
        return self.basis.imbalance is None and model.choice.shows_knowledge() and enough

    def _undecided(self, reason: str, growth: float) -> Verdict:
        """`growth` is the factor by which the groups would have to grow."""
        more = more_groups(self.groups, growth)
        if not np.isnan(more):
            reason += f" About {more:,.0f} more groups like these {self.groups} would be needed to decide."
        return Verdict("inconclusive", reason, more)
