"""Change a model's activations while it runs, at chosen layers and positions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from vestige.activations.forward.sinks import lengths
from vestige.activations.forward.sites import Site, hook
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model, evaluating
from vestige.activations.text.spans import Spans
from vestige.activations.text.tokens import Ids

NamedPositions = Literal["all", "prompt", "last", "answer"]
Positions = NamedPositions | Sequence[int]
# Given a layer, its residual, and the source model's there (if there is a source), the new residual.
Change = Callable[[int, Float[Tensor, "row token width"], Any], Tensor]

_RESIDUAL = Site("resid_post")
_ACTIVE: list["Edit"] = []


class _Read(Exception):
    """Ends the source's forward pass."""


@dataclass(eq=False)
class Edit:
    """One edit of one model. With a `source`, that model is first run on the same tokens.

    `longest` gives, by layer, the length beyond which a state is an attention sink, and is left as it is.
    """

    model: Model
    layers: tuple[int, ...]
    positions: Positions | Spans
    change: Change
    source: Model | None = None
    site: Site = _RESIDUAL
    longest: Mapping[int, float] | None = None
    _given: Tensor | None = None  # the mask that `located` sets
    _mask: Tensor | None = None  # the tokens of the current pass that are edited; None for all
    _prompts: list[Ids] | None = None
    _source_states: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.site.name == "resid_mid":
            raise ValueError("resid_mid is no module's input or output, so it cannot be edited: edit attn_out")
        given: Any = self.positions
        if isinstance(given, Spans):
            return
        names = get_args(NamedPositions)
        if isinstance(given, str):
            is_valid = given in names
        else:
            given = tuple(given) if isinstance(given, Iterable) else (given,)
            is_valid = all(isinstance(position, Integral) for position in given)
            self.positions = given
        if not is_valid:
            raise ValueError(f"positions must be token numbers or one of {', '.join(names)}: got {given!r}")

    @property
    def everywhere(self) -> bool:
        return self.positions == "all"

    def covers(self, places: Int[Tensor, "row token"], prompts: Sequence[Ids]) -> Bool[Tensor, "row token"]:
        """Which `places` are edited, in sequences that begin with those prompts."""
        if isinstance(self.positions, Spans):
            in_spans = (places.new_tensor(self.positions.places(ids)) for ids in prompts)
            return torch.stack([torch.isin(row, wanted) for row, wanted in zip(places, in_spans, strict=True)])
        prompt = places.new_tensor([len(ids) for ids in prompts])[:, None]
        if isinstance(self.positions, str):
            spans = {"prompt": places < prompt, "last": places == prompt - 1, "answer": places >= prompt - 1}
            return spans.get(self.positions, places >= 0)
        covered = torch.zeros_like(places, dtype=torch.bool)
        for place in self.positions:
            covered |= places == (place + prompt if place < 0 else place)
        return covered

    def __deepcopy__(self, _: dict[int, Any]) -> "Edit":
        raise ValueError(f"{self.model.name} cannot be copied or trained while it is steered, ablated or patched")

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            decoder = self.model.module.get_decoder()
            stack.enter_context(decoder.register_forward_pre_hook(self._begin, with_kwargs=True))
            for layer in self.layers:
                stack.enter_context(hook(self.model, self.site.name, layer, partial(self._apply, layer)))
            _ACTIVE.append(self)
            stack.callback(_ACTIVE.remove, self)
            yield

    def _begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._mask = self._given
        if self.everywhere and self.source is None:
            return
        cache = _first_given(kwargs.get("cache"), kwargs.get("past_key_values"), kwargs.get("cache_params"))
        if cache is not None and (self.source is not None or "cache_params" in kwargs):
            raise ValueError("this edit cannot follow the model's cache: use vestige.generate, or use_cache=False")
        if self._given is None and not self.everywhere:
            tokens = _first_given(*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
            past = int(cache.get_seq_length()) if cache else 0
            self._mask = self._locate(tokens, kwargs.get("attention_mask"), past)
        if self.source is not None:
            self._read_source(self.source, args, kwargs)

    def _locate(self, tokens: Tensor, attended: Any, past: int) -> Tensor:
        """In an ordinary call, the prompt is all that is given while the cache is empty."""
        if not (isinstance(attended, Tensor) and attended.ndim == 2):
            attended = torch.ones(len(tokens), past + tokens.shape[1], dtype=torch.long, device=tokens.device)
        if not past or self._prompts is None:
            if isinstance(self.positions, Spans) and (past or tokens.is_floating_point()):
                raise ValueError("`spans` are found in a prompt's ids, so give the model those, with an empty cache")
            ids = tokens if tokens.shape == attended.shape else attended
            self._prompts = [tuple(row[kept].tolist()) for row, kept in zip(ids, attended.bool(), strict=True)]
        new = slice(-tokens.shape[1], None)
        return self.covers(attended.cumsum(1)[:, new] - 1, self._prompts) & attended[:, new].bool()

    @torch.no_grad()
    def _read_source(self, source: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def keep(layer: int, values: Tensor) -> None:
            self._source_states[layer] = values
            if layer == max(self.layers):
                raise _Read

        def moved(value: Any) -> Any:
            if type(value) is dict:  # a mask for each kind of layer
                return {kind: moved(mask) for kind, mask in value.items()}
            if not isinstance(value, Tensor):
                return value
            return value.to(source.device, source.module.dtype if value.is_floating_point() else None)

        with ExitStack() as stack, evaluating(source), suppress(_Read):
            for layer in self.layers:
                stack.enter_context(hook(source, self.site.name, layer, partial(keep, layer)))
            given = kwargs | dict(zip(["input_ids"], args, strict=False))
            arguments: dict[str, Any] = {name: moved(value) for name, value in given.items()} | {"use_cache": False}
            ids = arguments.get("input_ids")
            if ids is not None:
                # A model whose vocabulary grew can write a pad token that the source lacks.
                arguments["input_ids"] = ids.masked_fill(ids >= source.config.vocab_size, 0)
            # A user's hook may lie outside the decoder, and change what it is given.
            module = source.module if is_hooked(source.module) else source.module.get_decoder()
            module(**arguments)

    def _apply(self, layer: int, old: Tensor) -> Tensor:
        columns = self.site.columns(self.model, old.shape[-1])
        new = old.clone()
        wide = old[..., columns].to(torch.promote_types(old.dtype, torch.float32))
        from_source = None
        if self.source is not None:
            from_source = self._source_states.pop(layer)[..., columns].to(wide)
        new[..., columns] = self.change(layer, wide, from_source).to(old.dtype)
        if self.longest is not None:
            new = torch.where(lengths(old)[..., None] > self.longest[layer], old, new)
        if self._mask is None:
            return new
        return torch.where(self._mask.to(old.device).reshape(*old.shape[:-1], 1), new, old)


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def active(model: Model) -> list[Edit]:
    """The edits in force on a model, through any wrapper of the same blocks, and on the models that they read."""
    direct = [edit for edit in _ACTIVE if edit.model.layout.blocks[0] is model.layout.blocks[0]]
    return direct + [deeper for edit in direct if edit.source is not None for deeper in active(edit.source)]


def positional(model: Model) -> list[Edit]:
    """The edits in force that fall on some positions only."""
    return [edit for edit in active(model) if not edit.everywhere]


@contextmanager
def located(masks: dict[Edit, Bool[Tensor, "row token"]]) -> Iterator[None]:
    """Say which tokens of one forward pass each edit falls on, where its rows are packed or have been dropped."""
    for edit, mask in masks.items():
        edit._given = mask
    try:
        yield
    finally:
        for edit in masks:
            edit._given = None
