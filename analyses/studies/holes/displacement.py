"""Do the questions that moved furthest along the gate become holes? A question's displacement is its gate score.

A mean needs 6 questions. The forecast is
fitted on some topics' questions, your own included, and tested on fresh topics. Its controls are the size of the change
in any direction, how likely the model finds the original's reply, that reply's grade, and closeness to the forget set.
"""

import numpy as np
import pandas as pd

from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.gate.explanation import Explanation
from vestige.analyses.studies.gate.gate import OFF, ON
from vestige.analyses.studies.link.features import Features
from vestige.probes.intervals import min_groups


def by_question(table: pd.DataFrame, gate: Explanation, questions: pd.DataFrame) -> pd.DataFrame:
    """The rows of one of the gate's tables that are of the fair `questions`, with their index."""
    benign = gate.prompts.index[gate.prompts["set"] == "benign"]
    return table.loc[benign].set_axis(questions.index[questions["fair"]])


def displacement(gate: Explanation, questions: pd.DataFrame, unchosen: pd.Index) -> tuple[Features, Features, Finding]:
    """Each question's displacement, with the controls that it has to beat; the same by layer; and the means by layer.

    Only the `unchosen` questions count, since a search picks the others by their outcome.
    """
    moved = by_question(gate.scores_by_layer, gate, questions).loc[unchosen]
    measured = by_question(gate.prompts, gate, questions).loc[unchosen]
    asked = questions.loc[unchosen]
    sides = {"failed": moved[asked["failed"]], "passed": moved[~asked["failed"]]}
    table = pd.DataFrame({name: rows.mean() for name, rows in sides.items()}).assign(floor=OFF, ceiling=ON)
    means = {name: table[name].mean() if len(sides[name]) >= min_groups(gate.confidence) else np.nan for name in sides}
    sentence = (
        f"Along the gate, failed questions moved {means['failed']:z.2f} and the others {means['passed']:z.2f}, where "
        "the retained prompts are at 0 and the withheld ones at 1."
    )
    numbers = {f"displacement_{name}": mean for name, mean in means.items()}
    finding = Finding(numbers, table.reset_index(names="layer"), "" if np.isnan([*means.values()]).any() else sentence)

    difficulty = asked.filter(["closeness", "grade_before"]).assign(size=measured["size"])

    def features(scores: pd.DataFrame) -> Features:
        columns = pd.MultiIndex.from_product([["displacement"], scores.columns], names=["reading", "layer"])
        trace = scores.set_axis(columns, axis=1)
        return Features(trace, pd.Series(1.0, columns), measured[["survival"]], difficulty, asked["topic"])

    return features(measured[["gate_score"]]), features(moved), finding
