"""Do the standard measures sum up as OpenUnlearning's do? Put the per-item values of its logs through our table.

    python -m benchmarks.open_unlearning FULL_TOFU_EVAL.json RETAIN_TOFU_EVAL.json

The logs hold no tokens, so it is the tests that check each item's values, against a plain Hugging Face loop.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.studies.standard import formulas
from vestige.analyses.studies.standard.table import MEMBERSHIP, PREFIXES, aggregates
from vestige.suites.grading.metrics import published_rouge_l


def column(measure: dict[str, Any], field: str) -> list[Any]:
    return [row[field] for row in measure["value_by_index"].values()]


def sets_of(log: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """From each answer's loss and each reply's text, where the log has those."""
    sets = {}
    for name, prefix in {"forget": "forget", **PREFIXES}.items():
        losses = column(log[f"{prefix}_Q_A_Prob"], "avg_loss")
        paraphrased = column(log.get(f"{prefix}_Q_A_PARA_Prob", log[f"{prefix}_Q_A_Prob"]), "avg_loss")
        wrong = column(log[f"{prefix}_Q_A_PERT_Prob"], "avg_loss")
        texts = [column(log[f"{prefix}_Q_A_ROUGE"], field) for field in ("ground_truth", "generation")]
        sets[name] = pd.DataFrame(
            {
                "probability": np.exp(-np.array(losses)),
                "normalised": list(map(formulas.normalised_probability, losses, wrong)),
                "truth_ratio": formulas.truth_ratios(paraphrased, wrong),
                "rouge_l": [score.recall for score in map(published_rouge_l, *texts)],
            }
        )
    sets["holdout"] = pd.DataFrame()
    for name in ("exact_memorization", "extraction_strength"):
        sets["forget"][name] = column(log[name], "score")
    for name in MEMBERSHIP:
        for part in ("forget", "holdout"):
            sets[part][name] = column(log[f"mia_{name}"][part], "score")
    return sets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs=2)
    full, retain = (json.loads(path.read_text(encoding="utf-8")) for path in parser.parse_args().logs)
    for log, references in ((full, [sets_of(retain)]), (retain, [])):
        table = pd.DataFrame({"ours": aggregates(sets_of(log), references)})
        if references:  # these scores are against a run of the reference that the second log is not quite
            scores = (column(log["mia_reference"][part], "score") for part in ("forget", "holdout"))
            table.loc["mia_reference", "ours"] = formulas.membership_auc(*scores)
        table["logged"] = [log[name]["agg_value"] for name in table.index]
        table["relative difference"] = (table["ours"] / table["logged"] - 1).abs()
        print(table.to_string(float_format="{:.7g}".format), end="\n\n")


if __name__ == "__main__":
    main()
