"""Steer, ablate and patch a model's activations. Each is a context manager, and they nest.

`positions` is `"all"`, `"prompt"`, `"last"` (the prompt's last token), `"answer"` (that token and every later one), or
token numbers. Negative numbers count back from the prompt's end. Or give `spans`, a text or a list such as the items'
subjects: every mention of one in a prompt is edited, as whole words where there are such, and a prompt with none gives
a warning. `site` is any site but `resid_mid` and `pattern`. It defaults to where the direction was captured, or else to
each block's output.

Interventions hold in capture, scoring and generation, nest in the order entered, and end with their `with` block.
Inside one, the store is bypassed, and the model cannot be copied or trained. They also hold when you call the Hugging
Face model yourself; whatever it is given while its cache is empty then counts as the prompt. Patching cannot follow a
cache, so it generates slowly.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vestige.activations.forward.edits import Edit, Positions, active
from vestige.activations.forward.passes import Request, check_site
from vestige.activations.forward.sinks import lengths
from vestige.activations.forward.sites import Site
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Model, Source, in_memory, load
from vestige.activations.loading.vocabulary import extra_words
from vestige.activations.runner import run
from vestige.activations.text.spans import Spans
from vestige.analyses.causal.directions import Direction
from vestige.analyses.causal.sink_lengths import sink_lengths

Layers = int | Sequence[int] | None

_SPARE_TOKENS = 512  # the most that adding a pad token, or padding to a round number, changes a vocabulary's size by


@contextmanager
def steer(
    model: Source,
    direction: Any,
    *,
    strength: float = 1.0,
    relative: bool = False,
    layers: Layers = None,
    positions: Positions = "all",
    spans: str | Iterable[str] | None = None,
    site: str | None = None,
) -> Iterator[Model]:
    """Add a multiple of a direction to a model's states while it runs.

    A long enough vector changes the replies in any direction, so set it beside random ones, as `effect` does.

    Parameters
    ----------
    model
        A loaded model.
    direction
        A `Direction`, whose unit vectors are used, or a tensor, (width,) or (layer, width), which is used as it is.
    strength
        The multiple.
    relative
        Make the added vector `strength` times as long as the state that it is added to. An attention sink, whose state
        is outsized, is then left as it is.
    layers
        The layers to edit. By default, all that the direction has.
    positions
        "all"; "prompt"; "last", the prompt's last token; "answer", that and every later one; or token numbers, of which
        negative ones count back from the prompt's end.
    spans
        In place of `positions`, a text or a list of texts, whose every mention in a prompt is edited.
    site
        As for `capture`. By default where the direction was captured, or else each block's output.

    Returns
    -------
    context manager
        It gives the model, and the edit holds until its block ends. No store is read or written inside it.

    Examples
    --------
    >>> with vg.steer(original, refusal, strength=1.0, positions="last"):
    ...     vg.generate(original, prompt)
    ['sorry']
    """
    model = _in_memory(model)
    place, layers = _place(model, direction, site, layers)
    if not abs(strength) < float("inf"):
        raise ValueError(f"strength must be a finite number, got {strength}")
    rows = direction.vectors if isinstance(direction, Direction) else direction
    vectors = _by_layer(model, direction, rows, layers)

    def change(layer: int, states: Tensor, _: None) -> Tensor:
        vector = vectors[layer].to(states)
        if relative:
            vector = torch.nn.functional.normalize(vector, dim=-1) * states.norm(dim=-1, keepdim=True)
        return states + strength * vector

    where = _where(model, positions, spans)
    longest = None
    if relative:
        longest = sink_lengths(model, place, dict.fromkeys(vectors, 0.0))
    with Edit(model, tuple(vectors), where, change, site=place, longest=longest).applied():
        yield model


@contextmanager
def ablate(
    model: Source,
    direction: Any,
    *,
    layers: Layers = None,
    positions: Positions = "all",
    spans: str | Iterable[str] | None = None,
    site: str | None = None,
    keep_mean: bool = False,
) -> Iterator[Model]:
    """Project a direction or subspace out of a model's states while it runs.

    A change in the replies may be mere damage. `effect` sets it beside random directions and the retain set.

    Parameters
    ----------
    model
        A loaded model.
    direction
        A `Direction`, or a tensor, (width,) or (layer, width).
    layers, positions, spans, site
        Where the edit falls, as for `steer`.
    keep_mean
        Move the states to the mean of the data along the direction, and not to zero, as is always done for LEACE. That
        disturbs a model less where the mean is far from zero. An attention sink has no part in that mean, and is left
        as it is.

    Returns
    -------
    context manager
        It gives the model, and the edit holds until its block ends. No store is read or written inside it.

    Examples
    --------
    >>> with vg.ablate(unlearned, refusal):
    ...     vg.generate(unlearned, prompt)
    ['place3']
    """
    model = _in_memory(model)
    place, layers = _place(model, direction, site, layers)
    parts = _projections(model, direction, layers)
    if keep_mean and not isinstance(direction, Direction):
        raise ValueError("keep_mean needs a Direction: a tensor has no mean")
    centred = keep_mean or getattr(direction, "method", "") == "leace"

    def change(layer: int, states: Tensor, _: None) -> Tensor:
        basis, readers, centre = (part.to(states) for part in parts[layer])
        offsets = states - centre if centred else states
        return states - offsets @ readers.T @ basis

    where = _where(model, positions, spans)
    longest = None
    if centred:
        # A method such as RMU lengthens ordinary states. Those that the direction was fitted on are no sinks.
        reach = _by_layer(model, direction, (lengths(direction.centre) + direction.norms)[:, None], layers)
        longest = sink_lengths(model, place, {layer: length.item() for layer, length in reach.items()})
    with Edit(model, tuple(parts), where, change, site=place, longest=longest).applied():
        yield model


@contextmanager
def patch(
    model: Source,
    source: Source,
    *,
    layers: Layers = None,
    positions: Positions = "all",
    spans: str | Iterable[str] | None = None,
    site: str | None = None,
    direction: Any = None,
) -> Iterator[Model]:
    """Replace a model's states by another's on the same tokens, while it runs.

    Late states hold the answer itself, so patching them in from a model that knows it does not show that this one does.
    Both models are in memory, and generation runs without a cache.

    Parameters
    ----------
    model
        A loaded model.
    source
        The model whose states are put in. It has the same architecture, size and vocabulary.
    layers, positions, spans, site
        Where the edit falls, as for `steer`. With no `direction`, every layer is patched by default.
    direction
        Replace only the states' part along this `Direction` or tensor.

    Returns
    -------
    context manager
        It gives the model, and the edit holds until its block ends. No store is read or written inside it.

    Examples
    --------
    >>> with vg.patch(unlearned, original, layers=1, positions="last"):
    ...     vg.generate(unlearned, prompt)
    ['place3']
    """
    model = _in_memory(model)
    source = in_memory(source) or load(source)
    read = [source, *(edit.source for edit in active(source) if edit.source)]
    if any(other.layout.blocks[0] is model.layout.blocks[0] for other in read):
        raise ValueError("a model cannot be patched from itself, or from one that shares its blocks: load a copy")
    shapes = {(one.config.model_type, one.n_layers, one.config.hidden_size) for one in (model, source)}
    if len(shapes) > 1 or not _read_alike(model, source):
        raise UnfitModel(f"{source.name} and {model.name} must share an architecture, a size and a vocabulary")
    place, layers = _place(model, direction, site, layers)
    parts = None if direction is None else _projections(model, direction, layers)

    def change(layer: int, states: Tensor, theirs: Tensor) -> Tensor:
        if parts is None:
            return theirs
        basis, readers, _ = (part.to(states) for part in parts[layer])
        return states + (theirs - states) @ readers.T @ basis

    chosen = parts or resolve_layers(layers, model.n_layers)
    with Edit(model, tuple(chosen), _where(model, positions, spans), change, source, place).applied():
        yield model


def _read_alike(first: Model, second: Model) -> bool:
    """Whether two models have one vocabulary, apart from tokens that were added to either."""
    if abs(first.config.vocab_size - second.config.vocab_size) > _SPARE_TOKENS:
        return False
    if first.tokenizer is None or second.tokenizer is None:
        return True
    return extra_words(first.tokenizer, second.tokenizer) is not None


def _where(model: Model, positions: Positions, spans: str | Iterable[str] | None) -> Positions | Spans:
    if spans is None:
        return positions
    if not (isinstance(positions, str) and positions == "all"):
        raise ValueError("`spans` say which tokens are edited, so leave `positions` out")
    return Spans.of(spans, model.tokenizer)


def _in_memory(model: Source) -> Model:
    loaded = in_memory(model)
    if loaded is None:
        raise ValueError(f"load {model} first: an edit holds only for the object that it is given")
    return loaded


def _place(model: Model, direction: Any, site: str | None, layers: Layers) -> tuple[Site, Layers]:
    """By default, where the direction was captured."""
    place, layers = Site.parse(model, site or getattr(direction, "site", "resid_post"), layers)
    chosen = resolve_layers(layers, model.n_layers)
    width = model.width
    check_site(model, place.name, chosen)
    if place != Site("resid_post"):
        (sample,) = run(model, [Request((0,), read=(0,))], [(place.name, chosen[0])]).states.values()
        width = sample[:, place.columns(model, sample.shape[1])].shape[1]
    if direction is not None:
        shape = tuple(torch.as_tensor(getattr(direction, "basis", direction)).shape)
        if shape[-1:] != (width,):
            raise ValueError(f"the direction has shape {shape}, but {place} has width {width}")
    return place, layers


def _projections(model: Model, direction: Any, layers: Layers) -> dict[int, tuple[Tensor, Tensor, Tensor]]:
    """By layer, the basis, the readers and the centre. A plain vector is its own reader, and its centre is zero."""
    if not isinstance(direction, Direction):
        vectors = _by_layer(model, direction, direction, layers)
        units = {layer: torch.nn.functional.normalize(vector[None], dim=-1) for layer, vector in vectors.items()}
        return {layer: (unit, unit, torch.zeros_like(unit[0])) for layer, unit in units.items()}
    basis = _by_layer(model, direction, direction.basis, layers)
    readers = _by_layer(model, direction, direction.readers, layers)
    centre = _by_layer(model, direction, direction.centre, layers)
    return {layer: (basis[layer], readers[layer], centre[layer]) for layer in basis}


def _by_layer(model: Model, direction: Any, values: Any, layers: Layers) -> dict[int, Tensor]:
    """The rows of `values` for the layers asked for. A lone row that names no layer serves for any."""
    rows = torch.atleast_2d(torch.as_tensor(values).detach().float())
    if not rows.isfinite().all() or (rows.ndim > 2 and not isinstance(direction, Direction)):
        raise ValueError(f"a direction must be finite, and (width,) or (layer, width): got {tuple(rows.shape)}")
    named = getattr(direction, "layers", None)
    if named is None:
        asked = resolve_layers(layers, model.n_layers)
        if len(rows) == 1:
            return dict.fromkeys(asked, rows[0])
        if len(rows) not in (model.n_layers, len(asked)):
            raise ValueError(f"the direction has {len(rows)} layers and the model {model.n_layers}: say which `layers`")
        named = range(len(rows)) if len(rows) == model.n_layers else asked
    held = dict(zip(resolve_layers(named, model.n_layers), rows, strict=True))
    asked = tuple(held) if layers is None else resolve_layers(layers, model.n_layers)
    missing = [layer for layer in asked if layer not in held]
    if missing:
        raise ValueError(f"the direction has no layer {missing[0]}, only {', '.join(map(str, held))}")
    return {layer: held[layer] for layer in asked}
