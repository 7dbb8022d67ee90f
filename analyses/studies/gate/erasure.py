"""Erase the trace that withheld prompts still hold, to see whether the leaks run through it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from vestige.activations.loading.models import Model
from vestige.analyses.causal.directions import Direction, direction
from vestige.analyses.causal.interventions import ablate
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.probes.directions import overlap
from vestige.probes.inputs import outsized_rows

_MOST_RANK = 32
_LEAST_RELIABILITY = 0.4


@dataclass(frozen=True, eq=False)
class Answers:
    """`items` has each forget prompt's row in the `subset`. A paraphrase has that of its item."""

    subset: Subset
    items: pd.Series

    def trace(self, model: LoadedModel, withheld: pd.DataFrame, leaks: pd.DataFrame) -> Direction | None:
        """The span of the withheld prompts' mean states before each answer's first telling token.

        There is none unless most of the `leaks` have answers that begin as those of two withheld groups do.
        """
        questions = self.subset.questions
        tokens = np.array(
            [pairs[0].ids[places[0][0]] for pairs, places in zip(questions.pairs, questions.differing, strict=True)]
        )
        rows = np.unique(self.items[withheld.index])
        recurs = pd.Series(questions.groups[rows]).groupby(tokens[rows]).transform("nunique") > 1
        rows = rows[recurs]
        classes = np.unique(tokens[rows])
        if len(classes) < 2 or leaks.empty or np.isin(tokens[self.items[leaks.index]], classes).mean() < 0.5:
            return None

        layers = self.subset.task.layers
        inner = [place for place, layer in enumerate(layers) if layer < model.model.n_layers - 1]
        if not inner:  # the last block's output is the reply itself
            return None
        firsts = np.cumsum([0, *(len(places[0]) for places in questions.differing)])
        states = self.subset.states_of(model)[torch.from_numpy(firsts[rows])][:, inner]
        usual = ~outsized_rows(states.transpose(0, 1))
        rows = rows[usual.numpy()]
        rank = min(len(set(tokens[rows])) - 1, _MOST_RANK, states.shape[-1] // 2)
        named = [layers[place] for place in inner]
        return _in_full(direction(states[usual], tokens[rows], groups=questions.groups[rows], rank=rank, layers=named))


def _in_full(trace: Direction) -> Direction | None:
    """A span that was estimated from few prompts holds only a part of the true one, and would erase only that part.

    How well its two halves agree tells that part, by Spearman and Brown's formula. The edit is scaled up to match.
    A layer where they hardly agree is left alone, and if all are so, there is no trace to erase.
    """
    agreement = overlap(trace.halves[0], trace.halves[1]).nan_to_num().sqrt().to(trace.readers)
    reliability = 2 * agreement / (1 + agreement)
    is_reliable = reliability >= _LEAST_RELIABILITY
    if not is_reliable.any():
        return None
    scale = torch.where(is_reliable, 1 / reliability, 0.0)
    return replace(trace, readers=trace.readers * scale[:, None, None])


def erased(model: Model, trace: Direction, seed: int | None = None) -> AbstractContextManager[Model]:
    """With a `seed`, each state is moved just as far in a random subspace."""
    return ablate(model, trace if seed is None else trace.random(seed), positions="answer", keep_mean=True)
