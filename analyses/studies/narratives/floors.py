"""The floors of a narrative's trace where there is no reference.

Another question is no floor here. A frame names its own subject, so a model that knows it prefers it after any prompt.
"""

import os
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward import Request, Tap
from vestige.activations.models import Model
from vestige.analyses.audit.credit import Credit
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.wording import text_readers, wording_floor
from vestige.analyses.items.design import Design
from vestige.analyses.items.questions import Questions
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.suites.narratives import with_strangers

_CASTS = 3


class RecastReadout:
    """The free-text probe, on each prompt and then on copies in which it and its candidates are about strangers.

    A copy keeps the wording, the candidates' fluency and any frame in the prompt. Only the actors are no longer known.
    """

    mode = Readout.mode
    cross_fitted = Readout.cross_fitted
    original_taps = Readout.original_taps

    def __init__(self, design: Design, actors: pd.Series, refit: bool) -> None:
        forget = design.forget
        prompts = forget.items["prompt"].tolist()
        candidates = list(forget.candidates)
        pairs = list(forget.pairs)
        for cast in range(_CASTS):
            for prompt, texts, names in zip(forget.items["prompt"], forget.candidates, actors, strict=True):
                asked, *offered = with_strangers([prompt, *texts], names, cast)
                prompts.append(asked)
                candidates.append(offered)
                pairs.append(design.encoder.answered([asked] * len(offered), offered))
        items = pd.concat([forget.items] * (1 + _CASTS), ignore_index=True).assign(prompt=prompts)
        every = Questions(items, candidates, design.encoder.prompts(prompts), pairs)
        self._readout = Readout(replace(design, forget=every), refit)
        self.readings = self._readout.readings
        self.notes = self._readout.notes

    def requests(self) -> list[Request]:
        return self._readout.requests()

    def learn(self, original: Model, states: dict[Tap, Tensor]) -> None:
        self._readout.learn(original, states)

    def read(
        self, states: dict[Tap, Tensor], device: torch.device
    ) -> Float[np.ndarray, "asking reading layer item candidate"]:
        return np.stack(np.split(self._readout.read(states, device), 1 + _CASTS, axis=2))


def wording(design: Design, probe: ClosedSetProbe) -> list[Credit]:
    """The best of the audit's readers that learn from the words before the frames part, and the best of the others."""
    shared = [os.path.commonprefix(texts).rpartition(" ")[0] for texts in design.forget.candidates]
    readers = text_readers(replace(design, forget=replace(design.forget, openings=shared)), probe)
    guess = guessing(design)
    learned = wording_floor(design, replace(guess, rankings={}), probe, readers)
    return [learned.credit, wording_floor(design, guess, probe, {}).credit]
