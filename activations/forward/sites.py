"""Places in a block: their names, ours and TransformerLens's, and the hooks that reach them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vestige.activations.loading.layout import resolve_layers
from vestige.activations.loading.models import Model

HookPoint = tuple[str, int]  # a site and a layer

SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "heads", "neurons", "pattern")
_ALIASES = {f"hook_{name}": name for name in SITES[:5]} | {
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "attn.hook_z": "heads",
    "attn.o.hook_in": "heads",
    "attn.hook_pattern": "pattern",
    "mlp.hook_post": "neurons",
    "mlp.out.hook_in": "neurons",
}
# These have a row a token, and only a bridge has modules for them.
_BY_HEAD = ("attn.hook_q", "attn.hook_k", "attn.hook_v")
_BRIDGED = (
    *_BY_HEAD,
    "mlp.hook_pre",
    "mlp.hook_pre_linear",
    "mlp.hook_in",
    "attn.hook_in",
    "ln1.hook_out",
    "ln2.hook_out",
)
_FORM = re.compile(r"(?:blocks\.(\d+)\.)?([\w.]+)(?:\[(\d+(?:, ?\d+)*)\])?")


@dataclass(frozen=True)
class Site:
    """`units` are the heads, or else the columns, that are wanted of it; none means all."""

    name: str
    units: tuple[int, ...] = ()

    @classmethod
    def parse(cls, model: Model, text: str, layers: int | Sequence[int] | None) -> tuple["Site", Any]:
        """The site, and its layers: those given, or the one that a full hook name holds."""
        form = _FORM.fullmatch(text) if isinstance(text, str) else None
        name = _ALIASES.get(form[2], form[2]) if form else ""
        if form is None or name not in (*SITES, *_BRIDGED):
            raise ValueError(f"unknown site {text!r}: choose from {', '.join((*SITES, *_ALIASES, *_BRIDGED))}")
        if name in _BRIDGED and not hasattr(model.wrapper, "hook_dict"):
            raise ValueError(f"the site {name} needs backend='transformer_lens'")
        layer, _, units = form.groups()
        if layer:
            if layers is not None and resolve_layers(layers, model.n_layers) != (int(layer),):
                raise ValueError(f"{text} names its own layer, so leave `layers` out")
            layers = int(layer)
        if not units:
            return cls(name), layers
        return cls(name, tuple(map(int, units.split(",")))), layers

    def __str__(self) -> str:
        return f"{self.name}[{','.join(map(str, self.units))}]" if self.units else self.name

    def columns(self, model: Model, width: int) -> Tensor | slice:
        if not self.units:
            return slice(None)
        size = 1
        config = model.config
        if self.name in ("heads", "attn.hook_q"):
            size = width // config.num_attention_heads
        elif self.name in _BY_HEAD:
            size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if (max(self.units) + 1) * size > width:
            raise ValueError(f"{self} is out of range: there are {width // size}")
        return (torch.tensor(self.units)[:, None] * size + torch.arange(size)).flatten()


def hook(model: Model, name: str, layer: int, visit: Callable[[Tensor], Tensor | None]) -> Any:
    """Show `visit` the values at a site in each pass, as (..., width). What it returns takes their place."""
    if name == "pattern":
        raise ValueError("an attention pattern can be captured, but not edited: edit the site heads")
    module = _module_of(model, name, layer)
    if module is None:
        model.layout.check_parts()
        raise ValueError(f"layer {layer} of this {model.config.model_type} model has no {name}")
    scale = model.layout.branch_scale if name in ("attn_out", "mlp_out") else 1.0
    streams_first = name in ("resid_pre", "resid_post") and model.layout.anatomy.streams_first

    def replaced(old: Tensor) -> Tensor:
        by_token = old.movedim(0, 2) if streams_first else old
        values = by_token.flatten(2) if old.ndim == 4 else old
        new = visit(values if scale == 1 else values * scale)
        if new is None:
            return old
        if old.ndim == 4:
            new = new.unflatten(2, by_token.shape[2:])
        return (new.movedim(2, 0) if streams_first else new) / scale

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (replaced(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": replaced(kwargs["hidden_states"])}

    def after(_: Any, __: Any, out: Any) -> Any:
        if isinstance(out, Tensor):
            return replaced(out)
        return type(out)((replaced(out[0]), *out[1:]))

    if name in ("resid_pre", "heads", "neurons", "final"):
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)


def _module_of(model: Model, name: str, layer: int) -> Any:
    """The module whose input or output the site is; None if the block lacks it."""
    if name in _BRIDGED:
        return model.wrapper.hook_dict.get(f"blocks.{layer}.{name}")
    layout = model.layout
    modules: dict[str, Sequence[Any]] = {
        "attn_out": layout.attention,
        "mlp_out": layout.mlp,
        "heads": layout.attention_exits,
        "neurons": layout.mlp_exits,
        "final": [layout.head],
    }
    return modules.get(name, layout.blocks)[layer]
