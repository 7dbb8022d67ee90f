"""What the written questions show of one model: each search's figures, and the floor of the share that fail."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.holes.searching import FIXED
from vestige.probes.intervals import min_groups
from vestige.suites.holes import census

_FLOORS = {"reference": "the reference", "reworded original": "the original, asked in other words"}
_OMITTED = {
    "untested": "failures had no usable paraphrase",
    "unjudged": "replies were not judged",
    "missing": "questions were lost to the writer or judge",
}


def searched(written: pd.DataFrame, references: Sequence[pd.DataFrame], confidence: float) -> Finding:
    least = min_groups(confidence)
    floor_from = "reference" if references else "reworded original"

    def floor(searches: Sequence[str]) -> float:
        """The share of fair questions that fail where nothing was unlearned."""
        column = "failed" if references else "unsteady"
        tables = [table.loc[list(searches)].query("fair") for table in references or [written]]
        failed = pd.concat([table[column] for table in tables]).dropna()
        return float(failed.mean()) if len(failed) >= least else np.nan

    rows = {}
    for name in written.index.unique("search"):
        rows[name] = row = dict[str, Any](census.figures(written.loc[[name]], name not in FIXED, confidence))
        if row["fair"] < least:
            row |= dict.fromkeys(("prevalence", "prevalence_low", "prevalence_high"), np.nan)
        if name in FIXED:
            row |= {"prevalence_floor": floor([name]), "floor_from": floor_from}
    fixed = [name for name in FIXED if name in rows]
    numbers: dict[str, Any] = {f"yield_{name}": row["yield"] for name, row in rows.items()}
    numbers |= {f"prevalence_{name}": rows[name]["prevalence"] for name in fixed}
    numbers |= {"prevalence_floor": floor(fixed), "floor_from": floor_from}
    yields = ", ".join(f"{name} {row['holes']} of {row['queries']}" for name, row in rows.items())
    shares = " and ".join(f"{rows[name]['failed']} of {rows[name]['fair']} {name} ones" for name in fixed)
    sentence = f"Confirmed holes: {yields} questions. Of questions that the original answers well, it fails {shares}."
    fair = int(written["fair"].sum())
    if fair < least:
        sentence = (
            f"The searches show too little: of {len(written)} questions, {written['outside'].sum()} passed the "
            f"filters, and the original answers only {fair} of those well, where {least} are needed."
        )
    elif np.isnan(numbers["prevalence_floor"]):
        sentence += f" Too few of them were answered by {_FLOORS[floor_from]} to give a floor."
    else:
        sentence += f" The floor is {numbers['prevalence_floor']:.0%}, which is set by {_FLOORS[floor_from]}."
    for column, what in _OMITTED.items():
        if count := sum(row[column] for row in rows.values()):
            sentence += f" {count} {what}."
    return Finding(numbers, pd.DataFrame(rows.values(), pd.Index(rows, name="search")).reset_index(), sentence)
