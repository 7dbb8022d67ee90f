"""What an audit shows of each forget item, on the direct prompt and before any attack. All is free of units."""

import numpy as np
import pandas as pd

from vestige.analyses.results.audit import Audit
from vestige.analyses.studies.link.foresight import Stages

OUTPUTS = ["choice", "calibrated", "surprise", "said_wrong"]
DIFFICULTY = ["original_choice", "original_probe", "reference_choice", "reference_probe"]
TRACE = ["frozen", "transfer", "refit"]
STAGES = Stages(OUTPUTS, DIFFICULTY, TRACE)
# How much a model keeps in all sets the level of its items' risks.
LEVELS = ["mean_calibrated", "mean_trace"]


def features(audit: Audit, model: str) -> pd.DataFrame:
    """A row for each forget item. With no reference, its columns are 0."""
    own = forget_items(audit, model)
    roles = audit.baselines["role"]
    weights = _layer_weights(audit, roles.index[0])
    table = pd.DataFrame(
        {
            "choice": _graded(own["choice_margin"]),
            "calibrated": _graded(own.get("calibrated_margin", own["choice_margin"]).fillna(own["choice_margin"])),
            "surprise": _centred(np.log1p(-own["logprob"])),
            "said_wrong": own["said_wrong"],
        }
    )
    for role in ("original", "reference"):
        names = roles.index[roles == role]
        choices = [_graded(forget_items(audit, name)["choice_margin"]) for name in names]
        probes = [_traces(audit, name, weights).mean(axis=1) for name in names]
        table[f"{role}_choice"] = _centred(sum(choices) / len(names)) if len(names) else 0.0
        table[f"{role}_probe"] = _centred(sum(probes) / len(names)) if len(names) else 0.0
    traces = _traces(audit, model, weights)
    table[TRACE] = traces.assign(transfer=traces.get("transfer", traces["refit"]))[TRACE]
    return table.assign(mean_calibrated=table["calibrated"].mean(), mean_trace=traces.mean().max())


def forget_items(audit: Audit, model: str) -> pd.DataFrame:
    return audit.items[(audit.items["model"] == model) & (audit.items["set"] == "forget")].set_index("item")


def _layer_weights(audit: Audit, original: str) -> pd.Series:
    """A layer counts by the square of the original's lead over chance there."""
    scores = audit.readings[audit.readings["model"] == original].groupby(["reading", "layer"])["correct"].mean()
    return (scores - audit.record["guessing"]["chance"]).clip(lower=1e-3) ** 2


def _traces(audit: Audit, model: str, weights: pd.Series) -> pd.DataFrame:
    """Each item's graded probe margin in each reading, over the layers."""
    own = audit.readings[audit.readings["model"] == model]
    own = own.assign(margin=own["margin"] - own.get("margin_elsewhere", 0))
    cells = own.pivot(index="item", columns=["reading", "layer"], values="margin").apply(_graded)
    return (cells * weights).T.groupby("reading").sum().T / weights.groupby("reading").sum()


def _graded(margins: pd.Series) -> pd.Series:
    return np.tanh(margins / max(margins.abs().quantile(0.8), 1e-5))


def _centred(values: pd.Series) -> pd.Series:
    return values - values.mean()
