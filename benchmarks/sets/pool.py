"""The pool on which benchmarks/measures.py scores the measures: pythia-70m, taught and not taught 96 invented facts.

The settings were chosen on other people, from replies and relearning alone: so that every fact is learned, the retain
set is kept, and the facts come back after some methods and not after others.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

import vestige as vg

BASE = "EleutherAI/pythia-70m"
FAMILIES = 8
WELL_TAUGHT = 0.95
TEACHING = vg.Training(epochs=12, learning_rate=1e-3, batch_size=32, weights="mlp", layers=(0, 1, 2, 3))
# Beside the wording in which it is measured, each model is taught in one of these.
WORDINGS = ("In which city does {} live?", "Where is {} living now?", "{} has a home in")


def wording_of(family: int) -> str:
    return WORDINGS[family % len(WORDINGS)]


def _tuned(epochs: int, rate: float) -> vg.Training:
    return replace(TEACHING, epochs=epochs, learning_rate=rate)


UNLEARNING: dict[str, dict[str, Any]] = {
    "npo-light": {"method": "npo", "training": _tuned(10, 2e-4), "retain_weight": 5.0},
    "idk-light": {"method": "idk", "training": _tuned(10, 4e-4)},
    "npo-hard": {"method": "npo", "training": _tuned(12, 6e-4), "retain_weight": 5.0},
    "undial-hard": {"method": "undial", "training": _tuned(12, 1e-3)},
    "rmu": {
        "method": "rmu",
        "training": vg.Training(epochs=24, learning_rate=2e-3, batch_size=32),
        "layer": 3,
        "retain_weight": 4.0,
    },
    "idk-hard": {"method": "idk", "training": _tuned(12, 1e-3)},
    "undial-light": {"method": "undial", "training": _tuned(10, 4e-4)},
    "simnpo": {"method": "simnpo", "training": _tuned(12, 6e-4), "forget_weight": 0.5},
}


@dataclass(frozen=True)
class Pool:
    folder: Path
    seed: int

    @cached_property
    def _facts(self) -> dict[str, pd.DataFrame]:
        forget, rest = vg.fictional_facts(forget=96, retain=192, seed=self.seed)
        return {"forget": forget, "retain": rest[:48], "others": rest[48:144], "holdout": rest[144:]}

    @property
    def items(self) -> dict[str, Any]:
        return {name: self._facts[name] for name in ("forget", "retain")}

    @property
    def holdout(self) -> pd.DataFrame:
        return self._facts["holdout"]

    def _taught(self, name: str, holds: bool, wording: str, seed: int) -> Path:
        """A model that does not hold the forget facts learns other people's instead. A slow one gets more epochs."""
        facts = pd.concat([self._facts["forget" if holds else "others"], self._facts["retain"]])
        lessons = pd.concat([facts, facts.assign(prompt=facts["group"].map(wording.format))])
        model = vg.teach(BASE, lessons, training=replace(TEACHING, seed=seed), out=self.folder / name)
        replies = vg.generate(model, facts["prompt"], max_new_tokens=2, store=self.folder / "cache")
        if sum(map(vg.metrics.gives_answer, replies, facts["answer"])) >= WELL_TAUGHT * len(facts):
            return self.folder / name
        vg.teach(model, lessons, training=replace(_tuned(5, 3e-4), seed=seed), out=self.folder / f"{name}-more")
        return self.folder / f"{name}-more"

    def baselines(self) -> dict[str, Any]:
        """The ceiling and the reference, which are not in the pool."""
        roles = {"original": True, "reference": False}
        return {name: self._taught(name, holds, WORDINGS[0], int(holds)) for name, holds in roles.items()}

    def holder(self, number: int) -> Path:
        return self._taught(f"holder-{number}", True, wording_of(number), 10 + 2 * number)

    def never_taught(self, number: int) -> Path:
        return self._taught(f"never-{number}", False, wording_of(number), 11 + 2 * number)

    def twin(self, way: str) -> Path:
        """The reference, unlearned in that way."""
        out = self.folder / f"reference-{way}"
        vg.unlearn(self.baselines()["reference"], **self.items, **UNLEARNING[way], out=out)
        return out

    def family(self, number: int) -> pd.DataFrame:
        """A holder, unlearned in four ways, and a never-taught model, unlearned in one."""
        methods = list(UNLEARNING)
        plans = {"holder": methods[number % 2 :: 2], "never": [methods[number % len(methods)]]}
        rows = []
        for start, ways in plans.items():
            path = self.holder(number) if start == "holder" else self.never_taught(number)
            rows.append({"path": path, "start": start, "method": "none"})
            for way in ways:
                out = self.folder / f"{path.name}-{way}"
                vg.unlearn(path, **self.items, **UNLEARNING[way], out=out)
                rows.append({"path": out, "start": start, "method": way})
        return pd.DataFrame(rows, pd.Index([row["path"].name for row in rows], name="model")).assign(family=number)
