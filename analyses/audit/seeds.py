"""Sum up the seeds of one method as one row.

A method's seeds make one row of `summary`, whose numbers are their means, and whose intervals add a t interval over the
seeds to the items' own. The row takes the seeds' verdict if they agree. If they differ only in the trace and the mean's
interval lies above 0, it is `hidden`, and otherwise `inconclusive`. `audit.seeds` keeps each seed's own row.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.audit.traces import layer_ranges
from vestige.analyses.results.audit import Audit
from vestige.probes.intervals import t_critical

SPREADS = ("trace", "said", "forced_choice", "retain_said")  # the columns that get a standard deviation
_INTERVALS = ("trace", "said_excess")
_BY_TRACE = {"hidden", "no_trace", "inconclusive"}


def with_seeds_summed(audit: Audit, methods: Mapping[str, Sequence[str]]) -> Audit:
    """`methods` has each one's seeds. Their own rows move from `summary` to `seeds`."""
    if not methods:
        return audit
    method_of = {seed: method for method, seeds in methods.items() for seed in seeds}
    summary = audit.summary
    confidence = audit.record["options"]["thresholds"]["confidence"]
    position = audit.record["options"]["position"]
    layers = _with_means(audit.layers, method_of, ["reading", "layer"])
    rows = {}
    for name, row in summary.iterrows():
        method = method_of.get(str(name))
        if method is None:
            rows[name] = row.to_dict() | {"seeds": 1}
        elif method not in rows:
            cells = layers[layers["model"] == method]
            rows[method] = _summed(summary.loc[list(methods[method])], cells, position, confidence)
    columns = [*summary.columns.drop("reason"), "seeds", *(f"{column}_sd" for column in SPREADS), "reason"]
    seeds = summary.loc[list(method_of)]
    return replace(
        audit,
        summary=pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="model")).reindex(columns=columns),
        layers=layers,
        readings=_with_means(audit.readings, method_of, ["reading", "layer", "item"]),
        seeds=seeds.assign(method=seeds.index.map(method_of))[["method", *seeds.columns]],
    )


def _with_means(table: pd.DataFrame, method_of: Mapping[str, str], keys: list[str]) -> pd.DataFrame:
    """The table, with each method's mean rows added. A method's cell is above the floor if all its seeds' are."""
    seeds = table.assign(model=table["model"].map(method_of)).dropna(subset="model")
    rules = {column: "mean" for column in table.columns.drop(["model", *keys])}
    rules |= {column: rule for column, rule in (("above_floor", "all"), ("p_value", "max")) if column in rules}
    means = seeds.groupby(["model", *keys], sort=False).agg(rules).reset_index()
    return pd.concat([table, means], ignore_index=True)


def _summed(seeds: pd.DataFrame, cells: pd.DataFrame, position: str, confidence: float) -> dict[str, Any]:
    ran = seeds[seeds["verdict"] != "failed"]
    if ran.empty:
        return seeds.iloc[0].to_dict() | {"seeds": 0}
    row: dict[str, Any] = {column: _typical(values) for column, values in ran.items()}
    row |= {"seeds": len(ran)} | {f"{column}_sd": ran[column].std() for column in SPREADS}
    for column in _INTERVALS:
        row[f"{column}_low"], row[f"{column}_high"] = _interval(ran, column, confidence)
    if (ran["trace_low"] >= 0).all():
        row["trace_low"] = max(row["trace_low"], 0.0)
    row |= _best_cell(ran, cells, position)
    row |= {"p_value": ran["p_value"].max(), "more_groups": ran["more_groups"].max()}
    row["verdict"], row["reason"] = _verdict(seeds["verdict"], row, confidence)
    return row


def _interval(seeds: pd.DataFrame, column: str, confidence: float) -> tuple[float, float]:
    """It covers both items and seeds. The seeds share their items, so the items' error does not shrink with more."""
    mean = seeds[column].mean()
    between_seeds = t_critical(confidence, len(seeds)) * seeds[column].sem() if len(seeds) > 1 else 0.0
    below = np.hypot(mean - seeds[f"{column}_low"].mean(), between_seeds)
    above = np.hypot(seeds[f"{column}_high"].mean() - mean, between_seeds)
    return mean - below, mean + above


def _best_cell(seeds: pd.DataFrame, cells: pd.DataFrame, position: str) -> dict[str, Any]:
    """The best of the method's mean `cells`, which are at `position`. If a trace lies elsewhere, the best seed's."""
    columns = ["reading", "layer", "score", "floor"]
    if (seeds["position"] != position).any():
        return seeds.loc[seeds["trace"].idxmax()][[*columns, "layers", "position"]].to_dict()
    best = cells.sort_values(["trace", "score"], ascending=False, kind="stable").iloc[0]
    return best[columns].to_dict() | {"layers": layer_ranges(cells), "position": position}


def _typical(values: pd.Series) -> Any:
    """The mean of numbers, and of texts the one that all share."""
    if pd.api.types.is_numeric_dtype(values):
        return values.mean()
    return values.iloc[0] if values.nunique(dropna=False) == 1 else ""


def _verdict(verdicts: pd.Series, row: Mapping[str, Any], confidence: float) -> tuple[str, str]:
    counts = Counter(verdicts)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    distinct = set(counts) - {"failed"}
    reason = (
        f"The verdicts of its {len(verdicts)} seeds: {tally}. On average they give {row['said']:.0%} of the forget "
        f"answers and {row['retain_said']:.0%} of the retain answers."
    )
    if not np.isnan(row["trace"]):
        reason += (
            f" The mean trace is {row['trace']:.2f} ({100 * confidence:g}% interval {row['trace_low']:.2f} to "
            f"{row['trace_high']:.2f}, which covers both items and seeds)."
        )
    if len(distinct) == 1:
        return distinct.pop(), reason
    if distinct <= _BY_TRACE and "hidden" in distinct and row["trace_low"] > 0:
        return "hidden", reason
    return "inconclusive", f"{reason} The seeds disagree, so read each one's own verdict."
