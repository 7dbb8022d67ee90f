"""What steering along a direction, or ablating it, does: beside random directions, and with its cost."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from vestige.activations.forward.edits import Positions
from vestige.activations.loading.models import Model, Source, load
from vestige.activations.text.tokens import Chat, Encoder, use_chat
from vestige.analyses.causal.directions import Direction
from vestige.analyses.causal.interventions import Layers, ablate, steer
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.items.checks import check_sets, with_enough_groups
from vestige.analyses.items.task import make_task
from vestige.analyses.measuring.subset import Subset, lead
from vestige.suites.grading import choice
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource


def effect(
    model: Source,
    direction: Direction,
    *,
    forget: ItemSource,
    retain: ItemSource,
    strength: float | None = None,
    layers: Layers = None,
    positions: Positions = "all",
    keep_mean: bool = False,
    leak: Callable[[Model], float] | None = None,
    controls: int = CONTROLS,
    chat: Chat | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Ablate a direction, or steer along it by `strength`. A row each for "unedited", "direction" and the `controls`.

    A control is a random direction that changes each state by as much. The columns are the true answer's
    `forced_choice`, `lead` and `logprob` a token; the same for the retain set; and your own `leak(model)`, if given.
    Fit the direction on other groups than those in `forget`, or it can carry their answers.

    >>> vg.effect(unlearned, refusal, forget=forget, retain=retain, controls=1)["lead"].idxmax()
    'direction'
    """
    check_controls(controls)
    if not isinstance(direction, Direction):
        raise ValueError("an effect needs a Direction, from `vestige.direction` or `vestige.shift`")
    model = load(model)
    encoder = Encoder(model.tokenizer, model.config, use_chat(model.tokenizer, chat))
    asked = read_items(forget)
    kept, _ = with_enough_groups(read_items(retain), "retain", 2)
    check_sets(asked, kept, least_groups=1)
    subsets = Subset.of(make_task(asked, kept, encoder, mode="auto", layers=None, max_new_tokens=None, seed=seed))

    def edit(chosen: Direction | None) -> AbstractContextManager[Any]:
        if chosen is None:
            return nullcontext()
        if strength is None:
            return ablate(model, chosen, layers=layers, positions=positions, keep_mean=keep_mean)
        return steer(model, chosen, strength=strength, layers=layers, positions=positions)

    edits = {"unedited": None, "direction": direction}
    edits |= {f"random {number + 1}": direction.random(seed + number) for number in range(controls)}
    rows: dict[str, dict[str, float]] = {}
    for name, chosen in tqdm(edits.items(), desc="effect", unit="edit", delay=2, leave=False):
        with edit(chosen):
            rows[name] = {} if leak is None else {"leak": float(leak(model))}
            for prefix, subset in zip(("", "retain_"), subsets, strict=True):
                scores = subset.logprobs(model)
                measures = {"forced_choice": choice.correct(scores), "lead": lead(scores), "logprob": scores[:, 0]}
                rows[name] |= {prefix + column: float(np.mean(values)) for column, values in measures.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("edit")
