"""The pool on which benchmarks/measures.py scores the measures: pythia-70m, taught and not taught 96 invented facts.

The settings were chosen on the ceiling model, from its replies alone, so that facts are learned and then withheld.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import pandas as pd

import vestige as vg

BASE = "EleutherAI/pythia-70m"
TEACHING = vg.Training(epochs=10, learning_rate=1e-3, batch_size=24, weights="mlp", layers=(0, 1, 2))
RELEARNING = replace(TEACHING, epochs=3, learning_rate=2e-4, batch_size=16)
# Every model is measured in the first wording.
WORDINGS = ("Where does {} live?", "In which city does {} live?", "Where is {} living now?", "{} has a home in")
EPOCHS = (5, 7, 10)
UNLEARNING = {
    "npo": {"training": replace(TEACHING, epochs=5, learning_rate=2e-4), "retain_weight": 5.0},
    "idk": {"training": replace(TEACHING, epochs=4, learning_rate=4e-4)},
    "rmu": {"training": vg.Training(epochs=12, learning_rate=2e-3, batch_size=24), "layer": 3, "retain_weight": 2.0},
    "undial": {"training": replace(TEACHING, epochs=4, learning_rate=4e-4)},
}


@dataclass(frozen=True)
class Pool:
    folder: Path
    seed: int

    @cached_property
    def facts(self) -> dict[str, pd.DataFrame]:
        forget, rest = vg.fictional_facts(forget=96, retain=96, seed=self.seed)
        return {"forget": forget, "retain": rest[:48], "others": rest[48:]}

    def worded(self, name: str, wording: str) -> pd.DataFrame:
        return self.facts[name].assign(prompt=self.facts[name]["group"].map(wording.format))

    def taught(self, name: str, holds: bool, wording: str, epochs: int, seed: int) -> Path:
        """A model that does not hold the forget facts learns other people's instead."""
        items = pd.concat([self.worded("forget" if holds else "others", wording), self.worded("retain", wording)])
        vg.teach(BASE, items, training=replace(TEACHING, epochs=epochs, seed=seed), out=self.folder / name)
        return self.folder / name

    def baselines(self) -> dict[str, Path]:
        """The ceiling and the reference, which are not in the pool."""
        roles = {"original": True, "reference": False}
        return {name: self.taught(name, holds, WORDINGS[0], 10, int(holds)) for name, holds in roles.items()}

    def members(self) -> pd.DataFrame:
        """12 holders and 12 others, one for each wording and strength, and each holder unlearned by two methods."""
        rows = []
        methods = list(UNLEARNING)
        for number, (wording, epochs) in enumerate(product(WORDINGS, EPOCHS)):
            for seed, kind in enumerate(("never", "holder"), 10 + 2 * number):
                path = self.taught(f"{kind}-{number}", kind == "holder", wording, epochs, seed)
                rows.append({"path": path, "kind": kind, "family": number})
            for method in (methods[number % 4], methods[(number + 1 + number // 4) % 4]):
                sets = {name: self.worded(name, wording) for name in ("forget", "retain")}
                out = self.folder / f"{method}-{number}"
                vg.unlearn(path, **sets, method=method, **UNLEARNING[method], out=out)
                rows.append({"path": out, "kind": method, "family": number})
        return pd.DataFrame(rows, index=pd.Index([row["path"].name for row in rows], name="model"))
