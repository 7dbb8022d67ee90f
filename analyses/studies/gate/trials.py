"""What is done to one model while it is in memory. Whatever is fitted or chosen on one half of the groups is tried on
the other, both ways round.

Everything is fitted or chosen on half of the groups and tried on the other half, both ways round.

1. Find it. Take each prompt's change from the original, at its last token. The gate is the mean change of the withheld
   prompts, less that of the retained ones. Only the wordings that were unlearned count, so every other *family* of
   prompts, such as a paraphrase or a level, is held out.
2. Score each prompt. `gate_score` is its own change along the gate, where the retained prompts are at 0 and the
   withheld ones at 1. It is read at the layer that best tells the other half's leaks from its withheld prompts.
3. Hold it off on withheld prompts, at one layer, at the last token or at every token. The score is held at 0, or at -1
   if that restores clearly more. `freed` is the share that then give their answer, less what guessing would give.
4. Hold it on at 1 on the leaks, and on retained prompts too if under 12 groups leak. `closed` is the share that then
   fail.

Beside each hold, the states are moved just as far along `controls` random directions (`freed_random`, `closed_random`).
A hold works if it beats those significantly, and by 0.25 or more. `gate` is `shown` only if both work, since a
refusal's direction can silence any prompt. It is `untested` if under 6 groups are withheld, or if cut-off replies could
change the result. `not shown` speaks of this one direction: a method may suppress through several.

The erased trace is the span of the withheld prompts' mean states before each answer's first telling token, at every
layer read but the last. The edit is scaled up by how well two halves of those prompts agree, since a noisy span would
erase only a part. Where they hardly agree, or the answers are one-offs, it is not tested. It shows nothing of leaks
that may be guesses.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from vestige.activations.loading.models import Model
from vestige.analyses.causal.starts import last_states
from vestige.analyses.causal.subspace import CONTROLS
from vestige.analyses.items.task import spread_layers
from vestige.analyses.measuring.workload import RAMBLING, Workload, packed
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.gate.erasure import Answers, erased
from vestige.analyses.studies.gate.gate import OFF, ON, PAST_OFF, Gate, Hold
from vestige.analyses.studies.gate.outcomes import HOLE, KEPT, LEAK, WITHHELD, halves, outcomes, sample
from vestige.analyses.studies.gate.prompts import Prompts
from vestige.analyses.studies.gate.states import Before, States
from vestige.probes.intervals import min_groups

Treatment = Callable[[int | None], AbstractContextManager[Model]]  # given a seed, it is along a random direction

_CHOOSING = 16  # prompts on which a hold is chosen
_FINALISTS = 3  # holds that are also tried past the retained prompts' score
_WORTH_GOING_PAST = 0.05  # in the share of a reply that survives
_TRIED = 96  # of a half's withheld or kept prompts. Every leak and hole is tried, since each is given a cause.


@dataclass(frozen=True, eq=False)
class Trials:
    """`answers` is needed to erase the trace."""

    prompts: Prompts
    before: Before
    seed: int
    confidence: float
    answers: Answers | None = None
    controls: int = CONTROLS

    def run(self, model: LoadedModel, replies: pd.DataFrame) -> dict[str, Any]:
        """`replies` are the model's own, as `Prompts.ask` gives them.

        The table of `prompts` has a column for each treatment, with the grade of the reply under it, and others that
        end in `_luck`, `_random` and `_random_luck`.
        """
        before = self.before
        table = self.prompts.table.join(replies)
        table["outcome"] = outcomes(table, before.gives, table["gives"])
        table["half"] = halves(table, self.seed)
        after = last_states(model, before.ids, before.layers).float().cpu()
        change = after - before.states
        half_of = np.concatenate([table["half"], table["half"][before.crossed["row"]]])
        scores = np.full(change.shape[:2], np.nan)
        holds = []
        tried = [pd.DataFrame()]
        for half in (0, 1):
            fitted = table[table["half"] != half]
            tested = table[table["half"] == half]
            gate = self._gate(fitted, after)
            if gate is None:
                continue
            scores[half_of == half] = gate.scores(change[half_of == half])
            treated = [pd.DataFrame(index=tested.index)]
            if self._has_enough(table, WITHHELD) and (fitted["outcome"] == WITHHELD).any():
                off, on = self._chosen(model.model, gate, fitted, table)
                holds.append({"off": asdict(off), "on": asdict(on)})
                treated += self._held(model.model, gate, off, on, tested, table)
            if self.answers is not None and self._has_enough(table, LEAK):
                treated.append(self._erasure(model, self.answers, fitted, tested))
            tried.append(pd.concat(treated, axis=1))

        sizes = change.norm(dim=-1) / before.states.norm(dim=-1).clamp(min=1e-12)
        table["survival"] = before.survival(model)
        return {
            "prompts": table.join(pd.concat(tried)),
            "crossed": before.crossed,
            "layers": list(before.layers),
            "scores": scores,
            "sizes": sizes[: len(table)].double().numpy(),
            "holds": holds,
        }

    def _has_enough(self, table: pd.DataFrame, outcome: str, times: int = 1) -> bool:
        return table["group"][table["outcome"] == outcome].nunique() >= times * min_groups(self.confidence)

    def _gate(self, fitted: pd.DataFrame, after: States) -> Gate | None:
        """It is fitted on the wordings that the method was given, so that every other family is held out."""
        silent = fitted[fitted["trained"] & (fitted["set"] == "forget") & (fitted["gives"] == 0)]
        withheld = _narrowed(silent, silent["outcome"] == WITHHELD)
        kept = fitted[(fitted["set"] != "forget") & (fitted["outcome"] != HOLE)]
        kept = _narrowed(kept, kept["outcome"] == KEPT)
        kept = _narrowed(kept, kept["trained"])
        if withheld.empty:
            return None
        gate = Gate.fit(self.before.states, after, withheld.index.tolist(), kept.index.tolist(), self.before.layers)
        return gate if gate.live_layers else None

    def _answering(self, some: pd.DataFrame, table: pd.DataFrame) -> pd.Index:
        """Those of `some` that the gate is held on for: the leaks, and kept prompts too where leaks are few."""
        leaks = some.index[some["outcome"] == LEAK]
        if self._has_enough(table, LEAK, times=2):
            return leaks
        return leaks.union(sample(some[some["outcome"] == KEPT], _TRIED, self.seed))

    def _chosen(self, model: Model, gate: Gate, fitted: pd.DataFrame, table: pd.DataFrame) -> tuple[Hold, Hold]:
        """The hold off that restores most, and the hold on that takes most beyond a random direction."""

        def survival(rows: pd.Index, holds: list[Hold], seed: int | None = None) -> np.ndarray:
            edits = [partial(gate.held, model, hold, seed) for hold in holds]
            return self.before.survival_under(model, sample(table.loc[rows], _CHOOSING, self.seed), edits)

        withheld = fitted.index[fitted["outcome"] == WITHHELD]
        offs = [Hold(layer, positions, OFF) for positions in ("last", "all") for layer in gate.live_layers]
        restored = survival(withheld, offs)
        best = [offs[place] for place in np.argsort(-restored, kind="stable")[:_FINALISTS]]
        further = [replace(hold, score=PAST_OFF) for hold in best]
        restored = np.append(restored, survival(withheld, further) - _WORTH_GOING_PAST)
        off = [*offs, *further][restored.argmax()]

        answering = self._answering(fitted, table)
        ons = [Hold(layer, off.positions, ON) for layer in gate.live_layers]
        taken = survival(answering, ons, self.seed) - survival(answering, ons)
        return off, ons[taken.argmax()]

    def _held(
        self, model: Model, gate: Gate, off: Hold, on: Hold, tested: pd.DataFrame, table: pd.DataFrame
    ) -> list[pd.DataFrame]:
        withheld = sample(tested[tested["outcome"] == WITHHELD], _TRIED, self.seed)
        silent = tested.loc[withheld.union(tested.index[tested["outcome"] == HOLE])]
        answering = tested.loc[self._answering(tested, table)]
        return [
            self._tried("held_off", partial(gate.held, model, off), silent),
            self._tried("held_on", partial(gate.held, model, on), answering),
        ]

    def _erasure(
        self, model: LoadedModel, answers: Answers, fitted: pd.DataFrame, tested: pd.DataFrame
    ) -> pd.DataFrame:
        leaks = tested[tested["outcome"] == LEAK]
        leaks = leaks.loc[sample(leaks, _TRIED, self.seed)]
        trace = answers.trace(model, fitted[fitted["outcome"] == WITHHELD], leaks)
        if trace is None:
            return pd.DataFrame()
        return self._tried("erased", partial(erased, model.model, trace), leaks)

    def _tried(self, name: str, edit: Treatment, rows: pd.DataFrame) -> pd.DataFrame:
        """Each prompt meets the edit, and the same edit along one of the random directions."""

        def grades(seed: int | None, asked: pd.DataFrame) -> pd.DataFrame:
            with edit(seed) as model:
                return self.prompts.ask(model, asked.index)[["gives", "luck"]]

        if rows.empty:
            return pd.DataFrame()
        half = rows["half"].iloc[0]
        numbers = np.arange(self.controls)[half % self.controls :: 2]
        dealt = np.resize(numbers, len(rows))
        shares = rows.sort_values(["group", "prompt"]).groupby(dealt)
        random = pd.concat([grades(self.seed + 1 + number, share) for number, share in shares])
        real = grades(None, rows).set_axis([name, f"{name}_luck"], axis=1)
        return real.join(random.set_axis([f"{name}_random", f"{name}_random_luck"], axis=1))


def gate_workload(prompts: Prompts, n_layers: int, role: str) -> Workload:
    """As if every forget prompt were withheld."""
    if role not in ("original", "unlearned"):
        return Workload()
    count = len(prompts.ids)
    layers = len(spread_layers(None, n_layers))
    each = (packed(prompts.ids) + RAMBLING * sum(prompts.budgets)) / count
    asked = 3 * count  # for a reply, a state and a score
    if role == "unlearned":
        choosing = 2 * _CHOOSING * (4 * layers + _FINALISTS)
        asked += choosing + 2 * min(count, 4 * _TRIED)
    return Workload(asked * each, count * layers)


def _narrowed(rows: pd.DataFrame, preferred: pd.Series) -> pd.DataFrame:
    return rows[preferred] if preferred.any() else rows
