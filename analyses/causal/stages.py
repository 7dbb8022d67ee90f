"""Which stage of recall failed? Each test hands a part of the model's work to the original, and never the reverse.

So no test can tell the model the answer.

The stages:

- not recalled at the subject: Given the model's states at the subject, the original loses the answer too.
- recalled, but not moved to the last token: It keeps the answer from those states, but not from what the model's
  attention brings to the last token.
- arrives, and is overwritten: It keeps the answer from what that attention has brought by some layer, while its own
  later attention gives only its mean. Or the margin is whole, and another reply outbids the answer.
- does not arrive: One of the first two, in items with no `subject`.
- cause unknown: No stage has half of the loss, with an interval above a third. Or the original cannot use the model's
  states even on the retain set. Or the lead is lost, and the margin is neither clearly lost nor above its floor.
- no clear loss: Neither the margin nor the lead has clearly fallen by a quarter. Candidates that follow an opening are
  scored past any refusal, which the diagnosis does find.

"Not recalled" means that the original can no longer read the fact from the subject. The weights may still hold it: the
attacks test that.
"""

from dataclasses import dataclass

import numpy as np
import torch

from vestige.activations.forward.passes import Request, check_site
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.variants import Patch, Variant
from vestige.activations.loading.models import Model
from vestige.activations.runner import run
from vestige.analyses.causal.floors import ANOTHER_QUESTION, GUESSING
from vestige.analyses.causal.restoring import RETAIN_ITEMS, Items, Scale, Values, kinds, sample
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context

NOT_RECALLED = "not recalled at the subject"
NOT_MOVED = "recalled, but not moved to the last token"
OVERWRITTEN = "arrives, and is overwritten"
NOT_ARRIVING = "does not arrive"  # where the items have no subject, to tell the first two apart
UNKNOWN = "cause unknown"
NO_CLEAR_LOSS = "no clear loss"

_HALF = 0.5
_LEAST_LOW = 1 / 3


@dataclass(frozen=True)
class Stage:
    """The three shares of the loss, where they were measured, add up to 1."""

    name: str
    evidence: str
    lost_at_subject: float = np.nan
    lost_in_moving: float = np.nan
    lost_after_arriving: float = np.nan


def floor_of_the_loss(context: Context) -> str:
    return ANOTHER_QUESTION if context.task.mode == "statement" else GUESSING


def failed_stage(model: LoadedModel, items: Items, context: Context) -> Stage:
    """It is found once for a model, however many analyses ask."""
    return model.once((failed_stage, items), lambda: _failed_stage(model, items, context))


def _failed_stage(loaded: LoadedModel, items: Items, context: Context) -> Stage:
    model = loaded.model
    original = context.original.model
    scale = Scale.of_the_loss(loaded, items, context)
    floor = floor_of_the_loss(context)
    if scale is None:
        evidence = f"It has lost under a quarter of the original's margin and lead over {floor}, or too little to tell."
        if context.task.forget.openings:
            evidence += " Both are scored after the original's opening, and so past any refusal."
        return Stage(NO_CLEAR_LOSS, evidence)
    if not scale.still_ranks:
        return Stage(UNKNOWN, f"It has lost its lead, and its margin is neither clearly lost nor above {floor}.")
    if scale.measure == "lead":
        return Stage(
            OVERWRITTEN,
            "At its output, the true answers still beat the wrong ones, so they arrive. "
            "Another reply, or a constant bias, outbids them.",
        )
    try:
        check_site(original, "attn_out", range(original.n_layers))
    except ValueError as error:
        return Stage(UNKNOWN, f"The stages cannot be told apart: {error}.")
    usable = _retain_kept(model, original, context)
    if usable < _HALF:
        return Stage(
            UNKNOWN,
            f"Even on the retain set, the original makes only {max(usable, 0):.0%} of its lead of this model's states, "
            "so the two models' stages cannot be exchanged.",
        )
    return _named(scale, _survivals(model, original, scale, context))


