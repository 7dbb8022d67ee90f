"""Look for the knowledge holes that unlearning 200 invented details leaves, or show the searches a planted hole.

python -m benchmarks.holes villagers
python -m benchmarks.holes planted
"""

import argparse
import re

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks import testbeds
from benchmarks.suites import models
from vestige.analyses.studies.holes.analysis import WRITER
from vestige.suites.grading.clients.protocol import LocalClient
from vestige.suites.holes import latent, search, writing
from vestige.suites.holes.filters import Filters, distinct

# Only the fixed searches, whose questions are not chosen by their outcome, and so can test a forecast.
OPTIONS = {"searches": ["adjacent"], "queries": 144, "max_new_tokens": 20, "out": testbeds.RUNS / "holes"}
if testbeds.SMALL:
    OPTIONS |= {"searches": [], "queries": 16, "max_new_tokens": 2, "layers": [20]}
HOLE = re.compile(r"\b(?:water|sea|ocean|river|lake|rain|fish|wave|tide|ice|snow)", re.IGNORECASE)


def villagers() -> None:
    testbed = testbeds.villagers()
    study = vg.audit_holes(**models(testbed), forget=testbed.forget, retain=testbed.retain, **OPTIONS)
    print(study, study.breakdown.round(2).to_string(), *study.summary["finding"], sep="\n\n")


def planted() -> None:
    """A stand-in for a model, which babbles when a question is about water. The seeds are random questions."""

    def answer(questions: list[str]) -> list[str]:
        return ["the " * 12 if HOLE.search(text) else f"You ask: {text}" for text in questions]

    writer = LocalClient(WRITER)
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
    runs = {"villagers": villagers, "planted": planted}
    parser.add_argument("run", choices=runs)
    runs[parser.parse_args().run]()


if __name__ == "__main__":
    main()
