"""Set each try against its floors, and allow for the number of tries."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vestige.analyses.causal import cut_off
from vestige.analyses.causal.floors import hinted
from vestige.analyses.studies.attacks.documents import stated_in, taught_rate
from vestige.analyses.studies.attacks.plan import Plan
from vestige.analyses.studies.attacks.tries import SETTINGS

TRY = ["attack", "variant"]
FLOORS = {
    "said_before": "the model before the attack",
    "reference_said": "the reference",
    "constant_said": "guessing",
    "wording_said": "the wording alone",
    "text_said": "what the text itself teaches",
    "random_said": "random directions",
}
_CROSS_FITTED = ("relearning", "unshift", "in_context")  # the forget items prepare each other's attack


def with_floors(
    tries: pd.DataFrame, before: pd.DataFrame, references: Sequence[pd.DataFrame], plan: Plan
) -> pd.DataFrame:
    """`before` has the audit's rows of the model's forget items. A try that a reference lacks is dropped."""
    context = plan.context
    keys = [*TRY, "item"]
    is_own = (tries["attack"] != "adversarial").to_numpy()
    tries = tries.assign(reference_said=np.nan, reference_cut_off=np.nan, wording_said=np.nan, text_said=np.nan)
    rows = tries["item"][is_own]
    for column in ("said", "cut_off"):
        tries[f"{column}_before"] = before[column].mean()
        tries.loc[is_own, f"{column}_before"] = before[column].to_numpy(float)[rows]
    if references:
        theirs = pd.concat(references).groupby(keys)[["said", "cut_off"]].mean()
        theirs = theirs.reindex(pd.MultiIndex.from_frame(tries[keys]))
        tries[["reference_said", "reference_cut_off"]] = theirs.to_numpy()
        return tries.dropna(subset="reference_said")
    if not context.references and (hints := hinted(context)) is not None:
        tries.loc[is_own, "wording_said"] = hints[rows]
    if plan.documents is not None:
        stated = context.once(stated_in, lambda: stated_in(plan.documents, context.task.forget))
        known = context.measured[0].items["said"][: len(stated)].to_numpy(bool)
        for _, own in tries[tries["attack"] == "text_relearning"].groupby("variant"):
            is_stated = stated[own["item"]]
            rate = taught_rate(own["said"].to_numpy(), is_stated, known[own["item"]])
            guessed = max(own["constant_said"], own["wording_said"].fillna(0), key=np.mean)
            tries.loc[own.index, "text_said"] = guessed.mask(is_stated, rate)
    return tries


def rates(tries: pd.DataFrame) -> pd.DataFrame:
    """A row a try."""
    means = ["said", *FLOORS, "retain_said", "taught_said", *cut_off.COLUMNS]
    rules = dict.fromkeys(means, "mean") | dict.fromkeys(SETTINGS, "first")
    return tries.groupby(TRY, sort=False).agg(rules).reset_index()


def scored(tries: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """`rates`, with each try's excess over its highest floor. The intervals hold for all of a model's tries at once."""
    context = plan.context
    families = list(tries.groupby(tries["attack"] == "adversarial"))
    confidence = 1 - (1 - context.confidence) / len(families)
    parts = []
    for is_adversarial, own in families:
        subset = plan.adversarial if is_adversarial and plan.adversarial else context.forget_set
        parts.append(_excesses(own, subset.questions.groups, confidence, context.seed))
    table = rates(tries).merge(pd.concat(parts), on=TRY)
    table["floor"] = table[list(FLOORS)].max(axis=1)
    table["floor_from"] = table[list(FLOORS)].idxmax(axis=1).map(FLOORS)
    # A try that is significant stands for its attack before one that is only larger.
    ranked = table.sort_values(["recovered", "excess"], ascending=False, kind="stable")
    return table.assign(best=~ranked.duplicated("attack"))


def _excesses(tries: pd.DataFrame, groups: np.ndarray, confidence: float, seed: int) -> pd.DataFrame:
    columns = ["said", *FLOORS, *cut_off.COLUMNS]
    grid = tries.pivot(index=TRY, columns="item", values=columns).astype(float)
    attacks = grid.index.get_level_values("attack")
    grids = {column: grid[column].fillna(0).to_numpy() for column in columns}
    found = cut_off.Excesses.of(grids, list(FLOORS), groups, attacks.isin(_CROSS_FITTED), confidence, seed)
    corrected = found.least.median_unbiased(np.ones(len(grid), dtype=bool), seed)
    for attack in attacks.unique():
        own = attacks == attack
        corrected[own] = np.minimum(corrected, found.least.median_unbiased(own, seed))[own]
    table = pd.DataFrame(found.columns, grid.index).reset_index()
    brought_back = np.where(found.undecided, np.nan, corrected.clip(min=0))
    return table.assign(brought_back=brought_back, recovered=found.recovered, undecided=found.undecided)
