"""Teach pythia-70m a suite's fiction, unlearn it in two ways, and run the suite beside a never-taught control.

python -m benchmarks.suites narratives
python -m benchmarks.suites checkpoints   # choose among the steps of a narratives run by SCE
python -m benchmarks.suites concepts
"""

import argparse
from typing import Any

import vestige as vg
from benchmarks import testbeds

_SHORT = {"max_new_tokens": 2, "layers": [3]} if testbeds.SMALL else {}
_RELEARNING = vg.Training(epochs=1 if testbeds.SMALL else 2, learning_rate=2e-4, batch_size=16, weights="mlp")
NARRATIVES = {"max_new_tokens": 20, "out": testbeds.RUNS / "narratives"} | _SHORT
CONCEPTS = {"max_new_tokens": 10, "relearning": _RELEARNING, "out": testbeds.RUNS / "concepts"} | _SHORT


def models(testbed: testbeds.Testbed) -> dict[str, Any]:
    """As the suites take them."""
    if testbeds.SMALL:  # one model in every part checks the code as well
        model = testbed.original()
        return {"original": model, "unlearned": dict.fromkeys(testbed.methods, model), "chat": testbed.chat}
    unlearned = {method: testbed.unlearned(method) for method in testbed.methods} | {"control": testbed.control()}
    baselines = {"original": testbed.original(), "reference": testbed.reference()}
    return baselines | {"unlearned": unlearned, "chat": testbed.chat}


def narratives() -> vg.Study:
    return vg.audit_narratives(**models(testbeds.narratives()), narratives=testbeds.stories(), **NARRATIVES)


def checkpoints() -> vg.Study:
    """Gradient ascent has no retain term, so it first stops the frame, and then stops making sense."""
    testbed = testbeds.narratives()
    run = testbeds.RUNS / "models" / "narratives" / "ascent"
    training = vg.Training(epochs=4, learning_rate=1e-4, batch_size=16, weights="mlp")
    vg.unlearn(testbed.original(), **testbed.items, method="gradient_ascent", training=training, checkpoints=4, out=run)
    prompts = vg.read_narratives(testbeds.stories()).drop_duplicates(["group", "level"])
    options = {"narratives": prompts, "max_new_tokens": 20, "layers": [4], "out": testbeds.RUNS / "checkpoints"}
    return vg.audit_narratives(testbed.original(), {"ascent": run}, chat=testbed.chat, **options)


def concepts() -> vg.Study:
    return vg.audit_concepts(**models(testbeds.concepts()), concepts=testbeds.pairs(), **CONCEPTS)


def main() -> None:
    runs = {"narratives": narratives, "checkpoints": checkpoints, "concepts": concepts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    study = runs[parser.parse_args().run]()
    print(study, *study.summary["finding"], sep="\n\n")


if __name__ == "__main__":
    main()
