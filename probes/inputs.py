"""Take activations in the forms that researchers have them."""

import re
import warnings
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

_HOOK = re.compile(r"blocks\.(\d+)\.(.+)")
_RESIDUALS = ("hook_resid_post", "hook_out")
_OUTSIZED = 5.0  # times the median length, as for the tokens of a text in activations/forward/sinks.py
_LEAST_WIDTH = 16  # the lengths of narrower rows vary that much by chance


def layered(acts: Any, n_items: int | None = None) -> tuple[Float[Tensor, "layer item width"], list[int] | None]:
    """The values, layer first and in at least float32, and the layers' numbers if they have any.

    `acts` is a capture; an array (item, layer, width) or (item, width); a list of tensors or a dict of them by layer,
    each (item, width) or (item, token, width), as nnsight saves them; or TransformerLens's `ActivationCache`.
    """
    layers = None
    if hasattr(acts, "layers") and hasattr(acts, "values"):
        x = acts.values
        layers = list(acts.layers)
    elif _is_mapping(acts):
        x, layers = _from_mapping(acts)
    elif isinstance(acts, list | tuple) and acts and isinstance(acts[0], Tensor):
        x = _from_list(acts, n_items)
    else:
        x = acts if isinstance(acts, Tensor) else torch.tensor(np.ascontiguousarray(acts))
    x = x.detach()
    if x.ndim == 2:
        x = x[:, None]
    if x.ndim != 3 or not x.numel():
        raise ValueError(f"expected activations of shape (item, layer, width), got {tuple(x.shape)}")
    x = rearrange(x.to(torch.promote_types(x.dtype, torch.float32)), "item layer width -> layer item width")
    for layer, states in zip(layers or range(len(x)), x, strict=True):
        if not states.isfinite().all():
            raise ValueError(f"non-finite activations at layer {layer}")
        release(acts)
    return x, layers


def outsized_rows(x: Float[Tensor, "layer item width"], acts: Any = None) -> Bool[Tensor, " item"]:
    """The residuals that are attention sinks, known by their length at any layer beside the other rows'."""
    outsized = torch.zeros(x.shape[1], dtype=torch.bool)
    if x.shape[2] < _LEAST_WIDTH:
        return outsized
    for states in x:
        lengths = states.norm(dim=-1).cpu()
        typical = lengths.median()
        if typical > 0:
            outsized |= lengths > _OUTSIZED * typical
        release(acts)
    return outsized


def without_sinks(acts: Any, x: Float[Tensor, "layer item width"], y: Int[Tensor, " item"]) -> Bool[Tensor, " item"]:
    """The rows to fit on. A sink is up to a hundred times as long as the rest, so one would decide a class's mean.

    Where half of a class is outsized, that is what marks the class, and it stays.
    """
    sinks = torch.zeros(len(y), dtype=torch.bool)
    if site_of(acts) in ("resid_pre", "resid_mid", "resid_post"):
        sinks = outsized_rows(x, acts)
        sinks &= (2 * y.bincount(sinks.double()) < y.bincount())[y]
    if (marked := getattr(acts, "sinks", None)) is not None:
        return ~(sinks | torch.tensor(marked))
    if sinks.any():
        message = f"{int(sinks.sum())} of {len(y)} items are left out, since their states are outsized attention sinks"
        warnings.warn(f"{message}; the first is item {int(sinks.int().argmax())}", stacklevel=3)
    return ~sinks


def solving_device(acts: Any, x: Tensor, device: str | torch.device | None = None) -> torch.device:
    """By default, where the array lies or a capture's model was. The solvers need float64, which MPS lacks."""
    place = torch.device(device or getattr(acts, "probing_device", x.device))
    return torch.device("cpu") if place.type == "mps" else place


def release(acts: Any) -> None:
    """Let go of the part of a capture that was just read, if it lies on disk."""
    getattr(acts, "release", lambda: None)()


def site_of(acts: Any) -> str:
    """Where the activations were read; each block's output if they do not say."""
    hooks = _hooks(acts) if _is_mapping(acts) else {}
    name = getattr(acts, "site", "resid_post")
    if hooks:
        _, _, name = next(iter(hooks.values())).split(".", 2)
    return "resid_post" if name in _RESIDUALS else name


def _is_mapping(acts: Any) -> bool:
    """A dict or a cache, but not a DataFrame."""
    return hasattr(acts, "keys") and not hasattr(acts, "to_numpy")


def _from_list(tensors: Any, n_items: int | None) -> Tensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError("the tensors differ in shape: take one token of each")
    if tensors[0].ndim == 1 or (tensors[0].ndim == 2 and len(tensors) == n_items):
        if tensors[0].ndim == 2 and len(tensors[0]) == n_items:
            raise ValueError("this list could hold a tensor a layer or an item: stack it as (item, layer, width)")
        return torch.stack(list(tensors))
    return torch.stack([_last(tensor, -1).to(tensors[0].device) for tensor in tensors], dim=1)


def _hooks(cache: Any) -> dict[int, str]:
    """The names of the residual's hooks by layer, or else those of the one kind that the cache holds."""
    kinds: dict[str, dict[int, str]] = {}
    for name in list(cache.keys()):
        if match := _HOOK.fullmatch(str(name)):
            layer, kind = match.groups()
            kinds.setdefault(kind, {})[int(layer)] = name
    if not kinds:
        return {}
    usable = [kind for kind in _RESIDUALS if kind in kinds]
    if len(kinds) == 1:
        usable += [kind for kind in kinds if not kind.endswith(("pattern", "scores", "rot_q", "rot_k"))]
    if not usable:
        raise ValueError("the cache must hold hook_resid_post, or a single kind of hook with a row for each token")
    return dict(sorted(kinds[usable[0]].items()))


def _from_mapping(acts: Any) -> tuple[Tensor, list[int]]:
    names: dict[int, Any] = _hooks(acts)
    if not getattr(acts, "has_batch_dim", True):
        raise ValueError("this cache has no batch dimension, so it holds one text only")
    place = _last_tokens(acts) if names else -1
    names = names or {key: key for key in list(acts.keys())}
    if not names or not all(isinstance(layer, int | np.integer) for layer in names):
        raise ValueError("a dict of activations must be keyed by layer numbers or by hook names")
    by_layer = [_last(torch.as_tensor(acts[name]), place).cpu() for name in names.values()]
    return torch.stack(by_layer, dim=1), [int(layer) for layer in names]


def _last_tokens(cache: Any) -> Tensor | int:
    """TransformerLens pads on the right, so each text's last token is found from the ids that the cache holds."""
    pad = getattr(getattr(getattr(cache, "model", None), "tokenizer", None), "pad_token_id", None)
    if pad is None or "embed.hook_in" not in list(cache.keys()):
        warnings.warn("the last position is read, which is wrong for a text that was padded on the right", stacklevel=5)
        return -1
    real = (cache["embed.hook_in"] != pad).cpu()
    return real.shape[1] - 1 - real.flip(1).int().argmax(1)


def _last(values: Tensor, place: Tensor | int) -> Float[Tensor, "item width"]:
    return values if values.ndim < 3 else values[torch.arange(len(values)), place].flatten(1)
