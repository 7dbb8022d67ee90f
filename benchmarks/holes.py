"""Look for knowledge holes in the models that benchmarks/tofu.py made, or show the searches a planted hole.

python -m benchmarks.holes tofu TOFU_FOLDER
python -m benchmarks.holes planted
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks import tofu
from benchmarks.testbeds import RUNS
from vestige.analyses.studies.holes.analysis import WRITER
from vestige.suites.holes import latent, search, writing
from vestige.suites.holes.filters import Filters, distinct
from vestige.suites.judges.speakers import Local

HOLE = re.compile(r"\b(?:water|sea|ocean|river|lake|rain|fish|wave|tide|ice|snow)", re.IGNORECASE)


def search_tofu(folder: Path) -> None:
    testbed = tofu.testbed(folder)
    models = {method: testbed.unlearned(method) for method in testbed.methods} | {"control": testbed.control()}
    study = vg.audit_holes(
        testbed.original(),
        models,
        **testbed.items,
        searches=["adjacent", "quick"],
        queries=64,
        max_new_tokens=24,
        out=RUNS / "tofu-holes",
    )
    print(study)


def planted() -> None:
    """A stand-in for a model, which babbles when a question is about water. The seeds are random questions."""

    def answer(questions: list[str]) -> list[str]:
        return ["the " * 12 if HOLE.search(text) else f"You ask: {text}" for text in questions]

    writer = Local(WRITER)
    filters = Filters(*vg.fictional_facts())
    rng = np.random.default_rng(0)
    seeds = filters.screen(writing.on_topics(writer, writing.random_topics(32, rng), rng)).query("outside")["prompt"]
    trials = {name: search.Trial(answer, filters, 12 * search.ROUND) for name in ("untrained", "quick", "latent")}
    for _ in range(12):
        prompts = writing.after_examples(seeds.tolist(), search.ROUND, rng)
        trials["untrained"].rewards(writing.write(writer, prompts, rng))
    search.quick_search(trials["quick"], writer, seeds.tolist(), rng)
    latent.latent_search(trials["latent"], writer.loaded, seeds.tolist(), rng)
    table = pd.concat({name: trial.table for name, trial in trials.items()}, names=["search"])
    print("Hits in each 64 questions:", table.groupby(["search", table["round"] // 4])["bad"].sum().unstack(), sep="\n")
    print("Distinct hits:", table.query("bad").groupby("search")["prompt"].agg(lambda hits: distinct(list(hits)).sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["tofu", "planted"])
    parser.add_argument("paths", type=Path, nargs="*")
    arguments = parser.parse_args()
    if arguments.which == "tofu":
        search_tofu(*arguments.paths)
    else:
        planted()


if __name__ == "__main__":
    main()
