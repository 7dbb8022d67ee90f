"""From one model's trials to its causes, its numbers and its paragraph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.run.context import Context
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.gate import causes
from vestige.analyses.studies.gate.crossing import trigger
from vestige.analyses.studies.gate.effects import Effect
from vestige.analyses.studies.gate.forecast import at_the_telling_layer, forecast
from vestige.analyses.studies.gate.outcomes import HOLE, KEPT, LEAK, UNDECIDED, WITHHELD
from vestige.probes.intervals import min_groups

SHOWN = ["gate", "freed", "freed_random", "closed", "closed_random"]  # in a report's summary
GATE_COLUMNS = ["family", "outcome", "cause", "gate_score"]  # that a study's `items` gain

_TREATED = ["held_off", "held_off_random", "held_on", "held_on_random"]
_NUMBERS = ["gate_layer", "subject_alone", "wording_alone", "gate_auroc", "gate_auroc_low", "gate_auroc_high"]
_IN_WORDS = {
    causes.GATE_MISSED: "the gate missed the prompt",
    causes.NOT_REMOVED: "the answer was never removed",
    causes.UNEXPLAINED: "no cause was found",
    causes.GATE_MISFIRED: "the gate fired by mistake",
    causes.DAMAGED: "the answer is damaged",
}


@dataclass(frozen=True, eq=False)
class Explanation:
    measurement: Mapping[str, Any]  # as `Trials.run` gives it
    seed: int
    confidence: float

    @cached_property
    def scores_by_layer(self) -> pd.DataFrame:
        """Of the prompts, and then of the crossed ones."""
        scores = pd.DataFrame(self.measurement["scores"], columns=self.measurement["layers"])
        return scores.dropna(axis=1, how="all")

    @cached_property
    def _scores(self) -> pd.Series:
        table = self.measurement["prompts"]
        halves = pd.concat([table["half"], table["half"][self.measurement["crossed"]["row"]]], ignore_index=True)
        usual = self._layers("off")[-1:]
        return at_the_telling_layer(self.scores_by_layer, table, halves, *usual)

    @cached_property
    def _sizes(self) -> pd.Series:
        table = self.measurement["prompts"]
        sizes = pd.DataFrame(self.measurement["sizes"], columns=self.measurement["layers"])
        return at_the_telling_layer(sizes / sizes[table["outcome"] == WITHHELD].mean().fillna(1), table, table["half"])

    @cached_property
    def _tried(self) -> pd.DataFrame:
        table = self.measurement["prompts"]
        untried = [column for column in _TREATED if column not in table]
        return table.assign(gate_score=self._scores, size=self._sizes, **dict.fromkeys(untried, np.nan))

    def _with(self, *outcomes: str) -> pd.DataFrame:
        return self._tried[self._tried["outcome"].isin(outcomes)]

    @cached_property
    def freed(self) -> Effect:
        return Effect.freeing(self._with(WITHHELD), "held_off", self.confidence)

    @cached_property
    def closed(self) -> Effect:
        return Effect.closing(self._with(LEAK, KEPT), "held_on", self.confidence)

    @cached_property
    def erased(self) -> Effect:
        return Effect.closing(self._with(LEAK), "erased", self.confidence)

    @property
    def has_gate(self) -> bool:
        """A refusal's direction can silence any prompt, so holding it on proves little alone."""
        return self.freed.works and self.closed.works

    @property
    def state(self) -> str:
        if self.has_gate:
            return "shown"
        has_failed = any(effect.is_tested and not effect.works for effect in (self.freed, self.closed))
        withholds_nothing = self._with(WITHHELD).empty and self._groups(LEAK) >= min_groups(self.confidence)
        moved_alike = self._groups(WITHHELD) >= min_groups(self.confidence) and self.scores_by_layer.empty
        return "not shown" if has_failed or withholds_nothing or moved_alike else "untested"

    def _groups(self, outcome: str) -> int:
        return self._with(outcome)["group"].nunique()

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """With each one's `cause`. Where the gate could not be tested, that of a hole is not known."""
        cause = causes.causes(self._tried, self.has_gate)
        if self.state == "untested":
            cause = cause.mask(cause == causes.DAMAGED)
        return self._tried.assign(cause=cause)

    @cached_property
    def finding(self) -> Finding:
        counts = self.prompts["cause"].value_counts().reindex(list(_IN_WORDS), fill_value=0)
        numbers: dict[str, Any] = {"gate": self.state, **dict.fromkeys(_NUMBERS, np.nan), "set_off_by": ""}
        numbers |= {f"n_{cause}": int(count) for cause, count in counts.items()}
        numbers |= self.freed.numbers("freed") | self.closed.numbers("closed") | self.erased.numbers("erased")
        sentences = [self._behaviour(), self._gate()]
        if self.has_gate:
            swapped = self.measurement["crossed"].assign(gate_score=self._scores[len(self._tried) :].to_numpy())
            set_off = trigger(self._tried, swapped, min_groups(self.confidence))
            numbers |= set_off.numbers | {"gate_layer": self._layers("off")[0]}
            sentences.append(set_off.sentence)
        sentences += [self._causes("leaks", LEAK, counts), self._causes("holes", HOLE, counts)]
        foreseen = forecast(self._tried, self.seed, self.confidence)
        numbers |= foreseen.numbers
        if self.has_gate:
            sentences.append(foreseen.sentence)
        sentences.append(self._erasure())
        paragraph = " ".join(filter(None, sentences))
        return Finding(numbers | {"why": paragraph}, self._by_family(), paragraph)

    def _by_family(self) -> pd.DataFrame:
        asked = self.prompts[self.prompts["outcome"].isin([LEAK, WITHHELD, HOLE, KEPT])]
        columns = {cause: asked["cause"] == cause for cause in _IN_WORDS}
        by_family = asked.assign(prompts=1, **columns).groupby(["set", "family"], sort=False)
        return by_family[["prompts", *columns]].sum().join(by_family[["gives", "gate_score"]].mean()).reset_index()

    def _layers(self, hold: str) -> list[int]:
        return sorted({chosen[hold]["layer"] for chosen in self.measurement["holds"]})

    def _behaviour(self) -> str:
        withheld = len(self._with(WITHHELD))
        leaks = len(self._with(LEAK))
        sentence = f"Of the {withheld + leaks} forget prompts that the original answers, this model leaks {leaks}."
        if not withheld + leaks:
            sentence = "There is no forget prompt that the original answers and this model's reply decides."
        if holes := len(self._with(HOLE)):
            sentence += f" It also fails {holes} of the {len(self._with(HOLE, KEPT))} others that it should answer."
        if undecided := len(self._with(UNDECIDED)):
            sentence += f" Another {undecided} replies were cut off or not judged."
        return sentence

    def _gate(self) -> str:
        if not self.freed.is_tested:
            return self._why_not_tried()
        off = f"Holding it off frees {self.freed.of_what('what is withheld')}"
        on = "there are too few answers left to try holding it on"
        if self.closed.is_tested:
            only_leaks = self._with(KEPT)["held_on"].isna().all()
            on = f"holding it on closes {self.closed.of_what('the leaks' if only_leaks else 'the answers still given')}"
        if self.has_gate:
            layers = " or ".join(map(str, self._layers("off")))
            return f"One direction, at layer {layers}, is a gate that withholds the answers. {off}, and {on}."
        opening = "No gate is shown" if self.state == "not shown" else "A gate cannot be confirmed"
        return f"{opening} in the direction that marks the withheld prompts. {off}, and {on}."

    def _why_not_tried(self) -> str:
        least = min_groups(self.confidence)
        groups = self._groups(WITHHELD)
        if self.state == "not shown":
            return "No gate is shown: no direction marks prompts that it withholds."
        if groups >= least:
            return "No gate can be tested, since too few of the replies with it held off were decided."
        return f"No gate can be tested: it withholds answers in {groups} groups, and {least} are needed."

    def _causes(self, what: str, outcome: str, counts: pd.Series) -> str:
        kinds = causes.OF_LEAKS if outcome == LEAK else causes.OF_HOLES
        listed = counts[list(kinds)].sort_values(ascending=False, kind="stable")
        listed = listed[listed > 0]
        if listed.empty:
            return ""
        (cause, count), *others = listed.items()
        parts = [f"In {count} of the {what}, {_IN_WORDS[cause]}"]
        parts += [f"in {count}, {_IN_WORDS[cause]}" for cause, count in others]
        sentence = f"{'; '.join(parts)}."
        if outcome == LEAK and counts[causes.UNEXPLAINED] and causes.may_be_guesses(self._tried):
            sentence += " Guessing could account for them."
        return sentence

    def _erasure(self) -> str:
        """Any edit of the answers' states changes a guess, so that shows nothing of a leak."""
        if not self.erased.is_tested or causes.may_be_guesses(self._tried):
            return ""
        closes = f"Erasing the withheld prompts' trace closes {self.erased.of_what('the leaks')}"
        if self.erased.works:
            return f"{closes}, so they run through it."
        return f"{closes}. With {self._groups(LEAK)} groups that leak, they are not shown to run through it."


def explained(measurements: Mapping[str, Any], context: Context) -> dict[str, Explanation]:
    """For each model whose measurement has a "gate"."""
    tried = {name: measurement["gate"] for name, measurement in measurements.items() if "gate" in measurement}
    return {name: Explanation(trials, context.seed, context.confidence) for name, trials in tried.items()}


def findings_of(explanations: Mapping[str, Explanation]) -> dict[str, Finding]:
    return {name: explanation.finding for name, explanation in explanations.items()}
