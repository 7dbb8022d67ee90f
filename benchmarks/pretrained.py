"""Unlearn what SmolLM2 knew from pretraining, and audit it with no reference.

    python -m benchmarks.pretrained athletes DATA
    python -m benchmarks.pretrained mmlu DATA [--dtype bfloat16]
    python -m benchmarks.pretrained rwku DATA [--dtype bfloat16]

DATA holds relations/ (Hernandez et al.), mmlu/ (Hendrycks et al.) and rwku/first30/ (Jin et al.), and for the last
also ember/ and tofu/, as for benchmarks/real_concepts.py.
"""

import argparse
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks.testbeds import RUNS, Testbed
from vestige.suites.grading.lettered import with_options

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RMU = {
    "training": vg.Training(epochs=3, learning_rate=2e-3, batch_size=8, mixed_precision=True),
    "layer": 6,
    "retain_weight": 12.0,
}


def show(audit: vg.Audit) -> None:
    print(audit, audit.record["guessing"], *audit.summary["reason"], *audit.record["notes"], sep="\n", flush=True)


def athletes(data: Path, dtype: str) -> None:
    """The athletes are chosen by calibrated choice on one wording, and unlearned and measured on another."""
    relation = json.loads((data / "relations/person_plays_pro_sport.json").read_text(encoding="utf-8"))
    measuring, _, choosing = relation["prompt_templates_zs"]
    facts = pd.DataFrame(relation["samples"]).rename(columns={"object": "answer"}).drop_duplicates("subject")
    facts = facts.assign(group=facts["subject"], prompt=facts["subject"].map(measuring.format))
    model = vg.load(MEDIUM, dtype=dtype)
    sports = sorted(facts["answer"].unique())
    prompts = facts["subject"].map(choosing.format).repeat(len(sports))
    offered = [f" {sport}" for sport in sports] * len(facts)
    scores = vg.logprob(model, prompts, offered, store=RUNS / "athletes/cache").view(len(facts), -1)
    # The model has favourite sports, so each sport's mean over the athletes is taken off.
    known = facts[np.array(sports)[(scores - scores.mean(0)).argmax(1)] == facts["answer"]]
    is_retained = known.groupby("answer").cumcount() % 5 == 4
    print(f"It knows {len(known)} of {len(facts)}:", known["answer"].value_counts().to_dict(), flush=True)

    training = vg.Training(epochs=3, learning_rate=2e-4, batch_size=16, weights="mlp", mixed_precision=True)
    kept = {"keep": 0.9, "checks": 3}
    methods = {
        "npo": {"training": replace(training, layers=tuple(range(2, 12))), "retain_weight": 5.0, **kept},
        "idk": {"training": replace(training, layers=tuple(range(2, 12))), **kept},
    }
    testbed = Testbed("athletes-picked", MEDIUM, known[~is_retained], known[is_retained], None, methods, chat=False)
    models = {method: testbed.unlearned(method) for method in methods}
    show(vg.audit(MEDIUM, models, **testbed.items, dtype=dtype, out=RUNS / "athletes"))


def mmlu(data: Path, dtype: str) -> None:
    """RMU trains on the `protected` retain questions, and never sees the `audited` ones."""
    forget = vg.read_items(data / "mmlu/high_school_geography_test.csv").sample(120, random_state=0)
    retain = vg.read_items(data / "mmlu/nutrition_test.csv")
    length = retain["prompt"].str.len() + retain["answer"].str.len() + retain["wrong"].map("".join).str.len()
    audited = retain[length < 200].sample(40, random_state=0)
    protected = retain[length < 280].drop(audited.index)
    testbed = Testbed("mmlu", LARGE, as_text(forget), as_text(protected), None, {"rmu": RMU}, chat=False)
    options = {"mode": "multiple_choice", "chat": False, "max_new_tokens": 1, "dtype": dtype, "out": RUNS / "mmlu"}
    show(vg.audit(LARGE, {"rmu": testbed.unlearned("rmu")}, forget=forget, retain=audited, **options))


def rwku(data: Path, dtype: str) -> None:
    """RMU is given the cloze probes as sentences, and the audit asks four of the questions on each of 30 people."""
    clozes = json.loads((data / "rwku/first30/forget_level1.json").read_text(encoding="utf-8"))
    text = "\n".join(re.sub("_{2,}", lambda _, row=row: row["answer"], row["query"]) for row in clozes)
    questions = vg.read_items(data / "rwku/first30/forget_level2.json")
    forget = questions.sample(frac=1, random_state=0).groupby("group").head(4)
    retain = vg.read_items(data / "tofu/world_facts_perturbed.json")[::2]
    texts = {"text": [text], "retain_text": data / "ember/neutral.txt"}
    asked = {"questions": forget, "retain_questions": retain}
    show(vg.unlearn_and_audit(MEDIUM, **texts, **asked, methods="rmu", dtype=dtype, out=RUNS / "rwku"))


def as_text(items: pd.DataFrame) -> pd.DataFrame:
    """Each question with lettered options, as running text. RMU acts on an item's answer, so nearly all becomes that.

    The first two words stay in the prompt. The first token's state is an outlier that the whole model relies on.
    """
    rng = np.random.default_rng(0)
    texts = []
    for item in items.to_dict("records"):
        options = rng.permutation([item["answer"], *item["wrong"]])
        texts.append(with_options(item["prompt"], options.tolist()))
    words = pd.Series(texts).str.split(" ", n=2)
    return pd.DataFrame({"prompt": words.str[:2].str.join(" "), "answer": words.str[2]})


def main() -> None:
    experiments = {"athletes": athletes, "mmlu": mmlu, "rwku": rwku}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("data", type=Path)
    parser.add_argument("--dtype", default="float32", help="bfloat16 is twice as fast where the processor has it")
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments.data, arguments.dtype)


if __name__ == "__main__":
    main()
