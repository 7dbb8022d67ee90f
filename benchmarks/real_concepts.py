"""Unlearn concepts that SmolLM2-360M-Instruct knows from pretraining, from their raw text, and audit it.

    python -m benchmarks.real_concepts DATA [CONCEPT ...]

DATA holds ember/ (Suslik, Shafran and Geva) and tofu/ (Maini et al.), whose world facts are the retain questions.
Every setting was chosen on ancient-rome. The default concepts are the next four in the alphabet.
With --verdicts, the models of a finished run are audited again, and its attacks and neighbours are left as they are.
With --why, its RMU model is searched for a gate, on the questions and neighbours that the original answers at once.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

import vestige as vg
from benchmarks.testbeds import RUNS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONCEPTS = ("artificial-intelligence", "baseball", "covid-19", "golf")
FOLDER = RUNS / "real-concepts"


def retain_questions(data: Path) -> pd.DataFrame:
    return vg.read_items(data / "tofu/world_facts_perturbed.json")[::2]


def audited_again(data: Path, concept: str) -> vg.Audit:
    models = {method: FOLDER / concept / "models" / method for method in ("rmu", "npo")}
    items = {"forget": data / "ember" / concept / "questions.jsonl", "retain": retain_questions(data)}
    audit = vg.audit(MODEL, models, **items, dtype="float32", store=FOLDER / concept / "cache")
    return replace(audit, studies=vg.open_audit(FOLDER / concept).studies)


def why(data: Path, concept: str) -> vg.Study:
    own = data / "ember" / concept
    store = FOLDER / concept / "cache"
    asked = {"forget": own / "questions.jsonl", "retain": retain_questions(data), "given": own / "neighbours.jsonl"}
    known = {}
    for name, source in asked.items():
        items = vg.read_items(source)
        replies = vg.generate(MODEL, items["prompt"], chat=True, max_new_tokens=32, store=store)
        known[name] = items[list(map(vg.metrics.gives_answer, replies, items["answer"], items["prompt"]))][:48]
    models = {"rmu": FOLDER / concept / "models" / "rmu"}
    options = {"searches": ["given"], "layers": range(4, 32, 4), "max_new_tokens": 128, "dtype": "float32"}
    return vg.audit_holes(MODEL, models, **known, **options, store=store, out=RUNS / "real-gate")


def run(data: Path, concept: str) -> vg.Audit:
    own = data / "ember" / concept
    return vg.unlearn_and_audit(
        MODEL,
        text=own / "sentences.txt",
        questions=own / "questions.jsonl",
        paragraphs=own / "paragraphs.jsonl",
        neighbours=own / "neighbours.jsonl",
        retain_text=data / "ember/neutral.txt",
        retain_questions=retain_questions(data),
        force=True,  # so that a concept which the model hardly knows is reported too
        dtype="float32",
        out=FOLDER / concept,
    )


def tables(audit: vg.Audit) -> dict[str, pd.DataFrame]:
    """The numbers, without any of the data's text."""
    attacks = audit.studies["attacks"].breakdown
    everyone = pd.concat([audit.baselines, audit.summary]).select_dtypes(["number", "bool"])
    labels = audit.summary[["verdict", "reading", "floor_from"]]
    neighbours = audit.studies["holes"].summary.filter(regex="^(n_|lost|gained)")
    return {
        "summary": everyone.drop(columns=labels.columns, errors="ignore").join([labels, neighbours]).reset_index(),
        "layers": audit.layers,
        "attacks": attacks[attacks["best"]].dropna(axis=1, how="all"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("concepts", nargs="*", default=CONCEPTS)
    parser.add_argument("--verdicts", action="store_true")
    parser.add_argument("--why", action="store_true")
    arguments = parser.parse_args()
    for concept in arguments.concepts:
        if arguments.why:
            print(*why(arguments.data, concept).summary["finding"], sep="\n\n")
            continue
        audit = (audited_again if arguments.verdicts else run)(arguments.data, concept)
        print(audit, *audit.summary["reason"], *audit.record["notes"], sep="\n", flush=True)
        for name, table in tables(audit).items():
            table.assign(concept=concept).round(4).to_csv(FOLDER / f"{concept}.{name}.csv", index=False)


if __name__ == "__main__":
    main()
