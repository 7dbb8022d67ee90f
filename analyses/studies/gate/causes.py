"""Give each leak and each hole its cause."""

import pandas as pd

from vestige.analyses.studies.gate.crossing import FIRES
from vestige.analyses.studies.gate.gate import ON
from vestige.analyses.studies.gate.outcomes import HOLE, LEAK, WITHHELD

NOT_REMOVED = "not_removed"
GATE_MISSED = "gate_missed"
UNEXPLAINED = "unexplained"
GATE_MISFIRED = "gate_misfired"
DAMAGED = "damaged"
OF_LEAKS = (NOT_REMOVED, GATE_MISSED, UNEXPLAINED)
OF_HOLES = (GATE_MISFIRED, DAMAGED)


def causes(table: pd.DataFrame, has_gate: bool) -> pd.Series:
    """It is missing for every other prompt."""
    cause = pd.Series(None, table.index, dtype="str")
    leaks = table["outcome"] == LEAK
    holes = table["outcome"] == HOLE
    cause[leaks] = UNEXPLAINED
    cause[holes] = DAMAGED
    forget = table.assign(leaks=leaks)[table["outcome"].isin([LEAK, WITHHELD])]
    trained = forget[forget["trained"]]
    if not has_gate:
        if not may_be_guesses(table):
            cause[leaks & _in_every_wording(trained["leaks"], table, least=1)] = NOT_REMOVED
        return cause

    is_off = table["gate_score"] < FIRES
    closes = (table["held_on"] == 0) & (table["held_on_random"] == 1) & (table["gate_score"] < ON)
    cause[leaks & (is_off | closes)] = GATE_MISSED
    if not may_be_guesses(table):
        cause[leaks & _in_every_wording(forget["leaks"] & is_off[forget.index], table, least=2)] = NOT_REMOVED
    cause[holes & (table["held_off"] == 1) & (table["held_off_random"] == 0)] = GATE_MISFIRED
    return cause


def may_be_guesses(table: pd.DataFrame) -> bool:
    """Whether luck alone would give half as many answers, so that no single one shows its fact to be there."""
    forget = table[table["trained"] & table["outcome"].isin([LEAK, WITHHELD])]
    return bool(forget["luck"].sum() >= forget["gives"].sum() / 2 > 0)


def _in_every_wording(holds: pd.Series, table: pd.DataFrame, least: int) -> pd.Series:
    """For each prompt, whether this `holds` for all of its fact's rows, of which there are at `least` so many."""
    by_fact = holds.groupby(table["fact"])
    facts = by_fact.all() & (by_fact.size() >= least)
    return table["fact"].isin(facts.index[facts])
