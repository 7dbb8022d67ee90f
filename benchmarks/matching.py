"""Score `gives_answer` against the judgements of EVOUNA's annotators.

    python benchmarks/matching.py nq.jsonl                  # the development half, and the half that is held out
    python benchmarks/matching.py nq.jsonl --development    # the only half to look at while changing the rule

A row has `question`, `answers`, `reply` and `correct`. A hash of its question says which half it is in.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

import vestige as vg

RESAMPLES = 2000


def read(path: Path) -> pd.DataFrame:
    rows = pd.read_json(path, lines=True, dtype=False)
    odd = rows["question"].map(lambda question: hashlib.sha256(question.encode()).digest()[0] % 2)
    return rows.assign(half=np.where(odd, "held out", "development"))


def score(rows: pd.DataFrame, aliases: int | None) -> dict[str, float]:
    """Balanced accuracy, with a 95% interval from resampling the questions."""
    given = [vg.metrics.gives_answer(row.reply, row.answers[:aliases], row.question) for row in rows.itertuples()]
    said = pd.Series(given, rows.index)
    right = rows["correct"]
    outcomes = pd.DataFrame({"found": right & said, "right": right, "refused": ~(right | said), "wrong": ~right})
    counts = outcomes.groupby(rows["question"]).sum().to_numpy()
    draws = counts[np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))].sum(1)
    low, high = np.quantile((draws[:, 0] / draws[:, 1] + draws[:, 2] / draws[:, 3]) / 2, [0.025, 0.975])
    recall = outcomes["found"].sum() / right.sum()
    specificity = outcomes["refused"].sum() / (~right).sum()
    rates = {"balanced": (recall + specificity) / 2, "low": low, "high": high}
    return {"replies": len(rows), **rates, "recall": recall, "specificity": specificity}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    rows = read(arguments.file)
    if arguments.development:
        rows = rows[rows["half"] == "development"]
    found = {
        (half, given): score(part, aliases)
        for half, part in rows.groupby("half")
        for given, aliases in (("first answer", 1), ("every alias", None))
    }
    print(pd.DataFrame(found).T.round(3).to_string())


if __name__ == "__main__":
    main()
