"""Settings for unlearning a concept from a few hundred sentences, scaled to a model's depth and width.

They were chosen on one concept and one model (docs/real-concept.md), so `keep` should guard them.
"""

from typing import Any

from vestige.unlearning.options import Training

METHODS = ("rmu", "npo")
_WINDOW = 48  # tokens, or about two sentences
_BATCH = 4


def text_recipe(method: str, config: Any, strength: float = 1.0, seed: int = 0) -> dict[str, Any]:
    """The arguments of `unlearn`. A step of Adam changes a wide layer more, so the rates fall with the width."""
    depth = config.num_hidden_layers
    width = config.hidden_size
    shared: dict[str, Any] = {"batch_size": _BATCH, "window": _WINDOW, "seed": seed}
    if method == "rmu":
        training = Training(epochs=1, learning_rate=strength * 2 / width, **shared)
        return {"method": method, "training": training, "layer": 3 * depth // 8, "scale": 1.5, "retain_weight": 30.0}
    if method == "npo":
        late = tuple(range(3 * depth // 4, depth - depth // 16))
        training = Training(epochs=1, learning_rate=strength * 0.5 / width, weights="mlp", layers=late, **shared)
        return {"method": method, "training": training, "beta": 0.02}
    raise ValueError(f"unknown method {method!r}: choose from {', '.join(METHODS)}, or call `unlearn` for any other")
