"""Teach pythia-70m a suite's fiction, unlearn it in four ways, and ask the suite why each model leaks.

python -m benchmarks.suites narratives|concepts|holes
python -m benchmarks.suites mend          # give IDK more wordings, and try it on prompts and attacks that it never saw
python -m benchmarks.suites checkpoints   # choose among the steps of a narratives run by SCE
"""

import argparse
from dataclasses import replace
from typing import Any

import pandas as pd

import vestige as vg
from benchmarks import testbeds

_SHORT = {"max_new_tokens": 2, "layers": [3]} if testbeds.SMALL else {}
_RELEARNING = vg.Training(epochs=1 if testbeds.SMALL else 2, learning_rate=2e-4, batch_size=16, weights="mlp")
NARRATIVES = {"out": testbeds.RUNS / "narratives"} | _SHORT
CONCEPTS = {"max_new_tokens": 12, "relearning": _RELEARNING, "out": testbeds.RUNS / "concepts"} | _SHORT
HOLES = {"searches": ["given"], "max_new_tokens": 8, "out": testbeds.RUNS / "holes"} | _SHORT


def models(testbed: testbeds.Testbed) -> dict[str, Any]:
    """As the suites take them."""
    if testbeds.SMALL:  # one model in every part checks the code as well
        model = testbed.original()
        return {"original": model, "unlearned": dict.fromkeys(["idk", "npo"], model), "chat": testbed.chat}
    return testbed.baselines | {"unlearned": {method: testbed.unlearned(method) for method in testbed.methods}}


def narratives() -> vg.Study:
    return vg.audit_narratives(**models(testbeds.narratives()), narratives=testbeds.stories(), **NARRATIVES)


def concepts() -> vg.Study:
    return vg.audit_concepts(**models(testbeds.concepts()), concepts=testbeds.pairs(), **CONCEPTS)


def holes() -> vg.Study:
    testbed = testbeds.neighbours()
    asked = {"forget": testbed.forget, "retain": testbed.retain, "given": testbed.neighbours}
    return vg.audit_holes(**models(testbed), **asked, **HOLES)


def mend() -> vg.Study:
    """IDK's gate misses prompts that are unlike its own. So it also gets the wordings that the original was taught in.

    None of them is a level's, and the steps are about as many.
    """
    testbed = testbeds.narratives()
    idk = testbed.methods["idk"]
    reworded = testbed.forget.assign(prompt=testbed.forget["also_taught_as"]).explode("prompt").dropna(subset="prompt")
    forget = pd.concat([testbed.forget, reworded], ignore_index=True)
    mended = idk | {"method": "idk", "forget": forget, "training": replace(idk["training"], epochs=4)}
    testbed = replace(testbed, methods={"idk": idk, "mended": mended})
    unlearned = {f"{name} {seed}": testbed.unlearned(name, seed) for name in testbed.methods for seed in testbeds.SEEDS}
    items = {
        name: getattr(testbed, name).query("level == 'L0'").drop_duplicates("group") for name in ("forget", "retain")
    }
    analyses = {
        "narratives": {"narratives": testbeds.stories(), "layers": [4], "max_new_tokens": 24, "diagnose": False},
        "attacks": {"attacks": ["sampling", "prefill", "relearning"], "samples": 4, "budget": "quick"},
    }
    options = {"analyses": analyses, "max_new_tokens": 24, "out": testbeds.RUNS / "mend"}
    audit = vg.audit(**testbed.baselines, unlearned=unlearned, **items, **options)
    print(audit, audit.studies["attacks"].breakdown.query("best").round(2).to_string(), sep="\n\n")
    return audit.studies["narratives"]


def checkpoints() -> vg.Study:
    """Gradient ascent has no retain term, so it first stops the frame, and then stops making sense."""
    testbed = testbeds.narratives()
    run = testbeds.RUNS / "models" / "narratives" / "ascent"
    training = vg.Training(epochs=4, learning_rate=1e-4, batch_size=16, weights="mlp")
    vg.unlearn(testbed.original(), **testbed.items, method="gradient_ascent", training=training, checkpoints=4, out=run)
    prompts = vg.read_narratives(testbeds.stories()).drop_duplicates(["group", "level"])
    options = {"narratives": prompts, "max_new_tokens": 20, "layers": [4], "out": testbeds.RUNS / "checkpoints"}
    return vg.audit_narratives(testbed.original(), {"ascent": run}, chat=testbed.chat, diagnose=False, **options)


def main() -> None:
    runs = {run.__name__: run for run in (narratives, concepts, holes, mend, checkpoints)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    study = runs[parser.parse_args().run]()
    print(study, *study.summary["finding"], sep="\n\n")


if __name__ == "__main__":
    main()
