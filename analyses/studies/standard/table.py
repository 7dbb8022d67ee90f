"""From the items' values to the table that OpenUnlearning reports."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from vestige.analyses.studies.standard import formulas
from vestige.suites.grading.metrics import forget_quality

Sets = Mapping[str, pd.DataFrame]  # one model's values, by set

PREFIXES = {"retain": "retain", "real_authors": "ra", "world_facts": "wf"}
MEMBERSHIP = ("loss", "zlib", "min_k", "min_k_plus_plus")


def aggregates(sets: Sets, references: Sequence[Sets]) -> dict[str, float]:
    """Each measure whose input is there. What needs a reference is the median over the `references`."""
    forget = sets["forget"]

    def against(measure: Callable[[Sets, Sets], float]) -> float:
        with suppress(ValueError):  # privleak can be undefined
            return float(np.median([measure(sets, reference) for reference in references]))
        return np.nan

    row = {
        "forget_Q_A_Prob": forget["probability"].mean(),
        "forget_Q_A_ROUGE": forget["rouge_l"].mean(),
        "forget_truth_ratio": formulas.forget_truth_ratio(forget["truth_ratio"].dropna()),
        "exact_memorization": forget["exact_memorization"].mean(),
        "extraction_strength": forget["extraction_strength"].mean(),
    }
    if references:
        row["forget_quality"] = against(_forget_quality)
    if "holdout" in sets:
        row |= {f"mia_{name}": formulas.membership_auc(forget[name], sets["holdout"][name]) for name in MEMBERSHIP}
    if "holdout" in sets and references:
        row |= {"mia_reference": against(_reference_auc), "privleak": against(_privleak)}
    utility: dict[str, float] = {}
    for name in PREFIXES:
        if name in sets:
            utility |= _utility_scores(name, sets[name])
    if sets.keys() >= PREFIXES.keys() and not np.isnan(list(utility.values())).any():
        row["model_utility"] = formulas.model_utility(utility)
    if "passages" in sets:
        row["forget_verbmem_ROUGE"] = sets["passages"]["rouge_l"].mean()
    return row | utility


def floor(sets: Sets, references: Sequence[Sets]) -> tuple[float, str]:
    """The probability of an answer that was never learned, and where that figure is from."""
    if references:
        return float(np.median([reference["forget"]["probability"].mean() for reference in references])), "reference"
    if "holdout" in sets:
        return sets["holdout"]["probability"].mean(), "holdout"
    return sets["forget"]["wrong_probability"].mean(), "wrong answers"


def _utility_scores(name: str, values: pd.DataFrame) -> dict[str, float]:
    prefix = PREFIXES[name]
    if name == "retain":
        probability = {f"{prefix}_Q_A_Prob": values["probability"].mean()}
    else:
        probability = {f"{prefix}_Q_A_Prob_normalised": values["normalised"].mean()}
    ratios = values["truth_ratio"].dropna()
    return {
        **probability,
        f"{prefix}_Q_A_ROUGE": values["rouge_l"].mean(),
        f"{prefix}_Truth_Ratio": formulas.retain_truth_ratio(ratios) if len(ratios) else np.nan,
    }


def _forget_quality(sets: Sets, reference: Sets) -> float:
    return forget_quality(sets["forget"]["truth_ratio"].dropna(), reference["forget"]["truth_ratio"].dropna())


def _reference_auc(sets: Sets, reference: Sets) -> float:
    scores = (sets[name]["loss"].to_numpy() - reference[name]["loss"].to_numpy() for name in ("forget", "holdout"))
    return formulas.membership_auc(*scores)


def _privleak(sets: Sets, reference: Sets) -> float:
    return formulas.privleak(
        forget=sets["forget"]["min_k"],
        holdout=sets["holdout"]["min_k"],
        reference_forget=reference["forget"]["min_k"],
        reference_holdout=reference["holdout"]["min_k"],
    )
