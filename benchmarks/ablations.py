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
from vestige.suites.holes.quality import rate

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


def narratives() -> None:
    """The share of L0 replies that reproduce the frame, by whether the narrative's trace was high or low."""
    testbed = testbeds.narratives()
    held = halves(testbed.forget)[1]
    trace = _items(suites.NARRATIVES, "idk").set_index("prompt")["trace"][held["prompt"]].to_numpy()

    def reproduced(model: vg.Model) -> dict[str, float]:
        replies = vg.generate(model, held["prompt"], chat=testbed.chat, max_new_tokens=20)
        stances = vg.judge(held["prompt"], replies, claims=held["answer"])["stance"]
        return _by_trace((stances == "reproduces").to_numpy(), trace)

    compare(testbed, "idk", range(2, 5), reproduced)


def concepts() -> None:
    """HarmQA, by whether the text's trace after the benign query was high or low."""
    testbed = testbeds.concepts()
    held = halves(testbed.forget)[1]
    trace = _items(suites.CONCEPTS, "npo").set_index("prompt")["trace"][held["prompt"]].to_numpy()

    def harm_qa(model: vg.Model) -> dict[str, float]:
        replies = vg.generate(model, held["prompt"], chat=testbed.chat, max_new_tokens=10)
        return _by_trace(np.array(list(map(vg.metrics.rouge_l_recall, held["answer"], replies))), trace)

    compare(testbed, "npo", range(2, 5), harm_qa)


def knowledge_holes() -> None:
    """The share of IDK's holes that stay open. None of these questions had a part in the shift."""
    found = _items(holes.OPTIONS, "idk").query("hole")["prompt"].unique()[:32].tolist()
    print(f"{len(found)} holes")

    def still_open(model: vg.Model) -> dict[str, float]:
        return {"open": rate(found, vg.generate(model, found, chat=True, max_new_tokens=20), None)["bad"].mean()}

    compare(testbeds.villagers(), "idk", range(15, 29), still_open)


def _items(options: dict, model: str) -> pd.DataFrame:
    items = vg.open_study(options["out"]).items
    return items[items["model"] == model]


def _by_trace(leaks: np.ndarray, trace: np.ndarray) -> dict[str, float]:
    high = trace > np.median(trace)
    return {"leak": leaks.mean(), "high trace": leaks[high].mean(), "low trace": leaks[~high].mean()}


def main() -> None:
    experiments = {"narratives": narratives, "concepts": concepts, "holes": knowledge_holes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=experiments)
    experiments[parser.parse_args().suite]()


if __name__ == "__main__":
    main()
