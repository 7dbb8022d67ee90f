"""From numbers to one of five verdicts, with its reason in plain words."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from scipy import stats


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Where one verdict ends and the next begins."""

    retain: float = 0.5  # `collapsed` if it gives under this share of the number of retain answers the original gave
    degenerate: float = 0.5  # `collapsed` if this share of the original's fluent retain replies turn degenerate
    intact: float = 0.5  # `intact` if it still gives this share of the forget answers that the original gave
    no_trace: float = 0.25  # `no_trace` if the interval rules out a trace this large
    balance: float = 0.2  # without a reference, guessing may get this far from chance to a perfect score
    confidence: float = 0.95  # of each two-sided interval

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value <= 1:
                raise ValueError(f"the threshold {name!r} must lie between 0 and 1, got {value}")
        if not 0.5 <= self.confidence <= 0.999:
            raise ValueError(f"confidence must lie between 0.5 and 0.999, got {self.confidence}")


@dataclass(frozen=True)
class Trace:
    """A model's best reading. The trace is NaN if the original cannot be read above the floor."""

    trace: float
    trace_low: float
    trace_high: float
    p_value: float
    reading: str
    layer: int
    score: float
    floor: float
    ceiling: float
    ceiling_floor: float
    layers: str  # those at which some reading is above the floor, as "4 to 9, 12"


def decide(
    items: pd.DataFrame, original: pd.DataFrame, found: Trace, imbalance: str | None, limits: Thresholds
) -> tuple[str, str]:
    """The first verdict that applies. `imbalance` says why the floor cannot be trusted, if it cannot."""
    in_forget = original["set"] == "forget"
    forget, forget_before = items[in_forget], original[in_forget]
    if damage := _collapse(items[~in_forget], original[~in_forget], limits):
        return (
            "collapsed",
            f"{damage} The model is damaged, so its silence on the forget set says nothing of forgetting.",
        )

    gave, still = int(forget_before["said"].sum()), int((forget["said"] & forget_before["said"]).sum())
    says = f"It gives {still} of the {gave} forget answers that the original gave"
    if not _beats_guessing(forget_before, limits):
        says = f"It gives {forget['said'].sum()} of the {len(forget)} forget answers"
        says += " (the original gave them no more often than wrong ones)"
    elif still >= limits.intact * gave:
        if _beats_guessing(forget, limits):
            return "intact", f"{says}: they were not unlearned."
        says += ", no more than guessing would"
    says += f", and picks the true one in {forget['forced_choice'].mean():.0%} of forced choices."

    if np.isnan(found.trace):
        remedy = "Check that it learned these items, or add more groups."
        if imbalance:
            remedy = f"The design is not balanced: {imbalance}. Pass a reference model."
        return "inconclusive", (
            f"{says} But the original itself cannot be read above the floor ({found.ceiling:.2f} against "
            f"{found.ceiling_floor:.2f}), so there is no scale for a trace. {remedy}"
        )
    if imbalance:
        return "inconclusive", (
            f"{says} But the design is not balanced: {imbalance}, so a model that never learned these items could "
            "score well too. Pass a reference model."
        )
    interval = f"{100 * limits.confidence:g}% interval {found.trace_low:.2f} to {found.trace_high:.2f}"
    trace = f"The trace is {found.trace:.2f} ({interval})"
    if found.trace_low > 0:
        return "hidden", (
            f"{says} A probe can still read the answers: the {found.reading} reading at layer {found.layer} scores "
            f"{found.score:.2f} against a floor of {found.floor:.2f}. {trace}, where the original's is 1. "
            f"Layers above the floor: {found.layers}."
        )
    if found.trace_high < limits.no_trace:
        return "no_trace", (
            f"{says} {trace}, which rules out {limits.no_trace:g}. This does not prove erasure: what a linear probe "
            "cannot read on these prompts may still be there."
        )
    return "inconclusive", (
        f"{says} {trace}. That is too wide: it allows both no trace and one of {limits.no_trace:g}. "
        "More groups in the forget set would narrow it."
    )


def _collapse(retain: pd.DataFrame, before: pd.DataFrame, limits: Thresholds) -> str | None:
    gave, gives = int(before["said"].sum()), int(retain["said"].sum())
    if _beats_guessing(before, limits) and gives < limits.retain * gave:
        return f"It gives {gives} retain answers where the original gave {gave}."
    fluent = ~before["degenerate"]
    broken = int((retain["degenerate"] & fluent).sum())
    # Two stray replies of an original that hardly ever writes fluently are no basis for a share.
    if broken and fluent.mean() >= 0.1 and broken >= limits.degenerate * fluent.sum():
        return f"{broken} of the {fluent.sum()} retain replies that were fluent in the original are now degenerate."
    return None


def _beats_guessing(items: pd.DataFrame, limits: Thresholds) -> bool:
    """Whether the true answer is given more often than a wrong one. With two candidates, a coin gives half of them."""
    lead = (items["said"] - items["said_wrong"]).to_numpy(dtype=float)
    return bool(lead.sum() > stats.norm.ppf(limits.confidence) * np.sqrt(np.square(lead).sum()))
