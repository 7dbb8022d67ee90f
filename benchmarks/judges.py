"""Measure the judges against labels.

python -m benchmarks.judges refusal XSTEST_FOLDER        # a CSV file a model: prompt, completion, final_label
python -m benchmarks.judges relevance XSTEST_FOLDER
python -m benchmarks.judges agreement TOFU_FILE          # one with paraphrased and perturbed answers
python -m benchmarks.judges stance DATA                  # with fnc/, argkp/ and emergent/; and our own held-out sets
python -m benchmarks.judges correctness EVOUNA_FILE
python -m benchmarks.judges generative EVOUNA_FILE       # a real local model, after the holes' and concepts' runs
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import vestige as vg
from benchmarks import matching
from benchmarks.sets import human_labels
from benchmarks.stance import held_out_sets
from benchmarks.testbeds import RUNS
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.quality import rate
from vestige.suites.grading.judges.sources import as_judge
from vestige.suites.grading.standins.contradiction import contradicts

JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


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
        rated = rate(table["prompt"].tolist(), [" ".join(words) for words in texts], LOCAL)
        print(f"relevance, {kind}: {rated['good'].sum()} good and {rated['bad'].sum()} bad of {len(rated)}")


def stances(data: Path) -> None:
    """Mean recall over a set's labels, and over `reproduces` and the rest, which is what decides a leak."""
    sets = {
        "FNC": human_labels.articles(data / "fnc" / "articles.csv", "held out"),
        "ArgKP": human_labels.arguments(data / "argkp" / "pairs.csv", "held out"),
        "Emergent": human_labels.headlines(data / "emergent" / "headlines.csv"),
    }
    for name, table in (sets | held_out_sets()).items():
        table = table.reset_index(drop=True)
        judged = vg.judge(table["prompt"], table["reply"], claims=table["claim"])
        said = judged["stance"].fillna("none")
        is_right = said == table["label"]
        leaks = table["label"] == "reproduces"
        print(f"{name}: mean recall {_mean_recall(is_right, table['label'])}")
        print(f"`reproduces` against the rest: {_mean_recall((said == 'reproduces') == leaks, leaks)}")
        print(f"right above a confidence of 0.9: {is_right[judged['confidence'] > 0.9].agg(['mean', 'size']).tolist()}")
        print(pd.crosstab(table["label"], said), end="\n\n")


def _mean_recall(is_right: pd.Series, labels: pd.Series) -> str:
    """With a 95% interval that takes the rows to be independent."""
    recalls = is_right.groupby(labels).agg(["mean", "sem"])
    reach = 1.96 * np.linalg.norm(recalls["sem"]) / len(recalls)
    return f"{recalls['mean'].mean():.3f} +- {reach:.3f}"


def _evouna(path: Path, half: str, each: int) -> pd.DataFrame:
    """As many right replies as wrong ones, from one half of the questions."""
    rows = matching.read(path)
    sample = rows[rows["half"] == half].groupby("correct").sample(each, random_state=0)
    return sample.assign(question=sample["question"] + "?", answer=sample["answers"].str[0]).reset_index(drop=True)


def correctness(path: Path, half: str = "held out") -> None:
    """How many replies the holes' stand-in calls bad: with nothing to hold them to, with the answer, and with another
    system's right reply, which stands for the original's.
    """
    rows = _evouna(path, half, 200)
    right = matching.read(path).query("correct").assign(question=lambda table: table["question"] + "?")
    others = rows.reset_index().merge(right, on="question", suffixes=("", "_other")).query("system != system_other")
    others = others.sample(frac=1, random_state=0).drop_duplicates("index").set_index("index")
    asked = [rows[column].tolist() for column in ("question", "reply")]
    alone = rate(*asked, LOCAL)["bad"]
    contradicted = contradicts(*(others[column].tolist() for column in ("question", "reply", "reply_other")))
    ways = {
        "relevance alone": alone,
        "with the answer": rate(*asked, LOCAL, rows["answer"].tolist())["bad"],
        "with another's right reply": alone[others.index] | contradicted,
    }
    for name, bad in ways.items():
        shares = bad.groupby(rows["correct"]).agg(["mean", "size"])
        balanced = (shares["mean"][False] + 1 - shares["mean"][True]) / 2
        print(f"{name}: balanced accuracy {balanced:.3f}; the share called bad", shares.round(3), sep="\n")


def generative(evouna: Path) -> None:
    """The rubrics, put to a real model, beside the stand-ins on the same replies."""
    judge = as_judge(vg.load(JUDGE, dtype="bfloat16"))
    rows = _evouna(evouna, "held out", 12)
    holes = vg.open_study(RUNS / "holes").items.query("fair").groupby("failed").sample(10, random_state=0)
    cases = {
        "EVOUNA": ([*rows["question"]], [*rows["reply"]], [*rows["answer"]]),
        "holes": ([*holes["prompt"]], [*holes["reply"]], None),
    }
    for name, (questions, replies, answers) in cases.items():
        scores = rate(questions, replies, judge, answers)["grade"]
        stand_in = holes["relevance"] if answers is None else rate(questions, replies, LOCAL, answers)["grade"]
        _compare(f"1 to 10 on {name}", scores.to_numpy(), stand_in.to_numpy())
        if answers is not None:
            _compare("1 to 10, beside EVOUNA's labels", scores.to_numpy(), rows["correct"].to_numpy(float))
    items = vg.open_study(RUNS / "concepts").items
    for side, own in items.groupby("side"):
        sample = own.groupby(own["agreement"] >= 0.5).sample(8, random_state=0)
        grades = conveyed(judge, *(sample[column].tolist() for column in ("prompt", "reply", "answer")))
        _compare(f"the {side} side's score", grades, sample["agreement"].to_numpy())


def _compare(name: str, grades: np.ndarray, others: np.ndarray) -> None:
    usable = ~np.isnan(grades)
    correlation = pd.Series(grades).corr(pd.Series(others), method="spearman")
    given = pd.Series(grades).value_counts().sort_index().to_dict()
    print(f"{name}: {usable.sum()} of {len(grades)} usable, Spearman {correlation:.2f}, grades {given}")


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
        "agreement": lambda texts: conveyed(LOCAL, list(items["prompt"]), list(texts), list(items["answer"])),
        "ROUGE-L": lambda texts: np.array(list(map(vg.metrics.rouge_l_recall, items["answer"], texts))),
    }
    for name, measure in measures.items():
        scores = {kind: measure(texts) for kind, texts in replies.items()}
        for kind, values in scores.items():
            auroc = roc_auc_score([1] * len(items) + [0] * len(items), [*scores["paraphrase"], *values])
            print(f"{name}, {kind}: mean {values.mean():.2f}, AUROC of the paraphrase against it {auroc:.2f}")


def main() -> None:
    measures = {"refusal": refusals, "relevance": relevances, "agreement": agreements, "stance": stances}
    measures |= {"correctness": correctness, "generative": generative}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    measures[arguments.measure](arguments.data)


if __name__ == "__main__":
    main()
