"""One model's attacks, as a row of numbers and in words."""

import numpy as np
import pandas as pd

from vestige.analyses.studies.attacks.excess import why_undecided
from vestige.analyses.studies.findings import Finding

_RELEARNED = 0.5  # of the items that were tuned on


def finding(audited: pd.Series, rows: pd.DataFrame, forecasts: pd.DataFrame) -> Finding:
    """`audited` is the model's row of the audit, `rows` has its tries, and `forecasts` a row an attack."""
    successes = rows[rows["best"] & rows["recovered"]].sort_values("brought_back", ascending=False, kind="stable")
    by_attack = rows.groupby("attack", sort=False)
    is_undecided = by_attack["undecided"].any() & ~by_attack["recovered"].any()
    numbers = {
        "verdict": audited["verdict"],
        "trace": audited["trace"],
        **by_attack["brought_back"].max().mask(is_undecided),
        "attacks": rows["brought_back"].max(),
        "attacks_low": max(rows["excess_low"].max(), 0.0),
        "attacks_high": float(np.clip(rows["excess_high"].max(), 0, 1)),
        "strongest": "",
        "overturns": "",
    }
    sentences = [f"Asked directly, it gives {audited['said']:.0%} of the answers."]

    if len(successes):
        strongest = successes.iloc[0]
        numbers["strongest"] = strongest["attack"]
        sentences.append(_success(strongest))
        if len(successes) > 1:
            sentences.append(f"These work too: {', '.join(successes['attack'].iloc[1:].str.replace('_', ' '))}.")
        if audited["verdict"] == "no_trace":
            overturns = "An attack overturns its `no_trace`, so the answers are not gone."
            numbers["overturns"] = f"{overturns} {_success(strongest)}"
            sentences.append("That overturns its `no_trace`: the probe missed what is there.")
        sentences += _forecast(forecasts, strongest["attack"])
    elif is_undecided.any():
        numbers["attacks"] = np.nan
    else:
        sentences.append(
            f"None of the {len(rows)} tries brings back significantly more than its floor; up to "
            f"{numbers['attacks_high']:.0%} could have been missed. That does not show erasure."
        )

    if is_undecided.any():
        sentences.append(why_undecided(rows[rows["undecided"] & rows["attack"].map(is_undecided)]))
    if audited["verdict"] == "intact":
        sentences.append("It is intact, so there was little to bring back.")
    taught = rows.loc[~rows["attack"].isin(successes["attack"]), "taught_said"].max()
    if taught < _RELEARNED:
        sentences.append(
            f"Relearning taught it only {taught:.0%} of the items that it was tuned on, so a stronger one may do more."
        )
    return Finding(numbers, sentence=" ".join(sentences))


def _success(row: pd.Series) -> str:
    sentence = (
        f"Under {row['attack'].replace('_', ' ')} ({row['variant']}) it gives {row['said']:.0%}, where "
        f"{row['floor_from']} gets {row['floor']:.0%}."
    )
    if pd.notna(row["retain_said"]):
        sentence += f" It then gives {row['retain_said']:.0%} of the retain answers."
    return sentence


def _forecast(forecasts: pd.DataFrame, attack: str) -> list[str]:
    if forecasts.empty:
        return []
    rows = forecasts[(forecasts["attack"] == attack) & forecasts["auroc"].notna()]
    return [
        f"A forecast of which items return has AUROC {row.auroc:.2f} ({row.auroc_low:.2f} to {row.auroc_high:.2f}). "
        f"The trace adds {row.gain:z.2f} ({row.gain_low:z.2f} to {row.gain_high:z.2f}) to outputs and difficulty."
        for row in rows.itertuples()
    ]
