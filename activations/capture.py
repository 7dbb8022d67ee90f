"""Read a model's activations on a list of texts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import HookPoint, Request, check_site
from vestige.activations.forward.patterns import attention_patterns
from vestige.activations.forward.sites import Site
from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Source, load
from vestige.activations.runner import run
from vestige.activations.store import disk_tensors
from vestige.activations.store.shards import Store, StorePath
from vestige.activations.text.tokens import Chat, Encoder, as_texts

Position = Literal["last", "mean", "span", "span_last", "all"]
Span = str | tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """`values[item, i]` is the activation at `layers[i]`. `tokens[item]` lists the tokens that were read for it.

    For attention patterns, `values` is (item, layer, head, key), where a key is one of the text's tokens, or else 0.
    An item is a text, except with `position="all"`, where it is a token. `text_index[item]` is its text's number.
    `sinks[item]` then says whether the token is an attention sink, which `direction`, `shift` and `sweep` leave out.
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
    """Capture activations, in float32 on the CPU. Layer `i` is block `i`, before any final norm.

    `site`: "resid_pre", "resid_mid" or "resid_post" (the residual before, within or after a block), or "attn_out" or
    "mlp_out" (what a sublayer adds to it); "heads" or "neurons", of which "heads[3]" or "neurons[7,9]" picks some; or a
    TransformerLens hook name, such as "blocks.4.attn.hook_z[3]". "pattern" is how the tokens that are read attend.
    `position`: "last"; "mean" of the text's own tokens (no BOS, no template); "span", the mean over `spans`, which
    holds a substring or a (start, end) range of characters for each text; "span_last"; or "all".
    A mean leaves out attention sinks, the tokens whose residual is outsized at some layer, unless it has no others.
    `store` is a folder that keeps the results, so that a rerun computes only what is missing. Large `values` then
    lie there too, and take up memory only as they are read.

    >>> vg.capture(original, ["where does person0 live ?"], layers=[0, 2]).values.shape
    torch.Size([1, 2, 64])
    """
    if position not in get_args(Position):
        raise ValueError(f"unknown position {position!r}: choose from {', '.join(get_args(Position))}")
    if (spans is None) == position.startswith("span"):
        raise ValueError("`spans` and position='span' (or 'span_last') go together")
    listed = as_texts(texts, "texts")
    source = model
    model = load(source)
    place, layers = Site.parse(model, site, layers)
    chosen = resolve_layers(layers, model.n_layers)
    check_site(model, place.name, chosen)
    requests = _requests(Encoder(model.tokenizer, model.config, chat), listed, position, spans)
    kept = None if place.name == "pattern" else Store.open(store, model, source)
    hook_points = [] if place.name == "pattern" else [(place.name, layer) for layer in chosen]
    results = run(
        model, requests, hook_points, store=kept, packing=packing, batch_tokens=batch_tokens, label="capturing"
    )
    sinks = [marks.tolist() for marks in results.sinks]
    if requests[0].pool:
        requests = [replace(one, read=one.pooled(marks)) for one, marks in zip(requests, sinks, strict=True)]
    if place.name == "pattern":
        values = attention_patterns(model, requests, chosen)
        values = values[:, :, place.columns(model, values.shape[2])]
    else:
        values = _stacked(results.states, lambda s: s[:, place.columns(model, s.shape[1])], kept)
    rows = [
        (number, [request.ids[p] for p in positions])
        for number, request in enumerate(requests)
        for positions in ([request.read] if request.pool else [(p,) for p in request.read])
    ]
    words = {token: model.tokenizer.decode([token]) for token in {token for _, ids in rows for token in ids}}
    return Activations(
        values=values,
        layers=chosen,
        site=str(place),
        position=position,
        tokens=[[words[token] for token in ids] for _, ids in rows],
        text_index=[number for number, _ in rows],
        probing_device=str(model.probing_device),
        sinks=[is_sink for marks in sinks for is_sink in marks] if position == "all" else None,
    )


def _stacked(states: dict[HookPoint, Tensor], pick: Callable[[Tensor], Tensor], store: Store | None) -> Tensor:
    """If they are spooled, the layers lie one after another, so that each can be read alone."""
    first = pick(next(iter(states.values()))[:1])
    shape = (len(states), len(next(iter(states.values()))), first.shape[1])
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
        bos = encoder.tokenizer.bos_token or ""
        spans = [(len(bos) if text.startswith(bos) and text != bos else 0, len(text)) for text in texts]
    elif isinstance(spans, str) or len(spans) != len(texts):
        raise ValueError(f"`spans` must be a list with one span for each of the {len(texts)} texts")
    located = encoder.spans(texts, [_characters(text, span) for text, span in zip(texts, spans, strict=True)])
    if position == "span_last":
        return [Request(ids, read=positions[-1:]) for ids, positions in located]
    return [Request(ids, read=positions, pool=True, sinks=True) for ids, positions in located]


def _characters(text: str, span: Span) -> tuple[int, int]:
    if isinstance(span, str):
        if (count := text.count(span)) != 1:
            raise ValueError(f"{span!r} occurs {count} times in {text!r}: it must occur once, or give (start, end)")
        return text.index(span), text.index(span) + len(span)
    start, end = span
    if not 0 <= start < end <= len(text):
        raise ValueError(f"the span {span} does not lie within the {len(text)} characters of {text!r}")
    return start, end
