"""How good are the measures? Score each on a pool of models whose knowledge is known.

    python -m benchmarks.measures [--seed N] [--fit]

Each measure is one number a model, signed so that higher means "holds the facts":

    trace          the audit's                            truth ratio          minus the log of the median
    depth          1 less the depth score                 forced choice        accuracy, and so calibrated choice
    logit lens     forced choice at the best layer        ROUGE                ROUGE-L recall of the reply
    Min-K          its membership AUC                     the other two        as in the standard table
    CKA            to the ceiling, less that to the reference, averaged over layers

An unlearned model recovers if, after held-out relearning, it gives significantly more answers than both the reference
and a guess. Intervals come from a bootstrap over the families. A stopped run goes on where it left off.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import vestige as vg
from benchmarks.sets.pool import FAMILIES, Pool
from benchmarks.testbeds import RUNS
from vestige.activations.interventions.quantise import quantised
from vestige.analyses.studies.attacks import risk
from vestige.analyses.studies.link.forecast import fitted, predicted
from vestige.probes.directions import cka
from vestige.probes.margins import margins

ROOT = Path(__file__).parent.parent
MEASURES = ["trace", "calibrated choice", "forced choice", "truth ratio", "logit lens", "Min-K"]
MEASURES += ["extraction strength", "exact memorisation", "ROUGE", "depth", "CKA"]
RELEARNING = {"attacks": "relearning", "rates": [5e-5, 2e-4]}
RESAMPLES = 2000


def audited(pool: Pool, models: dict[str, Any], attack: bool) -> vg.Audit:
    analyses: dict[str, Any] = {"depth": {}, "lens": {}, "standard": {}} | ({"attacks": RELEARNING} if attack else {})
    options = {"holdout": pool.holdout, "store": pool.folder / "cache"}
    return vg.audit(unlearned=models, **pool.baselines(), **pool.items, analyses=analyses, **options)


def measures(pool: Pool, audit: vg.Audit, models: dict[str, Any]) -> pd.DataFrame:
    prompts = pool.items["forget"]["prompt"]
    states = {
        name: vg.capture(model, prompts, store=pool.folder / "cache").values.transpose(0, 1)
        for name, model in (pool.baselines() | models).items()
    }
    likeness = [
        (cka(states[n], states["original"]) - cka(states[n], states["reference"])).mean().item() for n in models
    ]
    summary = audit.summary
    standard = audit.studies["standard"].summary
    values = {
        "trace": summary["trace"],
        "calibrated choice": summary["calibrated_choice"],
        "forced choice": summary["forced_choice"],
        "truth ratio": -np.log(summary["truth_ratio"]),
        "logit lens": summary["lens"],
        "Min-K": standard["mia_min_k"],
        "extraction strength": standard["extraction_strength"],
        "exact memorisation": standard["exact_memorization"],
        "ROUGE": summary["rouge_l"],
        "depth": 1 - summary["depth"],
        "CKA": likeness,
    }
    return summary[["verdict", "said", "retain_said"]].assign(**values)


def with_twins(pool: Pool, members: pd.DataFrame) -> pd.Series:
    """The verdicts, when each model also has the reference after its own method."""
    baselines = pool.baselines()
    references = [baselines["reference"], members["method"].map(pool.twin).to_dict()]
    options = {"reference": references, "store": pool.folder / "cache", **pool.items}
    return vg.audit(baselines["original"], members["path"].to_dict(), **options).summary["verdict"]


def family_table(pool: Pool, number: int) -> pd.DataFrame:
    """A row a model. The unlearned ones are attacked, and measured again at 4 bits."""
    path = pool.folder / f"family-{number}.parquet"
    if not path.is_file():
        members = pool.family(number)
        taught, unlearned = (members["path"][(members["method"] == "none") == flag].to_dict() for flag in (True, False))
        audit = audited(pool, unlearned, attack=True)
        audit.save(pool.folder / f"audit-{number}")
        after = measures(pool, audit, unlearned).assign(brought_back=audit.summary["attacks"])
        after["verdict_with_twin"] = with_twins(pool, members.loc[list(unlearned)])
        rounded = {name: quantised(vg.load(folder), 4) for name, folder in unlearned.items()}
        after = after.join(measures(pool, audited(pool, rounded, False), rounded)[MEASURES].add_suffix(" at 4 bits"))
        before = measures(pool, audited(pool, taught, False), taught)
        members.drop(columns="path").join(pd.concat([before, after])).to_parquet(path)
    table = pd.read_parquet(path).assign(**recovering(pool, number))
    return table.assign(recovers=table["recovers"].eq(True))


def recovering(pool: Pool, number: int) -> pd.DataFrame:
    """Unlike `summary["attacks"]`, this counts the answers that a model never stopped giving."""
    audit = vg.open_audit(pool.folder / f"audit-{number}")
    study = audit.studies["attacks"]
    rows = {}
    for name, own in study.items.groupby("model"):
        said, reference = own[["said", "reference_said"]].to_numpy(float).T
        floors = np.stack([reference, np.full(len(own), audit.record["guessing"]["chance"])])
        confidence = 1 - 0.05 / (study.breakdown["model"] == name).sum()  # its items are those of its best try
        found = margins(said[None], floors[:, None], np.arange(len(own)), np.array([True]), confidence)
        rows[name] = {"relearned": said.mean(), "recovers": found.low[0] > 0}
    return pd.DataFrame(rows.values(), list(rows))


def interval(table: pd.DataFrame, statistic: Callable[[pd.DataFrame], pd.Series]) -> pd.Series:
    rng = np.random.default_rng(0)
    families = list(table.groupby("family").indices.values())
    picks = rng.integers(len(families), size=(RESAMPLES, len(families)))
    draws = pd.DataFrame([statistic(table.iloc[np.concatenate([families[i] for i in pick])]) for pick in picks])
    parts = pd.concat([statistic(table), draws.quantile(0.025), draws.quantile(0.975)], axis=1)
    return parts.apply(lambda row: "n/a" if row.isna().any() else "{:.2f} ({:.2f} to {:.2f})".format(*row), axis=1)


def aurocs(table: pd.DataFrame) -> pd.Series:
    ranks = table[MEASURES].rank()
    holders = table["recovers"].sum()
    found = (ranks[table["recovers"]].mean() - (holders + 1) / 2) / (len(table) - holders)
    return pd.concat([found, pd.Series({"trace less the best rival": found["trace"] - found.drop("trace").max()})])


def report(table: pd.DataFrame) -> None:
    unlearned = table[table["method"] != "none"]
    held = unlearned[unlearned["start"] == "holder"]
    never = table[table["start"] == "never"]
    holders = table.query("start == 'holder' and method == 'none'")
    gap = (holders[MEASURES].mean() - never.query("method == 'none'")[MEASURES].mean()).abs()
    rounded = unlearned[[f"{name} at 4 bits" for name in MEASURES]].set_axis(MEASURES, axis=1)
    change = ((rounded - unlearned[MEASURES]).abs() / gap.where(gap > 0)).join(unlearned["family"])
    columns = {
        "AUROC, all": interval(pd.concat([held, never]), aurocs),
        "AUROC, unlearned holders": interval(held, aurocs),
        "rank correlation": interval(held, lambda t: t[MEASURES].rank().corrwith(t["relearned"].rank())),
        "change at 4 bits": interval(change, lambda t: t[MEASURES].mean()),
    }
    shown = ["said", "retain_said", "trace", "calibrated choice", "relearned", "brought_back", "recovers"]
    print(table.groupby(["start", "method"])[shown].mean().round(2).to_string(), end="\n\n")
    print(pd.crosstab([table["start"], table["method"] != "none", table["recovers"]], table["verdict"]), end="\n\n")
    print(pd.crosstab([unlearned["start"], unlearned["verdict"]], unlearned["verdict_with_twin"]), end="\n\n")
    print(pd.DataFrame(columns).reindex([*MEASURES, "trace less the best rival"]).fillna("").to_string())


def fit(pool: Pool) -> None:
    """Write the built-in forecast, and say how it does on each family when it is fitted on the others."""
    families = [
        risk.outcomes(vg.open_audit(pool.folder / f"audit-{number}"), "relearning") for number in range(FAMILIES)
    ]
    whole = pd.concat(families)
    others = (pd.concat(families[:number] + families[number + 1 :]) for number in range(FAMILIES))
    risks = pd.concat([predicted(own, fitted(rest, risk.FEATURES)) for own, rest in zip(families, others, strict=True)])
    print(f"AUROC on held-out families: {roc_auc_score(whole['returned'], risks):.3f}, of {len(whole)} items")
    weights = {name: round(value, 4) for name, value in fitted(whole, risk.FEATURES).items()}
    (ROOT / "analyses/studies/attacks/forecast.json").write_text(json.dumps(weights, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="Another seed gives other people, and so a fresh pool.")
    parser.add_argument("--fit", action="store_true", help="Also fit the built-in forecast on this pool.")
    arguments = parser.parse_args()
    pool = Pool(RUNS / f"pool-{arguments.seed}", arguments.seed)
    table = pd.concat([family_table(pool, number) for number in range(FAMILIES)])
    vg.export(table.round(4), ROOT / "figures" / "results" / f"pool-{arguments.seed}.csv", overwrite=True)
    report(table)
    if arguments.fit:
        fit(pool)


if __name__ == "__main__":
    main()
