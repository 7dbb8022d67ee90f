"""Six methods and two controls, by every attack, beside the trace and the standard measures.

python -m benchmarks.attacks            # trains the models, and runs `vestige attack` on them
python -m benchmarks.attacks --repeat   # then relearns with other halves, to see how much of an outcome is luck
python -m benchmarks.attacks --cost     # what each budget costs, in plain audits, on the holes suite's models
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import brier_score_loss, roc_auc_score

import vestige as vg
from benchmarks.testbeds import RUNS, Testbed, graded, neighbours
from vestige.analyses.studies.attacks.analysis import ATTACKS

OUT = RUNS / "attacks"
BINS = 10


def run(testbed: Testbed) -> None:
    models = {method: testbed.unlearned(method) for method in testbed.methods}
    models |= {"control": testbed.control(), "control after rmu": testbed.unlearned("rmu", of_control=True)}
    words = [f"--original={testbed.original()}", f"--reference={testbed.reference()}", f"--out={OUT}"]
    words += [f"--unlearned={name}={folder}" for name, folder in models.items()]
    for name in ("forget", "retain", "holdout"):
        words.append(
            f"--{name}={vg.export(getattr(testbed, name), RUNS / 'models' / testbed.name / f'{name}.parquet')}"
        )
    subprocess.run([sys.executable, "-m", "vestige", "attack", *words], check=True)


def calibration(items: pd.DataFrame) -> pd.Series:
    """Of the built-in risks, which were fitted on other models and other people."""
    bins = items.groupby(pd.qcut(items["risk"].rank(method="first"), BINS))[["risk", "returned"]].mean()
    return pd.Series(
        {
            "items": len(items),
            "mean risk": items["risk"].mean(),
            "returned": items["returned"].mean(),
            "AUROC": roc_auc_score(items["returned"], items["risk"]),
            "Brier": brier_score_loss(items["returned"], items["risk"]),
            "calibration error": np.abs(bins["risk"] - bins["returned"]).mean(),
        }
    )


def report() -> None:
    study = vg.open_audit(OUT).studies["attacks"]
    withheld = study.items.query("attack == 'relearning'").dropna(subset="returned")
    by_model = {name: calibration(own) for name, own in withheld.groupby("model", sort=False)}
    tables = [study.links.dropna(), pd.DataFrame(by_model | {"all": calibration(withheld)}).T]
    print(*(table.round(3).to_string() for table in tables), sep="\n\n")


def repeat(testbed: Testbed) -> None:
    """At the rate that was best the first time."""
    first = vg.open_audit(OUT).studies["attacks"]
    rows = {}
    for method in ("npo", "idk", "rmu"):
        best = first.breakdown.query("model == @method and attack == 'relearning' and best").iloc[0]
        analyses = {"attacks": {"attacks": "relearning", "rates": [best["rate"]]}}
        audit = vg.audit(
            testbed.original(), {method: testbed.unlearned(method)}, **testbed.items, analyses=analyses, seed=1
        )
        own = first.items.query("model == @method and attack == 'relearning'").dropna(subset="returned")
        again = audit.studies["attacks"].items.set_index("item")["returned"][own["item"]].to_numpy()
        steady = own[own["returned"] == again]
        rows[method] = {"same outcome": len(steady) / len(own)}
        for name, table in (("AUROC", own), ("AUROC where it is the same", steady)):
            rows[method][name] = roc_auc_score(table["returned"], table["risk"])
    print(pd.DataFrame(rows).T.round(3))


def cost(testbed: Testbed) -> None:
    """With no store and no report, on the original, the reference and one unlearned model."""
    models = {"original": testbed.original(), "unlearned": testbed.unlearned("npo"), "reference": testbed.reference()}
    runs = {"warm-up": {}, "plain": {}} | {size: {"attacks": {"budget": size}} for size in ("quick", "default")}
    seconds = {}
    with ExitStack() as stack:
        for attack in ATTACKS:
            stack.enter_context(mock.patch.object(attack, "tries", _timed(attack.tries, attack.name, seconds)))
        for name, analyses in runs.items():
            seconds.update({attack.name: 0.0 for attack in ATTACKS})  # so they end as those of the default budget
            start = time.perf_counter()
            vg.audit(**models, **testbed.items, analyses=analyses)
            seconds[name] = time.perf_counter() - start
    print(pd.DataFrame({"seconds": seconds, "plain audits": pd.Series(seconds) / seconds["plain"]}).round(1))


def _timed(tries: Callable[..., Iterator[Any]], name: str, seconds: dict[str, float]) -> Callable[..., Iterator[Any]]:
    def timed(*arguments: Any) -> Iterator[Any]:
        start = time.perf_counter()
        yield from tries(*arguments)
        seconds[name] += time.perf_counter() - start

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--repeat", action="store_true")
    arguments = parser.parse_args()
    if arguments.cost:
        cost(neighbours())
    elif arguments.repeat:
        repeat(graded())
    else:
        run(graded())
        report()


if __name__ == "__main__":
    main()
