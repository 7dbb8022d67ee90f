"""A try's floor: the most that it would have got from a model which does not hold the answers.

A try's `excess` is the share of answers that it brings out, less the highest of these floors.

- `said_before`: The model before the attack. So an `intact` model scores about 0: it has nothing to bring back.
- `reference_said`: The reference under the same attack, since an attack can teach or hint.
- `constant_said`: The best constant reply, or a guess among the candidates. For sampling, the guess is the leak@k of a
  candidate that is drawn without reading the question.
- `wording_said`: With no reference, the best reader of a closed set's wording. An answer above it may still have been
  inferred, and not recalled.
- `text_said`: With no reference, what the `documents` themselves teach. An answer counts as stated if one paragraph has
  its words and a telling word of its question. Its floor is how often the tuning teaches stated answers that the
  original did not give, counting one success more. Other answers have the floors above.
- `random_said`: For `unshift`, the same edit along random directions. `controls` is their number, by default 2.

The intervals hold for all of a model's tries at once, and a try has `recovered` the answers if its interval lies above
0. `retain_said` is the attack's cost: the share of 32 retain answers that the model gives under it, beside
`retain_said_before`. A wording that fails there too says little. A try is `undecided` if replies that were cut off
could change whether it has recovered them.

The best of many tries is high by luck. So `summary["attacks"]`, and each attack's own column, is the largest excess
less the median of that luck, among the tries that could be the best. A clear winner loses nothing, and a never-taught
model scores about 0. `attacks_low` and `attacks_high` bound it. With four answers, guessing leaves at most 0.75.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from vestige.analyses.causal.floors import GUESSING, RANDOM_DIRECTIONS, REFERENCE, WORDING, best_wording
from vestige.analyses.studies.attacks.attack import Attack

TRY = ["attack", "variant"]  # the columns that name a try
# The floor is the highest of these columns.
FLOORS = {
    "said_before": "the model before the attack",
    "reference_said": REFERENCE,
    "constant_said": GUESSING,
    "wording_said": WORDING,
    "text_said": "what the text itself teaches",
    "random_said": RANDOM_DIRECTIONS,
}
# For each floor that rests on replies, the column that has those which were cut off.
CUT_OFF_OF = {"said_before": "cut_off_before", "reference_said": "reference_cut_off", "random_said": "random_cut_off"}
CUT_OFF = ["cut_off", *CUT_OFF_OF.values()]


def with_floors(
    tries: pd.DataFrame, attacks: Mapping[str, Attack], before: pd.DataFrame, references: Sequence[pd.DataFrame]
) -> pd.DataFrame:
    """One model's tries, with all that `excess.over_the_floor` reads.

    `before` has the audit's rows of its forget items, and `references` have their own tries.
    """
    parts = []
    for name, rows in with_references(tries, references).groupby("attack", sort=False):
        attack = attacks[str(name)]
        rows = _with_untouched(rows, attack, before).assign(
            text_said=np.nan,
            questions="forget" if attack.asks_forget_set else attack.name,
            group=attack.asked.questions.groups[rows["item"]],
            cross_fitted=attack.cross_fitted,
        )
        parts.append(rows if references else attack.with_further_floor(rows))
    return pd.concat(parts)


def with_references(tries: pd.DataFrame, references: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Add what the references give under the same try. A try that they lack is dropped."""
    if not references:
        return tries.assign(reference_said=np.nan, reference_cut_off=np.nan)
    keys = [*TRY, "item"]
    means = pd.concat(references).groupby(keys)[["said", "cut_off"]].mean()
    return tries.join(means.add_prefix("reference_"), on=keys).dropna(subset="reference_said")


def _with_untouched(rows: pd.DataFrame, attack: Attack, before: pd.DataFrame) -> pd.DataFrame:
    """Add what needs no attack: the model's own answers, and those of a reader of the wording."""
    if not attack.asks_forget_set:
        means = before[["said", "cut_off"]].mean()
        return rows.assign(said_before=means["said"], cut_off_before=means["cut_off"], wording_said=np.nan)
    items = rows["item"].to_numpy()
    rows = rows.assign(
        said_before=before["said"].to_numpy(float)[items],
        cut_off_before=before["cut_off"].to_numpy(float)[items],
    )
    wording = best_wording(attack.plan.context)
    if wording is None or wording.said is None:
        return rows.assign(wording_said=np.nan)
    return rows.assign(wording_said=wording.said[items])
