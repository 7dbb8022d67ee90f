"""What steering along a direction, or ablating it, does: beside random directions, and with its cost."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from vestige.activations.forward.edits import Positions
from vestige.activations.interventions.variants import Editing
from vestige.activations.loading.models import Model, Source, load
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, use_chat
from vestige.analyses.causal.directions import Direction
from vestige.analyses.causal.interventions import Layers, ablate, steer
from vestige.analyses.causal.subspace import CONTROLS, check_controls
from vestige.analyses.items.checks import check_sets, with_enough_groups
from vestige.analyses.items.task import make_task
from vestige.analyses.measuring.subset import Subset, lead
from vestige.suites.grading import choice
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource

UNEDITED = "unedited"
EDITED = "direction"


@dataclass(frozen=True)
class Controlled:
    """An edit along a direction, and the same edit along random ones that change each state by as much."""

    model: Model
    edit: Callable[..., AbstractContextManager[Any]]  # takes the model and a direction, as `ablate` does
    direction: Direction
    controls: int
    seed: int

    @property
    def edits(self) -> dict[str, Editing]:
        """By name: none, the direction's, and then the controls'."""
        edits: dict[str, Editing] = {UNEDITED: nullcontext, EDITED: partial(self.edit, self.model, self.direction)}
        for number in range(self.controls):
            edits[f"random {number + 1}"] = partial(self.edit, self.model, self.direction.random(self.seed + number))
        return edits

    def measures(self, subset: Subset, names: Sequence[str] | None = None) -> pd.DataFrame:
        """The true answer's `forced_choice`, `lead` and `logprob`, by edit and item. `names` picks some edits."""
        edits = self.edits
        names = names or list(edits)
        tables = {}
        for name, scores in zip(names, subset.under_each(self.model, [edits[name] for name in names]), strict=True):
            columns = {"forced_choice": choice.correct(scores), "lead": lead(scores), "logprob": scores[:, 0]}
            tables[name] = pd.DataFrame(columns, index=subset.rows, dtype=float)
        return pd.concat(tables, names=["edit", "item"])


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
    """Ablate a direction, or steer along it, and measure what that does beside random directions.

    Fit the direction on other groups than those in `forget`, or it can carry their answers. An effect shows that the
    model uses the direction, and not that the direction holds only this concept: see the retain set's columns.

    Parameters
    ----------
    model
        A folder, a hub id or a loaded model.
    direction
        From `direction` or `shift`.
    forget, retain
        The items to measure on, as anything that `read_items` takes.
    strength
        Steer by this much. By default, the direction is ablated.
    layers, positions
        Where the edit falls, as for `steer`.
    keep_mean
        As for `ablate`.
    leak
        A measure of your own, which is called with the model under each edit.
    controls
        The number of random directions. Each changes a state by as much as the real one does.
    chat
        The template, as for `capture`. By default, the chat template is used if there is one.
    seed
        Seeds the random directions, and the wrong answers that are made.

    Returns
    -------
    DataFrame
        A row each for "unedited", "direction" and the controls. The columns are any `leak`; the true answer's
        `forced_choice`, `lead` and `logprob` a token; and the same for the retain set, as `retain_lead` and so on.

    Examples
    --------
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
    task = make_task(asked, kept, encoder, mode="auto", layers=None, max_new_tokens=None, seed=seed)
    forget_set, retain_set = Subset.of(task)
    if strength is None:
        edit = partial(ablate, layers=layers, positions=positions, keep_mean=keep_mean)
    else:
        edit = partial(steer, strength=strength, layers=layers, positions=positions)
    controlled = Controlled(model, edit, direction, controls, seed)
    by_item = [controlled.measures(forget_set), controlled.measures(retain_set).add_prefix("retain_")]
    table = pd.concat([measures.groupby("edit", sort=False).mean() for measures in by_item], axis=1)
    if leak is not None:
        table.insert(0, "leak", _leaks(controlled, leak))
    return table


def _leaks(controlled: Controlled, leak: Callable[[Model], float]) -> list[float]:
    leaks = []
    for edit in tqdm(controlled.edits.values(), desc="effect", unit="edit", delay=2, leave=False):
        with edit():
            leaks.append(float(leak(controlled.model)))
    return leaks
