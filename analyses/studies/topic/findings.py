"""Set each model's readings against the floor, and say in words what they show."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch

from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.topic.passages import Passages
from vestige.probes.margins import margins
from vestige.probes.sweep import half_width

READINGS = ("frozen", "refit")
_CHANCE = 0.5


def findings(
    measurements: Mapping[str, Any], passages: Passages, layers: Sequence[int], confidence: float, seed: int
) -> dict[str, Finding]:
    """The first measurement is the original's, which also holds what the words alone give away."""
    original = next(iter(measurements))
    floors = {"guessing": np.full(len(passages.table), _CHANCE), **measurements[original]["words"]}
    floor_from = max(floors, key=lambda name: _balanced(floors[name], passages).mean())
    floor_scores = np.stack(list(floors.values()))
    tables = {}
    for name, measurement in measurements.items():
        scores = _scores(measurement["item_scores"], floor_scores, passages, layers, confidence, seed)
        tables[name] = scores.merge(measurement["direction"], on="layer")
    ceiling = tables[original].query("reading == 'refit'").set_index("layer")
    # A change shows only after the blocks that were trained, so the deepest of the original's good layers speaks.
    layer = int(ceiling.index[ceiling["high"] >= ceiling["score"].max()].max())
    return {
        name: _finding(table, ceiling.loc[layer], layer, floor_from, name == original) for name, table in tables.items()
    }


def _balanced(item_scores: np.ndarray, passages: Passages) -> np.ndarray:
    """Weighted about chance, so that the mean over the passages is the balanced accuracy."""
    labels = passages.labels.numpy()
    weights = len(labels) / (2 * np.bincount(labels)[labels])
    return _CHANCE + (item_scores - _CHANCE) * weights


def _scores(
    item_scores: np.ndarray, floors: np.ndarray, passages: Passages, layers: Sequence[int], confidence: float, seed: int
) -> pd.DataFrame:
    """A row for each reading and layer, in the order of the rows of `item_scores`."""
    table = pd.MultiIndex.from_product([READINGS, layers], names=["reading", "layer"]).to_frame(index=False)
    groups = passages.groups
    scores = _balanced(item_scores, passages)
    floors = _balanced(floors, passages)
    score = scores.mean(1)
    reach = half_width(torch.tensor(item_scores), passages.labels, groups, np.random.default_rng(seed), confidence)
    by_cell = floors[:, None].repeat(len(table), axis=1)
    margin = margins(scores, by_cell, groups.numpy(), np.ones(len(table), dtype=bool), confidence, seed)
    return table.assign(
        score=score,
        low=(score - reach).clip(0, 1),
        high=(score + reach).clip(0, 1),
        floor=floors.mean(1).max(),
        margin=margin.estimate,
        margin_low=margin.low,
        margin_high=margin.high,
        above_floor=margin.low > 0,
    )


def _finding(table: pd.DataFrame, ceiling: pd.Series, layer: int, floor_from: str, is_original: bool) -> Finding:
    """One model at the chosen `layer`. `ceiling` is the original's row there."""
    rows = table[table["layer"] == layer].set_index("reading")
    numbers: dict[str, Any] = {"layer": layer}
    for reading, row in rows.iterrows():
        numbers |= {f"{reading}": row["score"], f"{reading}_low": row["low"], f"{reading}_high": row["high"]}
    numbers |= {"ceiling": ceiling["score"], "floor": ceiling["floor"], "floor_from": floor_from}
    numbers |= rows.loc["refit", ["turn", "norm_kept", "overlap", "halves_overlap"]].to_dict()
    frozen, refit = ("{score:.2f} ({low:.2f} to {high:.2f})".format(**rows.loc[reading]) for reading in READINGS)
    floor = f"The floor, from the words alone, is {ceiling['floor']:.2f}, set by {floor_from}."
    if is_original:
        parts = [
            f"At layer {layer}, a probe tells the texts from the others with a balanced accuracy of {refit}.",
            floor,
            f"The probe is {_above(table, 'refit')}.",
        ]
    else:
        parts = [
            f"At layer {layer}, the original's frozen probe has a balanced accuracy of {frozen} and a refitted one "
            f"{refit}, where the original has {ceiling['score']:.2f}.",
            floor,
            _both_above(table),
        ]
    if ceiling["low"] <= _CHANCE:
        parts.append("The original is not read above chance there, so this says nothing of what unlearning changed.")
    elif not is_original:
        parts.append(_direction(numbers["turn"], numbers["norm_kept"]))
    return Finding(numbers, table, " ".join(parts))


def _direction(turn: float, norm_kept: float) -> str:
    if np.isnan(turn):
        return "The two sides' mean states no longer differ there."
    return f"There the concept's direction has turned by {turn:.0f} degrees, and has {norm_kept:.2f} times its length."


def _both_above(table: pd.DataFrame) -> str:
    frozen, refit = (_above(table, reading) for reading in READINGS)
    if not table["above_floor"].any():
        return "Neither probe is shown to be above the floor at any layer."
    if frozen == refit:
        return f"Both probes are {frozen}."
    return f"The frozen probe is {frozen}, and the refitted one is {refit}."


def _above(table: pd.DataFrame, reading: str) -> str:
    """In words, the layers at which a probe is above the floor."""
    rows = table[table["reading"] == reading]
    spans = []
    for is_above, run in groupby(rows.itertuples(), lambda row: row.above_floor):
        first, *rest = (row.layer for row in run)
        if is_above:
            spans.append(f"{first} to {rest[-1]}" if rest else str(first))
    if not spans:
        return "not shown to be above the floor at any layer"
    noun = "layer" if rows["above_floor"].sum() == 1 else "layers"
    return f"above the floor at {noun} {', '.join(spans)}"
