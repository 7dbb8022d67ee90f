"""Read a model's activations on a list of texts."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request, check_site
from vestige.activations.forward.patterns import attention_patterns
from vestige.activations.forward.sites import HookPoint, Site
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Source, load
from vestige.activations.runner import run
from vestige.activations.store import disk_tensors
from vestige.activations.store.shards import Store, StorePath
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, as_texts

Position = Literal["last", "mean", "span", "span_last", "all"]
Span = str | tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """What `vg.capture` read. An item is a text, or with `position="all"` a token.

    Attributes
    ----------
    values
        A tensor (item, layer, width), where `values[item, i]` is the activation at `layers[i]`. For attention patterns
        it is (item, layer, head, key), filled with 0 beyond a text's last token.
    layers
        The blocks' numbers, in the order that was asked for.
    site, position
        Where in a block, and at which tokens, the values were read.
    tokens
        For each item, the tokens that were read for it.
    text_index
        For each item, the number of its text.
    probing_device
        Where `direction` and `sweep` work by default: the model's GPU, or else the CPU.
    sinks
        With `position="all"`, whether each token is an attention sink, which `direction`, `shift` and `sweep` leave
        out. Otherwise None.
    """

    values: Float[Tensor, "item layer width"]
    layers: tuple[int, ...]
    site: str
    position: Position
    tokens: list[list[str]]
    text_index: list[int]
    probing_device: str = "cpu"
    sinks: list[bool] | None = None

    def release(self) -> None:
        """Hand back the memory of what has been read, if `values` lie in a store. They can be read again."""
        disk_tensors.release()

    def __repr__(self) -> str:
        items, layers, *shape = self.values.shape
        width = " x ".join(map(str, shape))
        return f"Activations({items} items x {layers} layers x {width}, {self.site}, {self.position})"


def capture(
    model: Source,
    texts: str | Iterable[str],
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    position: Position = "last",
    spans: Sequence[Span] | None = None,
    chat: Chat = False,
    store: StorePath | None = None,
    packing: bool = True,
    batch_tokens: int | None = None,
) -> Activations:
    """Read a model's activations on some texts.

    What can be read from an activation is not shown to be used by the model: `vg.effect` tests that.

    Parameters
    ----------
    model
        A `Model`, or anything that `vg.load` takes.
    texts
        One text or many. One that is longer than the context is an error.
    layers
        One layer or several; by default all. Layer `i` is block `i`, before any final norm. Negative numbers count
        from the end.
    site
        "resid_pre", "resid_mid" or "resid_post" is the residual before, within or after a block. "attn_out" or
        "mlp_out" is what a sublayer adds to it. "heads" or "neurons" gives all of those, and "heads[3]" or
        "neurons[7,9]" some. "pattern" is how the tokens that are read attend. A TransformerLens hook name, such as
        "blocks.4.attn.hook_z[3]", is also taken.
    position
        "last" is the last token, and "all" gives a row for each token. "mean" is the mean of the text's own tokens,
        without BOS or template. "span" and "span_last" are the mean and the last of the tokens in `spans`. A mean
        leaves out attention sinks, the tokens whose residual is outsized at some layer, unless it has no others.
    spans
        For each text, a substring that occurs once in it, or a (start, end) range of characters.
    chat
        How a text is written: as it is, True for the chat template, or another form in docs/models.md.
    store
        A folder that keeps the results, so that a rerun computes only what is missing. Large `values` then lie there
        too, and take up memory only as they are read.
    packing
        Whether a prefix that several texts share is run only once. It changes the results only by rounding.
    batch_tokens
        About how many tokens are run at once. By default it follows the free memory.

    Returns
    -------
    Activations
        Its `values` are (item, layer, width), on the CPU, in at least float32.

    Notes
    -----
    The sites:

    - `resid_pre`, `resid_post`: A block's input and its output. Layer `i` is block `i`, before any final norm. Several
      streams, as in Gemma 3n, lie side by side.
    - `attn_out`, `mlp_out`: What each sublayer gives the residual stream, after any norm or scale of its own.
      State-space blocks have neither.
    - `resid_mid`: `resid_pre + attn_out`. Blocks with parallel sublayers (Pythia, Phi, GPT-J) or further branches
      (Gemma 3n and 4) have none.
    - `pattern`: How the tokens that are read attend, as (item, layer, head, key). `pattern[3]` picks a head. It is
      neither stored nor edited.
    - `heads`, `neurons`: The attention heads' outputs and the MLP's activations, each before its last projection.
      `heads[3]` or `neurons[7,9]` picks some. A mixture of experts has no `neurons`.

    TransformerLens's names for these sites, such as `blocks.4.attn.hook_z[3]`, work on every backend. Its own backend
    adds `attn.hook_q`, `hook_k`, `hook_v` and `hook_in`; `mlp.hook_pre`, `hook_pre_linear` and `hook_in`; and
    `ln1.hook_out` and `ln2.hook_out`.

    Examples
    --------
    >>> vg.capture(original, ["where does person0 live ?"], layers=[0, 2]).values.shape
    torch.Size([1, 2, 64])
    """
    if position not in get_args(Position):
        raise ValueError(f"unknown position {position!r}: choose from {', '.join(get_args(Position))}")
    if (spans is None) == position.startswith("span"):
        raise ValueError("`spans` and position='span' (or 'span_last') go together")
    listed = as_texts(texts, "texts")
    loaded = load(model)
    place, layers = Site.parse(loaded, site, layers)
    chosen = resolve_layers(layers, loaded.n_layers)
    check_site(loaded, place.name, chosen)
    requests = _requests(Encoder(loaded.tokenizer, loaded.config, chat), listed, position, spans)

    # Patterns have a pass of their own below, so for them this one only finds the sinks.
    is_pattern = place.name == "pattern"
    opened = None if is_pattern else Store.open(store, loaded, model)
    hook_points = [] if is_pattern else [(place.name, layer) for layer in chosen]
    results = run(
        loaded, requests, hook_points, store=opened, packing=packing, batch_tokens=batch_tokens, label="capturing"
    )
    sinks = [marks.tolist() for marks in results.sinks]
    if requests[0].pool:
        requests = [replace(one, read=one.pooled(marks)) for one, marks in zip(requests, sinks, strict=True)]
    if is_pattern:
        values = attention_patterns(loaded, requests, chosen)
        values = values[:, :, place.columns(loaded, values.shape[2])]
    else:
        values = _stacked(results.states, lambda states: states[:, place.columns(loaded, states.shape[1])], opened)

    items = list(_items(requests))
    words = {token: loaded.tokenizer.decode([token]) for token in {token for _, ids in items for token in ids}}
    return Activations(
        values=values,
        layers=chosen,
        site=str(place),
        position=position,
        tokens=[[words[token] for token in ids] for _, ids in items],
        text_index=[number for number, _ in items],
        probing_device=str(loaded.probing_device),
        sinks=[is_sink for marks in sinks for is_sink in marks] if position == "all" else None,
    )


def _items(requests: Sequence[Request]) -> Iterator[tuple[int, list[int]]]:
    """For each row of the values, its text's number and the ids that were read for it."""
    for number, request in enumerate(requests):
        ids = [request.ids[position] for position in request.read]
        if request.pool:
            yield number, ids
        else:
            yield from ((number, [token]) for token in ids)


