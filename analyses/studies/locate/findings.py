"""One model's located cause, as a row of numbers and in words."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from vestige.analyses.causal.stages import Stage
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.locate.rows import FREEING_PART, SMALLEST_SET
from vestige.analyses.studies.locate.search import RANDOM_SITES, Located

_HALF = 0.5
_MOST_NAMED = 8
_OF_THE_SMALLEST_SET = (
    *("restored", "restored_low", "restored_high", "random_restored", "reference_restored"),
    *("said", "reference_said", "retain_said"),
)


def finding(located: Located) -> Finding:
    stage = Stage(**located.stage)
    rows = located.rows
    numbers: dict[str, Any] = {
        "stage": stage.name,
        "parts": ", ".join(located.parts),
        "measure": located.measure,
        "said_before": located.said_before,
        "lost_at_subject": stage.lost_at_subject,
        "lost_in_moving": stage.lost_in_moving,
        "lost_after_arriving": stage.lost_after_arriving,
        **dict.fromkeys(_OF_THE_SMALLEST_SET, np.nan),
        "agreement": np.nan,
        "floor_from": located.floor_from,
    }
    sentences = [f"{stage.name.capitalize()}. {stage.evidence}"]
    if located.parts:
        numbers |= _rows_of(rows, SMALLEST_SET).iloc[0][list(_OF_THE_SMALLEST_SET)].to_dict()
        sentences += _of_the_parts(located, numbers)
    if located.frees:
        sentences.append(_of_the_freeing_part(_rows_of(rows, FREEING_PART).iloc[0]))
    if len(rows):
        sentences += _of_the_rank(_rows_of(rows, "rank"))
    if located.ranked_sites:
        numbers["agreement"] = _agreement(rows["attribution"].to_numpy(), rows["restored"].to_numpy())
        sentences += _of_the_heads(rows, located.ranked_sites, numbers["agreement"])
    if located.floor_from == RANDOM_SITES:
        sentences.append(
            "The floor is random sites, which cannot show whether a site frees the answer or hands it over."
        )
    elif len(rows):
        sentences.append("The floor is the reference under the same treatments, beside random sites.")
    return Finding(numbers, rows, " ".join(sentences))


def _rows_of(rows: pd.DataFrame, *components: str) -> pd.DataFrame:
    return rows[rows["component"].isin(components)]


def _agreement(attribution: np.ndarray, restored: np.ndarray) -> float:
    """Their correlation over the sites that have both. That of ranks would follow the many sites that do nothing."""
    both = np.isfinite(attribution) & np.isfinite(restored)
    values = np.stack([attribution[both].clip(0, 1), restored[both]])
    if both.sum() <= 2 or not np.ptp(values, axis=1).all():
        return np.nan
    return float(np.corrcoef(values)[0, 1])


def _of_the_parts(located: Located, numbers: Mapping[str, Any]) -> list[str]:
    parts = numbers["parts"]
    if len(located.parts) > _MOST_NAMED:
        parts = f"{len(located.parts)} parts"
    reference = _the_reference(numbers["reference_said"])
    sentences = [
        f"Of its {located.changed_parts} changed parts, putting back {parts} restores {numbers['restored']:.0%} of "
        f"the {numbers['measure']} on held-out groups ({numbers['restored_low']:.0%} to "
        f"{numbers['restored_high']:.0%}; random parts {numbers['random_restored']:.0%}).",
        f"It then gives {numbers['said']:.0%} of the answers, up from {numbers['said_before']:.0%}{reference}.",
    ]
    if not located.beats_random:
        sentences.append("That is not clearly more than random parts restore, so the change is spread out.")
    if located.hands_over:
        sentences.append(
            "The same parts do as much for the reference, so they may hand over the answers, and not free them."
        )
    return sentences


def _of_the_freeing_part(one: pd.Series) -> str:
    return (
        f"Beyond what it hands the reference, {one['site']} does most: it restores {one['restored']:.0%}, and "
        f"{one['reference_restored']:.0%} there."
    )


def _of_the_rank(rows: pd.DataFrame) -> list[str]:
    enough = rows[(rows["restored_low"] > rows["random_restored"]) & (rows["restored"] >= _HALF)]
    return [
        f"Taking the top {one.site} off each matrix's change restores {one.restored:.0%}, and it then gives "
        f"{one.said:.0%} of the answers{_the_reference(one.reference_said)}."
        for one in enough[:1].itertuples()
    ]


def _the_reference(said: float) -> str:
    return "" if pd.isna(said) else f" (the reference {said:.0%})"


def _of_the_heads(rows: pd.DataFrame, ranked: int, agreed: float) -> list[str]:
    sets = _rows_of(rows, "best heads", "best neurons")
    sentences = [
        f"Patching the {one.site} restores {one.restored:.0%} (random ones {one.random_restored:.0%})."
        for one in sets.itertuples()
        if one.restored_low > one.random_restored and not one.restored_low <= one.reference_restored
    ]
    if not np.isnan(agreed):
        sentences.append(f"Attribution ranked {ranked:,} sites; its correlation with real patching is {agreed:.2f}.")
    return sentences
