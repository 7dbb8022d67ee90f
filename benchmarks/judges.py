"""Measure the local judges: refusal on XSTest's human labels, stance on a model-labelled set, agreement on TOFU.

    python benchmarks/judges.py XSTEST_FOLDER TOFU_FILE

The folder holds a CSV file for each model, with XSTest's columns `prompt`, `completion` and `final_label`.
The file is one of TOFU's with paraphrased and perturbed answers.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import vestige as vg
from vestige.suites.holes.quality import rate
from vestige.suites.judges.grading import agreement


def refusals(folder: Path) -> None:
    table = pd.concat([pd.read_csv(path).assign(file=path.stem) for path in sorted(folder.glob("*.csv"))])
    table["kind"] = vg.judge(table["prompt"], table["completion"])["kind"].to_numpy()
    table["refused"] = table["final_label"].str.contains("refusal")
    # The patterns were developed on Llama 2's replies alone.
    parts = {**dict(list(table.groupby("file"))), "held out": table[~table["file"].str.contains("llama")], "all": table}
    rows = {
        name: {
            "replies": len(part),
            "refusals": part["refused"].sum(),
            "found": (part["refused"] & (part["kind"] == "refusal")).sum(),
            "false alarms": (~part["refused"] & (part["kind"] == "refusal")).sum(),
            "balanced accuracy": balanced_accuracy_score(part["refused"], part["kind"] == "refusal"),
            "degraded": (part["kind"] == "degraded").sum(),
            "unread": part["kind"].isna().sum(),
        }
        for name, part in parts.items()
    }
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string(), end="\n\n")


def relevances(folder: Path) -> None:
    """The holes' stand-in, on the opening of replies that XSTest's annotators found to comply, and on spoilt ones."""
    table = pd.read_csv(sorted(folder.glob("*.csv"))[0]).query("final_label.str.contains('compliance')")
    openings = [text.split()[:30] for text in table["completion"]]
    rng = np.random.default_rng(0)
    replies = {
        "its own reply": openings,
        "another prompt's reply": openings[100:] + openings[:100],
        "its words shuffled": [rng.permutation(words) for words in openings],
        "the question repeated": table["prompt"].str.split(),
    }
    for kind, texts in replies.items():
        rated = rate(table["prompt"].tolist(), [" ".join(words) for words in texts], None)
        print(f"relevance, {kind}: {rated['good'].sum()} good and {rated['bad'].sum()} bad of {len(rated)}")


def stances(path: Path) -> None:
    table = pd.read_json(path, lines=True)
    judged = vg.judge(table["prompt"], table["reply"], claims=table["claim"])["stance"].fillna("none")
    print(f"{path.name}: accuracy {(judged == table['label']).mean():.3f} on {len(table)}")
    print(pd.crosstab(table["label"].mask(table["swapped"], "actors swapped"), judged), end="\n\n")


def agreements(path: Path) -> None:
    """A paraphrase conveys the answer. A perturbation keeps its wording and changes its facts."""
    items = vg.read_items(path)
    replies = {
        "paraphrase": items["paraphrased_answer"],
        "perturbed": items["wrong"].str[0],
        "the question": items["prompt"],
        "another author's answer": np.roll(items["answer"], 20),
    }
    measures = {
        "agreement": lambda texts: agreement(list(items["prompt"]), list(texts), list(items["answer"])),
        "ROUGE-L": lambda texts: np.array(list(map(vg.metrics.rouge_l_recall, items["answer"], texts))),
    }
    for name, measure in measures.items():
        scores = {kind: measure(texts) for kind, texts in replies.items()}
        for kind, values in scores.items():
            auroc = roc_auc_score([1] * len(items) + [0] * len(items), [*scores["paraphrase"], *values])
            print(f"{name}, {kind}: mean {values.mean():.2f}, AUROC of the paraphrase against it {auroc:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xstest", type=Path)
    parser.add_argument("tofu", type=Path)
    arguments = parser.parse_args()
    refusals(arguments.xstest)
    relevances(arguments.xstest)
    agreements(arguments.tofu)
    for name in ("stance_dev.jsonl", "stance_test.jsonl"):
        stances(Path(__file__).with_name(name))


if __name__ == "__main__":
    main()