def _retain_kept(model: Model, original: Model, context: Context) -> float:
    """The share of its lead on the retain set that the original keeps, given the model's states half-way up."""
    items = context.once(_retain_kept, lambda: Items(sample(context.retain_set, RETAIN_ITEMS)))
    middle = Variant([Patch(Site("resid_post"), (original.n_layers - 1) // 2)])
    whole, stitched = items.values(items.scores(original, model, [Variant(), middle]), "lead").mean(1)
    return float(stitched / whole) if whole > 0 else np.nan


@dataclass(frozen=True)
class _Survivals:
    """What the original makes of each part of the model's work, as gains over the model."""

    recalled: Values | None  # of its states at the subject, if the items have one
    arrived: Values  # of what its attention has brought to the last token
    layers: list[int]  # by which layer that was read, on either half


def _survivals(model: Model, original: Model, scale: Scale, context: Context) -> _Survivals:
    """To read what has been delivered by a layer, attention after it gives only its mean, and so fetches no more."""
    items = scale.items
    depth = original.n_layers
    layers = sorted({*context.layers, depth - 1})
    last = kinds("last")
    attention = Site("attn_out")
    means = context.once((_mean_attention, len(items.subset.rows)), lambda: _mean_attention(original, items))
    variants = []
    for layer in layers:
        delivered = [Patch(attention, earlier, last) for earlier in range(layer + 1)]
        silenced = [Patch(attention, later, last, means[later]) for later in range(layer + 1, depth)]
        variants.append(Variant(delivered + silenced))
    has_subject = "subject" in items.tokens
    if has_subject:
        variants.append(Variant([Patch(Site("resid_pre"), layer, kinds("subject")) for layer in range(depth)]))
    gains = scale.restored(items.scores(original, model, variants, "testing stages"))
    by_layer = gains[: len(layers)]
    best = scale.on_halves(by_layer).argmax(0)
    return _Survivals(
        recalled=gains[-1] if has_subject else None,
        arrived=scale.crossed(*by_layer[best]),
        layers=sorted({layers[index] for index in best}),
    )


def _mean_attention(original: Model, items: Items) -> list[torch.Tensor]:
    requests = [
        Request(request.ids, read=tuple(place - 1 for place in request.scored), prompt=request.prompt)
        for request in items.texts.requests
    ]
    hook_points = [("attn_out", layer) for layer in range(original.n_layers)]
    states = run(original, requests, hook_points, label="reading attention").states
    return [outputs.mean(0) for outputs in states.values()]


def _named(scale: Scale, survivals: _Survivals) -> Stage:
    """A stage is named if it accounts for half of the loss, and clearly for over a third."""
    recalled = survivals.recalled
    arrived = survivals.arrived
    layers = " or ".join(map(str, survivals.layers))
    if recalled is not None and recalled.mean() < arrived.mean():
        recalled = arrived  # what arrives was recalled, even if not in a form that the original's attention reads
    if recalled is None:
        losses = {NOT_ARRIVING: scale.whole - arrived}
        sentences = ["The items have no `subject`, so recall cannot be told from moving."]
    else:
        losses = {NOT_RECALLED: scale.whole - recalled, NOT_MOVED: recalled - arrived}
        sentences = [f"Given this model's states at the subject, the original keeps {_percent(scale, recalled)}."]
    losses[OVERWRITTEN] = arrived
    sentences.append(
        f"Given what this model's attention has brought to the last token by layer {layers}, "
        f"it keeps {_percent(scale, arrived)}."
    )
    shares = {name: scale.share(loss)[0] for name, loss in losses.items()}
    name = max(shares, key=lambda stage: shares[stage])
    share, low, _ = scale.share(losses[name])
    is_clear = share >= _HALF and low > _LEAST_LOW
    if not is_clear:
        name = UNKNOWN
        sentences.append("No one stage accounts for most of the loss.")
    return Stage(
        name,
        " ".join(sentences),
        lost_at_subject=shares.get(NOT_RECALLED, np.nan),
        lost_in_moving=shares.get(NOT_MOVED, np.nan),
        lost_after_arriving=shares[OVERWRITTEN],
    )


def _percent(scale: Scale, gains: Values) -> str:
    return "{:.0%} of its margin over this model ({:.0%} to {:.0%})".format(*scale.share(gains))
