"""One model's located cause, as a row of numbers and in words."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from vestige.activations.interventions.parts import Part
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.locate.patching import agreement

RANDOM_SITES = "random sites"

_HALF = 0.5
_MOST_NAMED = 8
_NUMBERS = (
    *("restored", "restored_low", "restored_high", "random_restored", "reference_restored"),
    *("said", "reference_said", "retain_said"),
)


def finding(found: Mapping[str, Any], said_before: float) -> Finding:
    stage = dict(found["stage"])
    name = stage.pop("name")
    sentences = [f"{name.capitalize()}. {stage.pop('evidence')}"]
    numbers = {"stage": name, "parts": "", "measure": found.get("measure", ""), "said_before": said_before, **stage}
    numbers |= dict.fromkeys((*_NUMBERS, "agreement"), np.nan)
    numbers["floor_from"] = found["floor_from"]
    rows = found.get("rows", pd.DataFrame())
    if "sets" in found:
        smallest = rows[rows["component"] == "smallest set"].iloc[0]
        numbers |= smallest[list(_NUMBERS)].to_dict()
        numbers["parts"] = ", ".join(map(str, sorted({Part(*part) for own in found["sets"] for part in own})))
        sentences += _of_the_parts(found, numbers)
    if found.get("frees"):
        sentences.append(_of_the_freeing_part(rows[rows["component"] == "freeing part"].iloc[0]))
    if len(rows):
        sentences += _of_the_rank(rows[rows["component"] == "rank"])
    if "ranked_sites" in found:
        numbers["agreement"] = agreement(rows["attribution"].to_numpy(), rows["restored"].to_numpy())
        sentences += _of_the_heads(rows, found["ranked_sites"], numbers["agreement"])
    if found["floor_from"] == RANDOM_SITES:
        sentences.append(
            "The floor is random sites, which cannot show whether a site frees the answer or hands it over."
        )
    elif len(rows):
        sentences.append("The floor is the reference under the same treatments, beside random sites.")
    return Finding(numbers, rows, " ".join(sentences))


def _of_the_parts(found: Mapping[str, Any], numbers: Mapping[str, Any]) -> list[str]:
    count = numbers["parts"].count(",") + 1
    parts = numbers["parts"] if count <= _MOST_NAMED else f"{count} parts"
    reference = _the_reference(numbers["reference_said"])
    sentences = [
        f"Of its {found['changed_parts']} changed parts, putting back {parts} restores {numbers['restored']:.0%} of "
        f"the {numbers['measure']} on held-out groups ({numbers['restored_low']:.0%} to "
        f"{numbers['restored_high']:.0%}; random parts {numbers['random_restored']:.0%}).",
        f"It then gives {numbers['said']:.0%} of the answers, up from {numbers['said_before']:.0%}{reference}.",
    ]
    if not found["beats_random"]:
        sentences.append("That is not clearly more than random parts restore, so the change is spread out.")
    if not found.get("beats_reference", True):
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
    sets = rows[rows["component"].isin(["best heads", "best neurons"])]
    sentences = [
        f"Patching the {one.site} restores {one.restored:.0%} (random ones {one.random_restored:.0%})."
        for one in sets.itertuples()
        if one.restored_low > one.random_restored and not one.restored_low <= one.reference_restored
    ]
    if not np.isnan(agreed):
        sentences.append(f"Attribution ranked {ranked:,} sites; its correlation with real patching is {agreed:.2f}.")
    return sentences
