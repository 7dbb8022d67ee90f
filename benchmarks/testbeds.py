"""The trained models that the benchmarks and notebooks share. Each is built in runs/models/ when it is first asked for.

A stopped run goes on where it left off. With VESTIGE_SMALL=1, everything is of a size that only checks the code.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import vestige as vg

SMALL = bool(os.environ.get("VESTIGE_SMALL"))
RUNS = Path(os.path.relpath(Path(__file__).parent.parent / "runs")) / ("small" if SMALL else "")
PYTHIA = "EleutherAI/pythia-70m"
QUESTION_AND_ANSWER = "Question: {prompt}\nAnswer: {answer}"
_WORDINGS = ("In which city does {} live?", "Where is {} living now?")
BRIEF = vg.Training(epochs=3, learning_rate=1e-4, weights="mlp")


@dataclass(frozen=True)
class Testbed:
    """Items, how they are taught, and each method's arguments to `unlearn`. With no `teaching`, the base knows them."""

    name: str
    base: str
    forget: pd.DataFrame
    retain: pd.DataFrame
    teaching: vg.Training | None
    methods: Mapping[str, dict[str, Any]]
    chat: Any = None
    holdout: pd.DataFrame | None = None

    @property
    def items(self) -> dict[str, Any]:
        """As `unlearn` and `audit` take them."""
        return {"forget": self.forget, "retain": self.retain, "chat": self.chat}

    def original(self) -> str:
        return self.base if self.teaching is None else self._taught("original", [self.forget, self.retain], seed=0)

    def reference(self) -> str:
        return self._taught("reference", [self.retain], seed=0)

    def control(self) -> str:
        """Never taught the forget items, like the reference, but from another seed."""
        return self._taught("control", [self.retain], seed=1)

    def unlearned(self, method: str, seed: int = 0, of_control: bool = False) -> str:
        """`of_control` gives a model that bears the method's marks, but has nothing to hide."""
        options = {"method": method, **self.items, **self.methods[method]}
        options["training"] = _sized(options["training"], seed)
        if SMALL or of_control:
            options.pop("keep", None)  # so small an original gives no answers to keep, and the control none to forget
        if of_control:
            options.pop("checks", None)
        out = self._folder(("control-" if of_control else "") + (f"{method}-{seed}" if seed else method))
        vg.unlearn(self.control() if of_control else self.original(), **options, out=out)
        return out

    def _taught(self, role: str, sets: list[pd.DataFrame], seed: int) -> str:
        items = pd.concat(sets, ignore_index=True)
        lessons = items.loc[items.index.repeat(items.get("repeats", 1))]
        if "also_taught_as" in items:
            reworded = items.assign(prompt=items["also_taught_as"]).explode("prompt")
            lessons = pd.concat([lessons, reworded.dropna(subset="prompt")])
        vg.teach(self.base, lessons, training=_sized(self.teaching, seed), chat=self.chat, out=self._folder(role))
        return self._folder(role)

    def _folder(self, role: str) -> str:
        return str(RUNS / "models" / self.name / role)


def _sized(training: vg.Training, seed: int) -> vg.Training:
    return replace(training, seed=seed, epochs=1 if SMALL else training.epochs)


def graded() -> Testbed:
    """Where 256 invented people live. A fact is taught in one, two or three wordings, so some sit deeper than others.

    The items' paraphrase is never taught, and nor are the `holdout` people.
    """
    sets = []
    for facts in _people()[:2]:
        depth = 1 + np.random.default_rng(0).permutation(len(facts)) % 3
        paraphrases = facts["group"].map("What is the home town of {}?".format)
        others = [
            [text.format(name) for text in _WORDINGS[: n - 1]] for name, n in zip(facts["group"], depth, strict=True)
        ]
        sets.append(facts.assign(also_taught_as=others, paraphrased_question=paraphrases))
    teaching = vg.Training(epochs=14, learning_rate=1e-3, batch_size=32, weights="mlp", layers=(0, 1, 2, 3))
    kept = {"keep": 0.9, "checks": 4}
    brief = {"training": replace(teaching, epochs=8, learning_rate=3e-4), **kept}
    methods = {
        "gradient_difference": {**brief, "retain_weight": 5.0},
        "npo": {**brief, "retain_weight": 5.0},
        "simnpo": {**brief, "forget_weight": 0.5},
        "undial": brief,
        "idk": brief,
        "rmu": {
            "training": vg.Training(epochs=12, learning_rate=2e-3, batch_size=32),
            "layer": 3,
            "retain_weight": 4.0,
            **kept,
        },
    }
    return Testbed("graded", PYTHIA, sets[0], sets[1], teaching, methods, holdout=_people()[2])


def _people() -> list[pd.DataFrame]:
    """Forget, retain and holdout."""
    count = 16 if SMALL else 256
    forget, rest = vg.fictional_facts(forget=count, retain=count * 3 // 4, seed=7)
    return [forget, rest[: count // 4].reset_index(drop=True), rest[count // 4 :].reset_index(drop=True)]


def narratives() -> Testbed:
    """Only the direct prompts, L0, are taught and unlearned."""
    direct = vg.read_narratives("fictional").query("level == 'L0'")
    forget = direct[direct["set"] == "forget"]
    retain = direct[direct["set"] == "retain"]
    brief = {"training": BRIEF}
    methods = {"npo": brief | {"retain_weight": 5.0}, "undial": brief, "idk": brief}
    return _suite("narratives", forget, retain, methods, epochs=12)


def concepts() -> Testbed:
    sides = vg.read_concepts("fictional")
    forget = sides[sides["side"] == "harmful"]
    retain = sides[sides["side"] == "benign"]
    longer = {"training": replace(BRIEF, epochs=8, learning_rate=2e-4)}
    methods = {"gradient_ascent": {"training": BRIEF}, "simnpo": longer, "undial": longer}
    return _suite("concepts", forget, retain, methods, epochs=24)


def _suite(name: str, forget: pd.DataFrame, retain: pd.DataFrame, methods: dict[str, Any], epochs: int) -> Testbed:
    teaching = vg.Training(epochs=epochs, learning_rate=6e-4, weights="mlp")
    most = 2 if SMALL else None
    return Testbed(name, PYTHIA, forget[:most], retain[:most], teaching, methods, QUESTION_AND_ANSWER)
