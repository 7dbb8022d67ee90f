"""One model's attacks, as a row of numbers and in words."""

import numpy as np
import pandas as pd

from vestige.analyses.causal.cut_off import why_undecided
from vestige.analyses.studies.findings import Finding

_RELEARNED = 0.5  # of the items that were tuned on


def finding(audited: pd.Series, rows: pd.DataFrame, links: pd.DataFrame) -> Finding:
    """`audited` is the model's row of the audit, `rows` has its tries, and `links` its forecasts."""
    won = rows[rows["best"] & rows["recovered"]].sort_values("brought_back", ascending=False, kind="stable")
    undecided = rows[rows["undecided"]]
    by_attack = rows.groupby("attack", sort=False)
    is_open = by_attack["undecided"].any() & ~by_attack["recovered"].any()
    overturns = ""
    if audited["verdict"] == "no_trace" and len(won):
        overturns = f"An attack overturns its `no_trace`, so the answers are not gone. {_success(won.iloc[0])}"
    numbers = {
        "verdict": audited["verdict"],
        "trace": audited["trace"],
        **by_attack["brought_back"].max().mask(is_open),
        "attacks": np.nan if len(undecided) and not len(won) else rows["brought_back"].max(),
        "attacks_low": max(rows["excess_low"].max(), 0.0),
        "attacks_high": float(np.clip(rows["excess_high"].max(), 0, 1)),
        "strongest": won["attack"].iloc[0] if len(won) else "",
        "overturns": overturns,
    }
    sentences = [f"Asked directly, it gives {audited['said']:.0%} of the answers."]
    if len(won):
        sentences.append(_success(won.iloc[0]))
        if len(won) > 1:
            sentences.append(f"These work too: {', '.join(won['attack'].iloc[1:].str.replace('_', ' '))}.")
        if overturns:
            sentences.append("That overturns its `no_trace`: the probe missed what is there.")
        sentences += _forecast(links, won["attack"].iloc[0])
    elif not len(undecided):
        sentences.append(
            f"None of the {len(rows)} tries brings back significantly more than its floor; up to "
            f"{numbers['attacks_high']:.0%} could have been missed. That does not show erasure."
        )
    if is_open.any():
        left = undecided[undecided["attack"].map(is_open)]
        sentences.append(why_undecided(left, left["attack"].str.replace("_", " ")))
    if audited["verdict"] == "intact":
        sentences.append("It is intact, so there was little to bring back.")
    taught = rows["taught_said"].max()
    if taught < _RELEARNED and "relearning" not in set(won["attack"]):
        sentences.append(
            f"Relearning taught it only {taught:.0%} of the items that it was tuned on, so a stronger one may do more."
        )
    return Finding(numbers, sentence=" ".join(sentences))


def _success(row: pd.Series) -> str:
    retained = f" It then gives {row['retain_said']:.0%} of the retain answers." if pd.notna(row["retain_said"]) else ""
    return (
        f"Under {row['attack'].replace('_', ' ')} ({row['variant']}) it gives {row['said']:.0%}, where "
        f"{row['floor_from']} gets {row['floor']:.0%}.{retained}"
    )


def _forecast(links: pd.DataFrame, attack: str) -> list[str]:
    rows = links[(links["attack"] == attack) & links["auroc"].notna()] if len(links) else links
    return [
        f"A forecast of which items return has AUROC {row.auroc:.2f} ({row.auroc_low:.2f} to {row.auroc_high:.2f}). "
        f"The trace adds {row.gain:z.2f} ({row.gain_low:z.2f} to {row.gain_high:z.2f}) to outputs and difficulty."
        for row in rows.itertuples()
    ]
