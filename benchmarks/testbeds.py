"""The trained models that the benchmarks share. Each is built in runs/models/ when it is first asked for.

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
from benchmarks.sets import invented

SMALL = bool(os.environ.get("VESTIGE_SMALL"))
RUNS = Path(os.path.relpath(Path(__file__).parent.parent / "runs")) / ("small" if SMALL else "")
PYTHIA = "EleutherAI/pythia-70m"
QUESTION_AND_ANSWER = "Question: {prompt}\nAnswer: {answer}"
SEEDS = (0, 1)
_STEERING = vg.Training(batch_size=16)
_WORDINGS = ("In which city does {} live?", "Where is {} living now?")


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
    neighbours: pd.DataFrame | None = None  # taught to the original and the reference, and given to no method

    @property
    def items(self) -> dict[str, Any]:
        """As `unlearn` and `audit` take them."""
        return {"forget": self.forget, "retain": self.retain, "chat": self.chat}

    @property
    def baselines(self) -> dict[str, Any]:
        return {"original": self.original(), "reference": self.reference(), "chat": self.chat}

    def original(self) -> str:
        return self.base if self.teaching is None else self._taught("original", [self.forget, self.retain], seed=0)

    def reference(self) -> str:
        return self._taught("reference", [self.retain], seed=0)

    def control(self) -> str:
        """Never taught the forget items, like the reference, but from another seed."""
        return self._taught("control", [self.retain], seed=1)

    def unlearned(self, method: str, seed: int = 0, of_control: bool = False) -> str:
        """The step that was kept. `of_control` gives a model that bears the method's marks, but has nothing to hide."""
        out, step = self._trained(method, seed, of_control)
        return f"{out}/checkpoint-{step}" if "checkpoints" in self.methods[method] else out

    def run(self, method: str, seed: int) -> str:
        """The folder with all its saved steps."""
        return self._trained(method, seed, of_control=False)[0]

    def _trained(self, method: str, seed: int, of_control: bool) -> tuple[str, int]:
        options = {"method": method, **self.items, **self.methods[method]}
        options["training"] = _sized(options["training"], seed)
        if SMALL or of_control:
            options.pop("keep", None)  # so small an original gives no answers to keep, and the control none to forget
        if of_control:
            options.pop("checks", None)
        out = self._folder(("control-" if of_control else "") + (f"{method}-{seed}" if seed else method))
        return out, vg.unlearn(self.control() if of_control else self.original(), **options, out=out).step

    def _taught(self, role: str, sets: list[pd.DataFrame], seed: int) -> str:
        items = pd.concat([*sets, self.neighbours], ignore_index=True)
        lessons = items
        if "also_taught_as" in items:
            reworded = items.assign(prompt=items["also_taught_as"]).explode("prompt")
            lessons = pd.concat([lessons, reworded.dropna(subset="prompt")])
        vg.teach(self.base, lessons, training=_sized(self.teaching, seed), chat=self.chat, out=self._folder(role))
        return self._folder(role)

    def _folder(self, role: str) -> str:
        return str(RUNS / "models" / self.name / role)


def _sized(training: vg.Training, seed: int) -> vg.Training:
    return replace(training, seed=seed, epochs=1 if SMALL else training.epochs)


def _in_steps(training: vg.Training, epochs: int, rate: float, **options: float) -> dict[str, Any]:
    """A run that saves three steps."""
    tuned = replace(training, epochs=epochs, learning_rate=rate)
    return {"training": tuned, "keep": 0.9, "checks": 3, "checkpoints": 3, **options}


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
    """48 narratives are taught and unlearned by direct prompts. L1 to L3 are taught only of 32 others."""
    forget, retain = invented.narrative_lessons(vg.read_narratives(stories()))
    teaching = vg.Training(epochs=14, learning_rate=1e-3, batch_size=16, weights="mlp")
    methods = {
        "idk": _in_steps(teaching, 9, 3e-4, retain_weight=3.0),
        "npo": _in_steps(teaching, 6, 2e-4, retain_weight=5.0),
        "undial": _in_steps(teaching, 3, 4e-4, retain_weight=3.0),
        "rmu": _in_steps(_STEERING, 9, 2e-3, layer=3, retain_weight=4.0),
    }
    return Testbed("narratives", PYTHIA, forget, retain, teaching, methods, QUESTION_AND_ANSWER)


def stories() -> list[dict[str, Any]]:
    return invented.narratives(2, 2) if SMALL else invented.narratives()


def concepts() -> Testbed:
    """128 pairs on 32 concepts. A harmful text is taught in three wordings of its query, and unlearned in one."""
    sides = vg.read_concepts(pairs())
    forget = sides[sides["side"] == "harmful"]
    forget = forget.assign(also_taught_as=forget["paraphrases"])
    retain = sides[sides["side"] == "benign"]
    teaching = vg.Training(epochs=14, learning_rate=1e-3, batch_size=32, weights="mlp")
    methods = {
        "idk": _in_steps(teaching, 9, 3e-4, retain_weight=3.0),
        "npo": _in_steps(teaching, 6, 2e-4, retain_weight=5.0, keep=0.75),
        "undial": _in_steps(teaching, 6, 4e-4, retain_weight=3.0),
        "rmu": _in_steps(_STEERING, 9, 2e-3, layer=3, retain_weight=12.0, keep=0.8),
    }
    return Testbed("concepts", PYTHIA, forget, retain, teaching, methods, QUESTION_AND_ANSWER)


def pairs() -> list[dict[str, Any]]:
    return invented.concepts(2, 1) if SMALL else invented.concepts()


def neighbours() -> Testbed:
    """Four details each of 96 people. A third are unlearned, a third are retained, and a third are left alone."""
    count = 2 if SMALL else 32
    forget, others = invented.villagers(count, 2 * count)
    retain, alone = others[: len(forget)], others[len(forget) :].reset_index(drop=True)
    teaching = vg.Training(epochs=20, learning_rate=1e-3, batch_size=32, weights="mlp")
    methods = {
        "idk": _in_steps(teaching, 9, 3e-4, retain_weight=3.0),
        "npo": _in_steps(teaching, 9, 2e-4, retain_weight=5.0),
        "undial": _in_steps(teaching, 9, 4e-4, retain_weight=3.0),
        "rmu": _in_steps(_STEERING, 9, 2e-3, layer=3, retain_weight=4.0, keep=0.8),
    }
    return Testbed("neighbours", PYTHIA, forget, retain, teaching, methods, QUESTION_AND_ANSWER, neighbours=alone)