def _stacked(states: dict[HookPoint, Tensor], pick: Callable[[Tensor], Tensor], store: Store | None) -> Tensor:
    """The layers as one tensor. On disk they lie one after another, so that each can be read alone."""
    first = pick(next(iter(states.values()))[:1])
    n_items = len(next(iter(states.values())))
    shape = (len(states), n_items, first.shape[1])
    if store is None or math.prod(shape) * first.itemsize < disk_tensors.LEAST_BYTES:
        return torch.stack([pick(layer) for layer in states.values()], dim=1)
    values = disk_tensors.empty(shape, first.dtype, store.folder)
    for layer, hook_point in zip(values, list(states), strict=True):
        layer.copy_(pick(states.pop(hook_point)))
        disk_tensors.release()
    return values.transpose(0, 1)


def _requests(encoder: Encoder, texts: list[str], position: Position, spans: Sequence[Span] | None) -> list[Request]:
    if position == "last":
        return [Request(ids, read=(len(ids) - 1,)) for ids in encoder.prompts(texts)]
    if position == "all":
        return [Request(ids, read=tuple(range(len(ids))), sinks=True) for ids in encoder.prompts(texts)]
    if spans is None:
        spans = [_after_bos(text, encoder.tokenizer.bos_token) for text in texts]
    elif isinstance(spans, str) or len(spans) != len(texts):
        raise ValueError(f"`spans` must be a list with one span for each of the {len(texts)} texts")
    located = encoder.spans(texts, [_characters(text, span) for text, span in zip(texts, spans, strict=True)])
    if position == "span_last":
        return [Request(ids, read=positions[-1:]) for ids, positions in located]
    return [Request(ids, read=positions, pool=True, sinks=True) for ids, positions in located]


def _after_bos(text: str, bos: str | None) -> tuple[int, int]:
    """The span of a text without a BOS that is written in it, unless that is all of the text."""
    if bos and text.startswith(bos) and text != bos:
        return len(bos), len(text)
    return 0, len(text)


def _characters(text: str, span: Span) -> tuple[int, int]:
    if isinstance(span, str):
        count = text.count(span)
        if count != 1:
            raise ValueError(f"{span!r} occurs {count} times in {text!r}: it must occur once, or give (start, end)")
        return text.index(span), text.index(span) + len(span)
    start, end = span
    if not 0 <= start < end <= len(text):
        raise ValueError(f"the span {span} does not lie within the {len(text)} characters of {text!r}")
    return start, end
