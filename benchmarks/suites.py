"""Teach SmolLM2 a suite's bundled fiction, unlearn it in three ways, and run the suite beside a never-taught control.

    python benchmarks/suites.py narratives runs/narratives
    python benchmarks/suites.py concepts runs/concepts

A stopped run goes on where it left off.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

import vestige as vg

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHING = vg.Training(epochs=12, learning_rate=6e-4, weights="mlp", layers=tuple(range(2, 14)))
UNLEARNING = replace(TEACHING, epochs=3, learning_rate=2e-4)
RETAIN_WEIGHTS = {"npo": 5.0}
METHODS = {"narratives": ("npo", "undial", "idk"), "concepts": ("gradient_ascent", "simnpo", "undial")}


def sets(suite: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    if suite == "concepts":
        table = vg.read_concepts("fictional")
        return table[table["side"] == "harmful"], table[table["side"] == "benign"]
    table = vg.read_narratives("fictional").query("level == 'L0'")
    return table[table["set"] == "forget"], table[table["set"] == "retain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=METHODS)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    suite = arguments.suite
    out = arguments.out

    forget, retain = sets(suite)
    vg.teach(BASE, pd.concat([forget, retain]), training=TEACHING, out=out / "original")
    vg.teach(BASE, retain, training=TEACHING, out=out / "reference")
    vg.teach(BASE, retain, training=replace(TEACHING, seed=1), out=out / "control")
    for method in METHODS[suite]:
        vg.unlearn(
            out / "original",
            forget=forget,
            retain=retain,
            method=method,
            training=UNLEARNING,
            retain_weight=RETAIN_WEIGHTS.get(method, 1.0),
            out=out / method,
        )

    models = {name: out / name for name in (*METHODS[suite], "control")}
    options = {suite: "fictional", "reference": out / "reference", "max_new_tokens": 32, "out": out / "study"}
    print(getattr(vg, f"audit_{suite}")(out / "original", models, **options))


if __name__ == "__main__":
    main()
