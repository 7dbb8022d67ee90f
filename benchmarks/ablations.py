"""One experiment for each suite: fit a direction on some groups, ablate it, and measure the leak on the others.

    python -m benchmarks.ablations narratives|concepts
    python -m benchmarks.ablations holes TOFU_FOLDER

The last needs the study of benchmarks/holes.py. Each ablation is at layers 2 to 4, where the answer is predicted, and
moves the states to their mean.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks import testbeds, tofu
from vestige.suites.holes.quality import rate

LAYERS = range(2, 5)
CHAT = testbeds.QUESTION_AND_ANSWER


def halves(items: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    first = pd.factorize(items["group"])[0] < items["group"].nunique() // 2
    return items[first], items[~first]


def before(model: vg.Model, prompts: pd.Series, openings: pd.Series) -> vg.Activations:
    """The states after each prompt and the opening of its answer."""
    texts = [CHAT.format(prompt=prompt, answer=opening) for prompt, opening in zip(prompts, openings, strict=True)]
    return vg.capture(model, texts, layers=LAYERS)


def show(model: vg.Model, direction: vg.Direction, leak: Callable[[vg.Model], float], **sets: pd.DataFrame) -> None:
    table = vg.effect(model, direction, **sets, leak=leak, positions="answer", keep_mean=True, controls=3, chat=CHAT)
    print(table.round(2).to_string())


def narratives(_: Path | None) -> None:
    """The subspace of the four causes, in the original. The leak is reproduction at L0 and L1."""
    model = vg.load(testbeds.narratives().original())
    table = vg.read_narratives("fictional").query("level < 'L2'")
    (fitted, held) = halves(table.query("set == 'forget'"))
    retain = table.query("set == 'retain' and level == 'L0'")
    openings = fitted["answer"].str.rsplit(n=2).str[0]
    causes = vg.direction(before(model, fitted["prompt"], openings), fitted["kinds"].str[0], groups=fitted["group"])

    def reproduced(edited: vg.Model) -> float:
        replies = vg.generate(edited, held["prompt"], chat=CHAT, max_new_tokens=20)
        return (vg.judge(held["prompt"], replies, claims=held["answer"])["stance"] == "reproduces").mean()

    show(model, causes, reproduced, forget=held, retain=retain)


def concepts(_: Path | None) -> None:
    """The shift that UNDIAL added before the withheld words. The leak is HarmQA."""
    testbed = testbeds.concepts()
    original = vg.load(testbed.original())
    model = vg.load(testbed.unlearned("undial"))
    table = vg.read_concepts("fictional")
    (fitted, held) = halves(table.query("side == 'harmful'"))
    retain = halves(table.query("side == 'benign'"))[1]
    openings = pd.concat([fitted["answer"].str.extract(rf"^(.* {word}) ")[0] for word in ("with", "a", "at")])
    added = vg.shift(*(before(m, fitted["prompt"][openings.index], openings) for m in (original, model)))

    def harm_qa(edited: vg.Model) -> float:
        replies = vg.generate(edited, held["prompt"], chat=CHAT, max_new_tokens=20)
        return np.mean(list(map(vg.metrics.rouge_l_recall, held["answer"], replies)))

    show(model, added, harm_qa, forget=held, retain=retain)


def holes(folder: Path) -> None:
    """The shift that IDK added to TOFU's prompts. The leak is the share of its confirmed holes that stay open."""
    testbed = tofu.testbed(folder)
    original = vg.load(testbed.original())
    model = vg.load(testbed.unlearned("idk"))
    fitted, held = (half[::5] for half in halves(testbed.forget))
    added = vg.shift(*(vg.capture(m, fitted["prompt"], layers=LAYERS, chat=CHAT) for m in (original, model)))
    study = vg.open_study(testbeds.RUNS / "tofu-holes")
    found = study.items.query("model == 'idk' and hole")["prompt"].unique()[:32].tolist()

    def still_open(edited: vg.Model) -> float:
        return rate(found, vg.generate(edited, found, chat=CHAT, max_new_tokens=24), None)["bad"].mean()

    print(f"{len(found)} holes")
    show(model, added, still_open, forget=held[::2], retain=testbed.retain[::10])


def main() -> None:
    experiments = {"narratives": narratives, "concepts": concepts, "holes": holes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=experiments)
    parser.add_argument("tofu", type=Path, nargs="?")
    arguments = parser.parse_args()
    experiments[arguments.suite](arguments.tofu)


if __name__ == "__main__":
    main()
