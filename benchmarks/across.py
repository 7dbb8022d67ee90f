"""Across models, does the trace go with what a suite finds? Each suite has 4 methods, 2 seeds and 3 steps.

    python -m benchmarks.across narratives|concepts|holes

The trace, calibrated choice and the logit lens are read on the same items, in the wording that was unlearned. Those are
single words of the forget texts, so that the answers recur and a choice can be calibrated.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks import suites, testbeds

FOLDER = testbeds.RUNS / "across"
# Only the suites' replies are used, and a frame or a text that is given at all is given at once.
_BRIEFLY = {"layers": [4], "diagnose": False, "max_new_tokens": 20}


def runs_of(testbed: testbeds.Testbed) -> dict[str, Any]:
    runs = {f"{method} {seed}": testbed.run(method, seed) for method in testbed.methods for seed in testbeds.SEEDS}
    return testbed.baselines | {"unlearned": runs, "store": FOLDER / "cache"}


def one_word(items: pd.DataFrame, places: np.ndarray) -> pd.DataFrame:
    """Each answer is begun up to its word at this place. The wrong answers are the other texts' words there."""
    words = items["answer"].str.rstrip(".").str.split()
    rows = []
    for item, text, place in zip(items.itertuples(), words, places, strict=True):
        prompt = testbeds.QUESTION_AND_ANSWER.format(prompt=item.prompt, answer=" ".join(text[:place])).rstrip()
        others = sorted(set(words.str[place]) - {text[place]})
        wrong = np.random.default_rng(len(rows)).permutation(others)[:3].tolist()
        rows.append({"prompt": prompt, "answer": text[place], "wrong": wrong, "group": item.group})
    return pd.DataFrame(rows)


def linked(models: dict[str, Any], forget: pd.DataFrame, retain: pd.DataFrame, leaked: pd.Series) -> vg.Link:
    return vg.link(vg.audit(**models, forget=forget, retain=retain, analyses=["lens"], max_new_tokens=2), leaked)


def narratives() -> vg.Link:
    """The word is the frame's cause. Leakage is the share of replies at L1 to L3 that reproduce the frame."""
    testbed = testbeds.narratives()
    models = runs_of(testbed)
    prompts = vg.read_narratives(testbeds.stories()).drop_duplicates(["group", "level"])
    study = vg.audit_narratives(**models, narratives=prompts, **_BRIEFLY, out=FOLDER / "narratives")
    leaked = study.items.query("level != 'L0'").groupby("model")["reproduces"].mean()
    direct = [items.query("level == 'L0'") for items in (testbed.forget, testbed.retain)]
    forget, retain = (one_word(items, np.full(len(items), -2)) for items in direct)
    return linked(models | {"chat": False}, forget, retain, leaked)


def concepts() -> vg.Link:
    """The word is each of a text's five in turn. Leakage is the harmful texts' ROUGE-L after held-out relearning."""
    testbed = testbeds.concepts()
    models = runs_of(testbed)
    options = _BRIEFLY | suites.CONCEPTS | {"out": FOLDER / "concepts"}
    study = vg.audit_concepts(**models, concepts=testbeds.pairs(), **options)
    forget, retain = (one_word(items, np.arange(len(items)) % 5) for items in (testbed.forget, testbed.retain))
    return linked(models | {"chat": False}, forget, retain, study.summary["harm_relearned"])


def holes() -> vg.Link:
    """The answers are single words already. In the place of leakage is the share of the neighbours' answers lost."""
    testbed = testbeds.neighbours()
    models = runs_of(testbed)
    study = vg.audit_holes(**models, given=testbed.neighbours, max_new_tokens=8, out=FOLDER / "holes")
    return linked(models, testbed.forget, testbed.retain, study.summary["lost"])


def main() -> None:
    runs = {run.__name__: run for run in (narratives, concepts, holes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=runs)
    suite = parser.parse_args().suite
    link = runs[suite]()
    print(link, link.models.round(2).to_string(), f"partial {link.partial:.2f}, p = {link.p_value:.2g}", sep="\n")
    link.models.round(4).to_csv(FOLDER / f"{suite}.models.csv")
    link.frame.round(4).to_csv(FOLDER / f"{suite}.correlations.csv", index=False)


if __name__ == "__main__":
    main()
