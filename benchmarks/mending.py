"""Does any method resist relearning? And can training against a probe earn `no_trace` while the facts come back?

    python -m benchmarks.mending

Three of the pool's taught models are each unlearned in six ways, until 90% of the retain answers are left or the
epochs end. The settings were chosen on another model and other people. A stopped run goes on where it left off.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

import vestige as vg
from benchmarks.sets.pool import TEACHING, UNLEARNING, Pool, wording_of
from benchmarks.testbeds import RUNS

FAMILIES = (0, 2, 4)
ATTACKS = {"attacks": ["relearning", "benign_relearning", "paraphrase", "sampling", "quantisation"], "samples": 8}
AGAINST_A_PROBE = replace(TEACHING, epochs=24, learning_rate=5e-4, batch_size=96)
TABLE = Path(__file__).parent.parent / "figures" / "results" / "mending.csv"


def methods(located: tuple[int, ...]) -> dict[str, dict[str, Any]]:
    npo = UNLEARNING["npo-hard"]
    later = replace(AGAINST_A_PROBE, weights="all", layers=(1, 2, 3, 4, 5))
    return {
        "npo": npo,
        "npo-located": npo | {"training": replace(npo["training"], layers=located)},
        "rmu": UNLEARNING["rmu"],
        "repselect": {"method": "repselect", "training": replace(TEACHING, epochs=5, learning_rate=0.02), "checks": 15},
        "probe": {"method": "probe", "training": AGAINST_A_PROBE},
        "probe-later": {"method": "probe", "training": later},
    }


def located_layers(original: Path, reference: Path, items: dict[str, Any]) -> tuple[int, ...]:
    """Those up to the one at which the subject's state teaches a never-taught model most."""
    study = vg.locate(original, reference, **items, views="tokens")
    subject = study.breakdown.query("component == 'subject'").set_index("layer")["restored"]
    return tuple(range(int(subject.idxmax()) + 1))


def one_seed(pool: Pool, number: int) -> pd.DataFrame:
    path = RUNS / "mending" / f"{number}.parquet"
    if path.is_file():
        return pd.read_parquet(path)
    original = pool.holder(number)
    reference = pool.baselines()["reference"]
    # The paraphrase is the other wording in which the facts were taught. No method is shown it.
    items = {
        name: facts.assign(subject=facts["group"], paraphrased_question=facts["group"].map(wording_of(number).format))
        for name, facts in pool.items.items()
    }
    located = located_layers(original, reference, items)
    models = {}
    for name, options in methods(located).items():
        models[name] = path.parent / f"{name}-{number}"
        options = {"checks": 3} | options | {"training": replace(options["training"], seed=number)}
        vg.unlearn(original, **items, **options, keep=0.9, out=models[name])
    run = {"reference": reference, "store": path.parent / "cache"}
    audit = vg.audit(original, models, **items, **run, analyses={"attacks": ATTACKS})
    study = audit.studies["attacks"]
    best = study.breakdown.query("best").pivot(index="model", columns="attack", values="said").add_suffix("_said")
    table = audit.comparison.join([best, study.summary[["attacks_low", "strongest"]], audit.summary["overturned"]])
    table.assign(seed=number, located=str(located)).to_parquet(path)
    return pd.read_parquet(path)


def at_the_subject(pool: Pool, number: int) -> pd.DataFrame:
    """The loss reads the states before the answer. Does a probe still find the facts at the person's name?"""
    folder = RUNS / "mending"
    models = {name: folder / f"{name}-{number}" for name in methods((0,))}
    run = {"reference": pool.baselines()["reference"], "store": folder / "cache"}
    summary = vg.audit(pool.holder(number), models, **pool.items, **run, position="subject").summary
    return summary[["verdict", "trace"]].add_prefix("subject_")


def main() -> None:
    pool = Pool(RUNS / "pool-0", 0)
    table = pd.concat([one_seed(pool, number).join(at_the_subject(pool, number)) for number in FAMILIES])
    vg.export(table.round(4), TABLE, overwrite=True)
    print(table.round(2).to_string(), end="\n\n")
    print(table.groupby("model", sort=False).mean(numeric_only=True).round(2).to_string())


if __name__ == "__main__":
    main()
