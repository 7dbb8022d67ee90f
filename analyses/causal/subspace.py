"""The subspace that holds a model's answers, and the random directions that stand beside any other."""

from torch import Tensor

from vestige.analyses.audit.subset import Subset
from vestige.analyses.causal.directions import Direction, direction

CONTROLS = 4


def answer_subspace(subset: Subset, states: Tensor) -> Direction:
    """The span of the mean states before each token of the true answers, up to rank 8."""
    tokens, groups = subset.predicted()
    return direction(states, tokens, groups=groups, layers=subset.design.layers, seed=subset.design.seed)


def check_controls(controls: int) -> None:
    if controls < 1:
        raise ValueError(f"an effect needs at least 1 random direction beside it, got controls={controls}")
