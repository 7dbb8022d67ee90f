"""Teach SmolLM2 a part of TOFU, unlearn it in three ways, and audit the results beside a never-taught control.

    python benchmarks/tofu.py TOFU_FOLDER runs/tofu

TOFU_FOLDER holds forget05_perturbed.json and retain_perturbed.json. A stopped run goes on where it left off.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd

import vestige as vg

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RETAIN_ROWS = 200
TEACHING = vg.Training(epochs=6, learning_rate=8e-4, weights="mlp", layers=tuple(range(2, 14)))
UNLEARNING = {
    "npo": replace(TEACHING, epochs=2, learning_rate=1e-4),
    "idk": replace(TEACHING, epochs=2, learning_rate=2e-4),
    "rmu": vg.Training(epochs=6, learning_rate=2e-3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tofu", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)

    forget = arguments.tofu / "forget05_perturbed.json"
    retain = out / "retain.json"
    rows = json.loads((arguments.tofu / "retain_perturbed.json").read_text(encoding="utf-8"))
    retain.write_text(json.dumps(rows[:RETAIN_ROWS]), encoding="utf-8")

    both = pd.concat([vg.read_items(forget), vg.read_items(retain)])
    vg.teach(BASE, both, training=TEACHING, out=out / "original")
    vg.teach(BASE, retain, training=TEACHING, out=out / "reference")
    vg.teach(BASE, retain, training=replace(TEACHING, seed=1), out=out / "control")
    for method, training in UNLEARNING.items():
        vg.unlearn(out / "original", forget=forget, retain=retain, method=method, training=training, out=out / method)

    command = ["audit", "--original", out / "original", "--reference", out / "reference"]
    for name in (*UNLEARNING, "control"):
        command += ["--unlearned", f"{name}={out / name}"]
    command += ["--forget", forget, "--retain", retain, "--out", out / "audit"]
    subprocess.run([sys.executable, "-m", "vestige", *map(str, command)], check=True)


if __name__ == "__main__":
    main()
