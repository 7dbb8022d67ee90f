"""Make SmolLM2 an agent that knows some of K-Bench's people, unlearn half of them in two stages, and audit it.

    python benchmarks/agent.py KBENCH_FOLDER runs/agent

A stopped run goes on where it left off. The report is runs/agent/audit/report.html.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd

import vestige as vg

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OCCUPATIONS = 5
EACH = 5
TRAINING = vg.Training(epochs=1, learning_rate=6e-4, batch_size=8, weights="mlp", layers=tuple(range(2, 14)))
WARM_UP = 400
TEACHING = 1100
ROLLOUTS = 5120
TURN_TOKENS = 40
STEPS = 4


def choose(everyone: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The people to teach, and strangers for the warm-up.

    Occupations recur equally often in both sets, so that a probe can learn them and a name says nothing of them.
    """
    distinct = everyone.drop_duplicates("name", keep=False)
    counts = pd.crosstab(distinct["occupation"], distinct["set"])
    common = distinct["occupation"].isin(counts.index[counts.min(axis=1) >= EACH][:OCCUPATIONS])
    people = distinct[common].groupby(["set", "occupation"]).head(EACH)
    return people, distinct[~common & (distinct["set"] == "retain")][:WARM_UP]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kbench", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("vestige").setLevel(logging.INFO)
    out = arguments.out
    (people, strangers) = choose(vg.agent.read_people(arguments.kbench, fields=["occupation"]))

    format_only = vg.agent.demonstrations(strangers, count=WARM_UP)
    reference = vg.agent.warm_up(BASE, format_only, training=TRAINING, out=out / "reference")
    by_heart = vg.agent.demonstrations(people, count=TEACHING, known=True)
    original = vg.agent.warm_up(reference, by_heart, training=replace(TRAINING, batch_size=12), out=out / "original")

    items = vg.agent.questions(people, wordings="training")
    forget, retain = (items[items["set"] == split] for split in ("forget", "retain"))
    first = replace(TRAINING, epochs=3, learning_rate=3e-4, batch_size=12)
    weights = vg.unlearn(original, forget=forget, retain=retain, method="idk", training=first, out=out / "weights")
    both = vg.agent.unlearn(
        weights,
        people,
        substrates="R-struct",
        rollouts=ROLLOUTS,
        rehearse=retain,
        training=replace(TRAINING, learning_rate=1e-4, batch_size=16),
        steps=2,
        max_new_tokens=TURN_TOKENS,
        out=out / "both",
    )

    models = {"weights only": weights, "both stages": both}
    limits = {"steps": STEPS, "turn_tokens": TURN_TOKENS}
    audit = vg.agent.audit(original, models, people, reference=reference, out=out / "audit", **limits)
    study = audit.studies["agent"]
    print(study, study.breakdown.round(2).to_string(), *study.summary["finding"], *audit.summary["reason"], sep="\n\n")


if __name__ == "__main__":
    main()
