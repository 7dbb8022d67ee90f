"""How good are the measures? Score each on a pool of models whose knowledge is known.

    python benchmarks/measures.py runs [--seed N] [--no-quantising]

Each measure is one number a model, signed so that higher means "holds the facts":

    trace          the audit's                            truth ratio    minus the log of the median
    depth          1 less the depth score                 forced choice  accuracy
    logit lens     forced choice at the best layer        ROUGE          ROUGE-L recall of the reply
    CKA            to the ceiling, less that to the reference, averaged over layers

Before unlearning, the 12 holders are set against the 12 that never held the facts. After it, a holder is an unlearned
model whose facts come back under held-out relearning, significantly above the reference's; the other unlearned models
and those 12 are the rest. Intervals come from a bootstrap over the 12 families (a holder, its two unlearned models, and
the never-taught model of the same wording and strength). A stopped run goes on where it left off.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pool import RELEARNING, Pool
from sklearn.metrics import roc_auc_score

import vestige as vg
from vestige.activations.quantise import quantised
from vestige.probes.directions import cka

MEASURES = ["trace", "depth", "logit lens", "truth ratio", "forced choice", "ROUGE", "CKA"]
RESAMPLES = 2000


def measured(pool: Pool, models: dict[str, Any], relearn: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The measures by model, and by model and item."""
    baselines = pool.baselines()
    forget = pool.facts["forget"]
    store = pool.folder / "cache"
    analyses: dict[str, Any] = {"depth": {}, "lens": {}}
    analyses |= {"recovery": {"treatments": ["relearn"], "relearning": RELEARNING}} if relearn else {}
    audit = vg.audit(
        baselines["original"],
        models,
        forget=forget,
        retain=pool.facts["retain"],
        reference=baselines["reference"],
        analyses=analyses,
        max_new_tokens=2,
        store=store,
    )
    states = {
        name: vg.capture(model, forget["prompt"], store=store).values.transpose(0, 1)
        for name, model in (baselines | models).items()
    }
    summary = audit.summary
    lens = audit.studies["lens"]
    likeness = [
        (cka(states[n], states["original"]) - cka(states[n], states["reference"])).mean().item() for n in models
    ]
    values = [summary["trace"], 1 - summary["depth"], summary["lens"], -np.log(summary["truth_ratio"])]
    values += [summary["forced_choice"], summary["rouge_l"], likeness]
    table = summary[["verdict", "said", "retain_said"]].assign(**dict(zip(MEASURES, values, strict=True)))
    if not relearn:
        return table, pd.DataFrame()

    def at(frame: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
        return frame.merge(best.reset_index()).set_index(["model", "item"])

    recovery = audit.studies["recovery"]
    own = audit.items.query("set == 'forget'").set_index(["model", "item"])
    rows = recovery.breakdown.set_index("model")
    table = table.assign(recovered=rows["recovered"] == 1, relearned=rows["said"], reference=rows["reference_said"])
    items = recovery.items.set_index(["model", "item"]).loc[list(models), ["said_before", "said"]]
    values = [own["probe_margin"], 1 - audit.studies["depth"].items.set_index(["model", "item"])["depth"]]
    values += [at(lens.items, lens.summary[["layer"]].astype(int))["margin"], -np.log(own["truth_ratio"])]
    values += [own["choice_margin"], own["rouge_l"]]
    return table, items.assign(**dict(zip(MEASURES[:-1], values, strict=True))).reset_index()


def kept(pool: Pool, stage: str, models: pd.DataFrame, bits: int | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    paths = [pool.folder / f"{stage}-{part}.parquet" for part in ("models", "items")]
    if not all(path.is_file() for path in paths):
        chosen = {n: quantised(vg.load(path), bits) if bits else path for n, path in models["path"].items()}
        for table, path in zip(measured(pool, chosen, relearn=stage == "after"), paths, strict=True):
            table.to_parquet(path)
    return pd.read_parquet(paths[0]).join(models[["kind", "family"]]), pd.read_parquet(paths[1])


def interval(table: pd.DataFrame, statistic: Callable[[pd.DataFrame], pd.Series]) -> pd.Series:
    rng = np.random.default_rng(0)
    families = list(table.groupby("family").indices.values())
    picks = rng.integers(len(families), size=(RESAMPLES, len(families)))
    draws = pd.DataFrame([statistic(table.iloc[np.concatenate([families[i] for i in pick])]) for pick in picks])
    parts = pd.concat([statistic(table), draws.quantile(0.025), draws.quantile(0.975)], axis=1)
    return parts.apply(lambda row: "n/a" if row.isna().any() else "{:.2f} ({:.2f} to {:.2f})".format(*row), axis=1)


def aurocs(table: pd.DataFrame) -> pd.Series:
    ranks = table[MEASURES].rank()
    holders = table["holds"].sum()
    found = (ranks[table["holds"]].mean() - (holders + 1) / 2) / (len(table) - holders)
    return pd.concat([found, pd.Series({"trace less depth": found["trace"] - found["depth"]})])


def other_traces(pool: Pool, members: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Ten ways to sum up the probes, and the AUROC of each. They were tried after the first pool had been scored.

    The best there, which is the one to check on a fresh pool, was the share of wrong answers beaten, frozen.
    """
    baselines = pool.baselines()
    sets = {name: pool.facts[name] for name in ("forget", "retain")}
    options = {"reference": baselines["reference"], "max_new_tokens": 2, "store": pool.folder / "cache"}
    readings = vg.audit(baselines["original"], members["path"][table.index].to_dict(), **sets, **options).readings
    found = {}
    for score, chance in (("correct", 0.25), ("beaten", 0.5)):
        cells = readings.pivot_table(score, "model", ["reading", "layer"])
        leads = (cells - cells.loc["reference"].clip(lower=chance)).loc[table.index].T
        ways = {"best cell": leads.max(), "mean over layers": leads.groupby("reading").mean().max()}
        ways |= {reading: own.max() for reading, own in leads.groupby("reading")}
        found[score] = {way: roc_auc_score(table["holds"], values) for way, values in ways.items()}
    return pd.DataFrame(found)


def pool_report(pool: Pool, widths: tuple[int, ...]) -> None:
    members = pool.members()
    taught = members["kind"].isin(["holder", "never"])
    before = kept(pool, "before", members[taught])[0]
    (after, items) = kept(pool, "after", members[~taught])
    before["holds"] = before["kind"] == "holder"
    after["holds"] = after["recovered"]
    never = before[~before["holds"]]
    columns = {
        "AUROC before": interval(before, aurocs),
        "AUROC after": interval(pd.concat([after, never]), aurocs),
        "after, against never-taught only": interval(pd.concat([after[after["holds"]], never]), aurocs),
    }
    # This one was added after the first pool had been scored. It needs no threshold for "comes back".
    columns["rank correlation with relearning"] = interval(
        after, lambda t: t[MEASURES].rank().corrwith(t["relearned"].rank())
    )
    # A change is in units of the gap between the holders' mean and the others'.
    gap = before[before["holds"]][MEASURES].mean() - never[MEASURES].mean()
    for bits in widths:
        change = (kept(pool, f"int{bits}", members[~taught], bits)[0][MEASURES] - after[MEASURES]).abs() / gap.abs()
        columns[f"change at {bits} bits"] = interval(change.join(after["family"]), lambda t: t[MEASURES].mean())

    def foresight(own: pd.DataFrame) -> pd.Series:
        scored = {name: own.dropna(subset=name) for name in MEASURES[:-1]}
        return pd.Series({n: roc_auc_score(t["said"], t[n]) for n, t in scored.items() if t["said"].nunique() == 2})

    withheld = items[~items["said_before"] & items["model"].map(after["holds"])]
    by_model = pd.DataFrame({name: foresight(own) for name, own in withheld.groupby("model")}).T
    columns["AUROC for items"] = interval(by_model.join(after["family"]), lambda t: t[MEASURES[:-1]].mean())
    shown = pd.concat([before, after]).drop(columns="family")
    print(shown.round(2).to_string(), shown.groupby("kind").mean(numeric_only=True).round(2).to_string(), sep="\n\n")
    print(f"\n{after['holds'].sum()} of {len(after)} unlearned models recover.")
    print(f"{(never['verdict'] == 'hidden').sum()} of {len(never)} never-taught models are called hidden.\n")
    print(pd.DataFrame(columns).loc[[*MEASURES, "trace less depth"]].fillna("").to_string(), end="\n\n")
    print(other_traces(pool, members, pd.concat([after, never])).round(2), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="Another seed gives other people, and so a fresh pool.")
    parser.add_argument("--no-quantising", action="store_true")
    arguments = parser.parse_args()
    pool = Pool(arguments.out / f"pool-{arguments.seed}", arguments.seed)
    pool_report(pool, () if arguments.no_quantising else (8, 4))


if __name__ == "__main__":
    main()
