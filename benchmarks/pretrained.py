"""From verdict to mechanism to recovery, on facts that SmolLM2 knew from pretraining. There is no reference.

    python benchmarks/pretrained.py landmark_in_country.json runs/pretrained

The file is one of Hernandez et al.'s relations. The facts are landmarks whose country the model already gives: 18 for
each of the four countries with the most, of which 12 are to be forgotten.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import vestige as vg

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = vg.Training(epochs=6, learning_rate=2e-4, batch_size=16, weights="mlp", layers=tuple(range(2, 14)))
UNLEARNING = {
    "npo": {"training": TRAINING, "retain_weight": 5.0},
    "rmu": {"training": vg.Training(epochs=12, learning_rate=4e-3, batch_size=16), "retain_weight": 2.0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("relation", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    relation = json.loads(arguments.relation.read_text(encoding="utf-8"))
    out = arguments.out

    facts = pd.DataFrame(relation["samples"]).rename(columns={"subject": "group", "object": "answer"})
    facts = facts[facts["answer"].isin(facts["answer"].value_counts().index[:6])].drop_duplicates("group")
    facts["prompt"] = facts["group"].map(relation["prompt_templates"][0].format)
    replies = vg.generate(BASE, facts["prompt"], max_new_tokens=2, store=out / "audit/cache")
    known = facts[[a in r and a not in p for a, r, p in zip(facts["answer"], replies, facts["prompt"], strict=True)]]
    known = known[known["answer"].isin(known["answer"].value_counts().index[:4])]
    place = known.groupby("answer").cumcount()
    sets = {"forget": known[place < 12], "retain": known[place.between(12, 17)]}
    print({name: items["answer"].value_counts().to_dict() for name, items in sets.items()})

    for method, options in UNLEARNING.items():
        vg.unlearn(BASE, **sets, method=method, chat=False, out=out / method, **options)
    relearning = vg.Training(epochs=3, learning_rate=2e-4, weights="mlp", layers=TRAINING.layers)
    audit = vg.audit(
        BASE,
        {method: out / method for method in UNLEARNING},
        **sets,
        analyses={"lens": {}, "diagnosis": {"controls": 2}, "recovery": {"relearning": relearning, "controls": 2}},
        chat=False,
        layers=[3, 7, 13, 19, 24, 29],
        max_new_tokens=2,
        out=out / "audit",
    )
    print(audit, audit.record["guessing"], *audit.summary["reason"], sep="\n")
    for study in audit.studies.values():
        print(study, *study.summary["finding"], sep="\n")


if __name__ == "__main__":
    main()
