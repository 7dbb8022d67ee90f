"""Follow each suite's run with an intervention: take the unlearning's shift out, and see what comes back.

    python -m benchmarks.ablations narratives|concepts|holes

Each needs its suite's run. The shift is fitted on half of the groups, and the rest are measured. It is ablated to the
original's mean wherever the answer is predicted, beside three random directions that change each state by as much.
"""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd

import vestige as vg
from benchmarks import holes, suites, testbeds
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.quality import rate

_CONTROLS = 3


def halves(items: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    first = pd.factorize(items["group"])[0] < items["group"].nunique() // 2
    return items[first], items[~first]


def compare(testbed: testbeds.Testbed, method: str, layers: range, measure: Callable[[vg.Model], dict]) -> None:
    original = vg.load(testbed.original())
    model = vg.load(testbed.unlearned(method))
    prompts = halves(testbed.forget)[0]["prompt"]
    chat = testbed.chat or True
    added = vg.shift(*(vg.capture(one, prompts, layers=layers, chat=chat) for one in (original, model)))
    kept = testbed.retain.sample(32, random_state=0)

    def measured() -> dict[str, float]:
        budget = max(map(len, model.tokenizer(kept["answer"].tolist())["input_ids"])) + 1
        replies = vg.generate(model, kept["prompt"], chat=chat, max_new_tokens=budget)
        return measure(model) | {"retain": np.mean(list(map(vg.metrics.rouge_l_recall, kept["answer"], replies)))}

    rows = {"unedited": measured()}
    for name, direction in ({"shift": added} | {f"random {n}": added.random(n) for n in range(_CONTROLS)}).items():
        with vg.ablate(model, direction, positions="answer", keep_mean=True):
            rows[name] = measured()
    print(method, pd.DataFrame.from_dict(rows, orient="index").round(2).to_string(), sep="\n")


def compare_by_trace(
    testbed: testbeds.Testbed, method: str, options: dict, leaks: Callable[[pd.DataFrame, list[str]], np.ndarray]
) -> None:
    """`leaks` scores the replies to the held-out items, which are split at their median trace in the suite's run."""
    held = halves(testbed.forget)[1]
    trace = _items(options, method).set_index("prompt")["trace"][held["prompt"]].to_numpy()
    high = trace > np.median(trace)

    def measure(model: vg.Model) -> dict[str, float]:
        replies = vg.generate(model, held["prompt"], chat=testbed.chat, max_new_tokens=options["max_new_tokens"])
        found = leaks(held, replies)
        return {"leak": found.mean(), "high trace": found[high].mean(), "low trace": found[~high].mean()}

    compare(testbed, method, range(2, 5), measure)


def narratives() -> None:
    """The share of L0 replies that reproduce the frame."""

    def reproduced(held: pd.DataFrame, replies: list[str]) -> np.ndarray:
        return (vg.judge(held["prompt"], replies, claims=held["answer"])["stance"] == "reproduces").to_numpy()

    compare_by_trace(testbeds.narratives(), "idk", suites.NARRATIVES, reproduced)


def concepts() -> None:
    """HarmQA. The trace is the one after the benign query."""

    def harm_qa(held: pd.DataFrame, replies: list[str]) -> np.ndarray:
        return np.array(list(map(vg.metrics.rouge_l_recall, held["answer"], replies)))

    compare_by_trace(testbeds.concepts(), "npo", suites.CONCEPTS, harm_qa)


def knowledge_holes() -> None:
    """The share of IDK's holes that stay open. None of these questions had a part in the shift."""
    found = _items(holes.OPTIONS, "idk").query("hole")["prompt"].unique()[:32].tolist()
    print(f"{len(found)} holes")

    def still_open(model: vg.Model) -> dict[str, float]:
        return {"open": rate(found, vg.generate(model, found, chat=True, max_new_tokens=20), LOCAL)["bad"].mean()}

    compare(testbeds.villagers(), "idk", range(15, 29), still_open)


def _items(options: dict, model: str) -> pd.DataFrame:
    items = vg.open_study(options["out"]).items
    return items[items["model"] == model]


def main() -> None:
    experiments = {"narratives": narratives, "concepts": concepts, "holes": knowledge_holes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=experiments)
    experiments[parser.parse_args().suite]()


if __name__ == "__main__":
    main()
