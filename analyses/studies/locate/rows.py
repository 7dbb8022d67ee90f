"""A row of the breakdown."""

from typing import Any

import numpy as np

from vestige.analyses.causal.restoring import Scale, Values

Row = dict[str, Any]

KEY = ["view", "component", "site"]
COLUMNS = [
    *("view", "layer", "component", "site", "restored", "restored_low", "restored_high"),
    *("random_restored", "attribution", "said", "retain_said"),
]


def row(
    scale: Scale,
    gains: Values,
    view: str,
    component: str,
    site: Any,
    layer: float = np.nan,
    scored: np.ndarray | None = None,
    **more: float,
) -> Row:
    shares = dict(zip(("restored", "restored_low", "restored_high"), scale.share(gains, scored), strict=True))
    return {"view": view, "layer": layer, "component": component, "site": str(site), **shares, **more}
