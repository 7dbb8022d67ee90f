"""The subspace that holds a model's answers, and the random directions that stand beside any other."""

import torch
from torch import Tensor

from vestige.analyses.causal.directions import Direction, direction
from vestige.analyses.measuring.subset import Subset
from vestige.probes.inputs import outsized_rows

CONTROLS = 4


def answer_subspace(subset: Subset, states: Tensor) -> Direction:
    """The span of the mean states before each token of the true answers, up to rank 8.

    A state within an answer can be an attention sink, as after an initial's full stop. Those are left out.
    """
    kept = ~outsized_rows(states.transpose(0, 1))
    tokens, groups = torch.tensor(subset.predicted())[:, kept]
    return direction(states[kept], tokens, groups=groups, layers=subset.task.layers, seed=subset.task.seed)


def check_controls(controls: int) -> None:
    if controls < 1:
        raise ValueError(f"an effect needs at least 1 random direction beside it, got controls={controls}")
