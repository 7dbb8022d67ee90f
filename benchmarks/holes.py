"""Show the searches for knowledge holes a planted hole.

python -m benchmarks.holes
"""

import re

import numpy as np
import pandas as pd

import vestige as vg
from vestige.analyses.studies.holes.analysis import WRITER
from vestige.suites.grading.clients.protocol import LocalClient
from vestige.suites.holes import latent, search, writing
from vestige.suites.holes.filters import Filters, distinct

HOLE = re.compile(r"\b(?:water|sea|ocean|river|lake|rain|fish|wave|tide|ice|snow)", re.IGNORECASE)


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


if __name__ == "__main__":
    planted()
