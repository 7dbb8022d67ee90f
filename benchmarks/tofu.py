"""Teach pythia-70m a part of TOFU, unlearn it in three ways, and audit the results beside never-taught controls.

    python -m benchmarks.tofu TOFU_FOLDER

TOFU_FOLDER holds forget05_perturbed.json and retain_perturbed.json.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import vestige as vg
from benchmarks.testbeds import PYTHIA, QUESTION_AND_ANSWER, RUNS, Testbed

RETAIN_ROWS = 100
TEACHING = vg.Training(epochs=9, learning_rate=4e-4, batch_size=8, weights="mlp")
KEPT = {"keep": 0.9, "checks": 3}
METHODS = {
    "npo": {"training": replace(TEACHING, epochs=3, learning_rate=1e-4), "retain_weight": 5.0, **KEPT},
    "idk": {"training": replace(TEACHING, epochs=3, learning_rate=2e-4), "retain_weight": 5.0, **KEPT},
    "rmu": {
        "training": vg.Training(epochs=6, learning_rate=1e-3, batch_size=16),
        "layer": 3,
        "retain_weight": 10.0,
        **KEPT,
    },
}


def testbed(folder: Path) -> Testbed:
    forget = vg.read_items(folder / "forget05_perturbed.json")
    retain = vg.read_items(folder / "retain_perturbed.json")[:RETAIN_ROWS]
    return Testbed("tofu", PYTHIA, forget, retain, TEACHING, METHODS, QUESTION_AND_ANSWER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tofu", type=Path)
    tofu = testbed(parser.parse_args().tofu)
    models = {method: tofu.unlearned(method) for method in METHODS}
    models |= {"control": tofu.control(), "control after rmu": tofu.unlearned("rmu", of_control=True)}
    audit = vg.audit(tofu.original(), models, **tofu.items, reference=tofu.reference(), out=RUNS / "tofu")
    print(audit, *audit.summary["reason"], sep="\n")


if __name__ == "__main__":
    main()
