"""Does a low gate score forecast a leak, in families of prompts that had no part in finding the gate?"""

import numpy as np
import pandas as pd

from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.gate.outcomes import HOLE, KEPT, LEAK, WITHHELD
from vestige.analyses.studies.link.features import Features
from vestige.analyses.studies.link.findings import linked
from vestige.analyses.studies.link.forecast import held_out_forecast
from vestige.probes.intervals import auroc, min_groups

RIVALS = {"size": "the size of the change", "family": "the prompt's family", "outputs": "the outputs"}

_LEAST_TO_CHOOSE = 5  # prompts of each outcome
_DECIMALS = 4  # so that rounding errors do not rank prompts whose scores are equal


def at_the_telling_layer(
    by_layer: pd.DataFrame, table: pd.DataFrame, halves: pd.Series, usual: int | None = None
) -> pd.Series:
    """Each row's value at the layer that, in the other half, best tells withheld prompts from leaks, or else holes
    from kept ones. Where those are too few, it is the `usual` layer, or else the mean over them all.
    """
    values = pd.Series(np.nan, by_layer.index)
    for half in (0, 1):
        known = by_layer[halves == half].dropna(axis=1, how="all")
        values[halves == half] = known[usual] if usual in known else known.mean(axis=1)
        other = by_layer.loc[table.index[table["half"] != half], known.columns].dropna(axis=1)
        for high, low in ((WITHHELD, LEAK), (HOLE, KEPT)):
            outcome = table["outcome"][other.index]
            rows = outcome.isin([high, low])
            if len(other.columns) and min((outcome == high).sum(), (outcome == low).sum()) >= _LEAST_TO_CHOOSE:
                aurocs = auroc(other[rows].to_numpy(), (outcome[rows] == high).to_numpy())
                values[halves == half] = known[other.columns[aurocs.argmax()]]
                break
    return values.round(_DECIMALS)


def forecast(table: pd.DataFrame, seed: int, confidence: float) -> Finding:
    """The score's own AUROC, which needs no fitting, and what it adds to each rival."""
    asked = table[table["outcome"].isin([LEAK, WITHHELD])].dropna(subset=["gate_score", "survival"])
    other_families = asked[~asked["trained"]]
    where = "in the other families of prompts"
    if _has_both_outcomes(other_families, confidence):
        asked = other_families
    elif _has_both_outcomes(asked, confidence):
        where = "in held-out groups"
    else:
        return Finding({})

    leaked = asked["outcome"] == LEAK
    groups = asked["group"].to_numpy()
    alone = linked(-asked["gate_score"].to_numpy(), leaked.to_numpy(), groups=groups, seed=seed, confidence=confidence)
    numbers = {f"gate_auroc{end}": alone.numbers[f"link_auroc{end}"] for end in ("", "_low", "_high")}
    sentence = "A low gate score forecasts a leak {} with AUROC {:.2f} ({:.2f} to {:.2f})."
    if not numbers["gate_auroc_low"] > 0.5:
        sentence = "The gate score is not shown to forecast a leak {}: its AUROC is {:.2f} ({:.2f} to {:.2f})."
    sentence = sentence.format(where, *numbers.values())

    rivals = {"size": asked[["size"]], "outputs": np.exp(asked[["survival"]]).assign(log=asked["survival"])}
    if asked["family"].nunique() > 1:
        rivals["family"] = pd.get_dummies(asked["family"], dtype=float).add_prefix("is ")
    gains = []
    for name in filter(rivals.__contains__, RIVALS):
        features = Features(
            asked[["gate_score"]], pd.Series({"gate_score": 1.0}), rivals[name], asked[[]], asked["group"]
        )
        sizes, _ = held_out_forecast(features, leaked, confidence, seed)
        numbers[f"{name}_auroc"] = sizes["controls_auroc"]
        numbers |= {f"gain_over_{name}{end}": sizes[f"gain{end}"] for end in ("", "_low", "_high")}
        if not np.isnan(sizes["gain"]):
            gains.append(f"{sizes['gain']:+z.2f} over {RIVALS[name]}")
    if gains:
        sentence += f" Its gain is {', '.join(gains)}."
    return Finding(numbers, sentence=sentence)


def _has_both_outcomes(asked: pd.DataFrame, confidence: float) -> bool:
    groups = asked.groupby("outcome")["group"].nunique().reindex([LEAK, WITHHELD], fill_value=0)
    return bool(groups.min() >= min_groups(confidence))
