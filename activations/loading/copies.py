"""Copies of a model that compute what it does: with its adapter merged, and with its user's hooks."""

import copy
import inspect
import re
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.hooks import is_hooked, users_hooks
from vestige.activations.loading.reclaiming import in_freed_memory

_MOVERS = ("to", "cuda", "mps", "xpu", "npu", "mlu", "musa")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def deep_copy(module: Any) -> Any:
    """`copy.deepcopy` shares functions, so a hook that names a part of the model would still reach the first one's."""
    memo: dict[int, Any] = {}
    copied = in_freed_memory(partial(copy.deepcopy, module, memo))  # which refuses a model that is being edited
    for part in copied.modules():
        # accelerate gives a model that it spreads over devices a `to` of its own, which would convert the first model.
        for name in vars(part).keys() & _MOVERS:
            delattr(part, name)
    if not is_hooked(module):
        return copied
    twins = {id(part): memo[id(part)] for part in (*module.modules(), *module.parameters()) if id(part) in memo}
    for part in copied.modules():
        user_hooks = users_hooks(part)
        for table in (getattr(part, name) for name in _HOOK_TABLES):
            table.update({key: _rebound(hook, twins) for key, hook in table.items() if hook in user_hooks})
        for name in vars(part).keys() & {"forward", "_old_forward"}:
            vars(part)[name] = _rebound(vars(part)[name], twins)
    return copied


def cast(module: Any, dtype: torch.dtype | None) -> Any:
    """In place, as transformers would load it in that dtype.

    `module.to` would also round what is worked out from the config, such as the rotary frequencies.
    """
    if dtype is None:
        return module
    if getattr(module, "is_quantized", False):
        raise UnfitModel("a quantised model cannot be cast to another dtype")
    saved = module.state_dict().keys()
    kept_wide = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        kept_wide += getattr(module, "_keep_in_fp32_modules", None) or ()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        stays_wide = name not in saved or any(re.search(pattern, name) for pattern in kept_wide)
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.promote_types(dtype, torch.float32) if stays_wide else dtype)
    return module


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    """The value, with each part of the model that it refers to exchanged for its twin. Other state stays shared."""
    if id(value) in twins:
        return twins[id(value)]
    if inspect.ismethod(value):
        return MethodType(_rebound(value.__func__, twins), twins.get(id(value.__self__), value.__self__))
    if type(value) is partial and not vars(value):
        keywords = {name: _rebound(given, twins) for name, given in value.keywords.items()}
        return partial(_rebound(value.func, twins), *(_rebound(given, twins) for given in value.args), **keywords)
    return _rebound_function(value, twins) if inspect.isfunction(value) else value


def _rebound_function(function: FunctionType, twins: dict[int, Any]) -> FunctionType:
    def exchanged(value: Any) -> Any:
        refers = id(value) in twins or (inspect.ismethod(value) and id(value.__self__) in twins)
        decorated = value is getattr(function, "__wrapped__", None)
        return _rebound(value, twins) if refers or decorated else value

    def cell_for(cell: CellType) -> CellType:
        with suppress(ValueError):  # an empty cell
            new = exchanged(cell.cell_contents)
            if new is not cell.cell_contents:
                return CellType(new)
        return cell

    scope = function.__globals__
    named = {name: exchanged(scope[name]) for name in function.__code__.co_names if name in scope}
    if any(value is not scope[name] for name, value in named.items()):
        scope = scope | named
    defaults = tuple(map(exchanged, function.__defaults__ or ()))
    cells = tuple(map(cell_for, function.__closure__ or ()))
    rebound = FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = {name: exchanged(value) for name, value in (function.__kwdefaults__ or {}).items()}
    vars(rebound).update(vars(function))
    return rebound


def check_hooks_kept(module: Any, copied: Any) -> None:
    """Refuse a hooked model's copy if, on a few tokens, it gives other logits or runs a part of the model itself."""
    if not is_hooked(module):
        return
    expected = _sample_logits(module)
    strayed: list[bool] = []
    with ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(part.register_forward_pre_hook(lambda *_: strayed.append(True)))
        actual = _sample_logits(copied)
    tolerance = max(1e-3, 16 * torch.finfo(module.dtype).eps) * expected.norm()
    if strayed or not is_hooked(copied) or (actual - expected).norm() > tolerance:
        raise UnfitModel(
            "this needs a copy of the model, and its hooks do not carry over to one: use backend='hf', and register "
            "each hook on the module that it changes"
        )


@torch.no_grad()
def _sample_logits(module: Any) -> Tensor:
    ids = torch.arange(1, 5, device=module.device)[None]
    with torch.random.fork_rng():  # so that dropout, or a hook that adds noise, is the same in both models
        torch.manual_seed(0)
        logits = module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits.float().cpu().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)


def move_hooks(old: nn.Module, new: nn.Module) -> None:
    """Hand a user's hooks on to the module that takes another's place."""
    user_hooks = users_hooks(old)
    for key, hook in list(old._forward_pre_hooks.items()):
        if hook in user_hooks:
            new.register_forward_pre_hook(hook, with_kwargs=key in old._forward_pre_hooks_with_kwargs)
            del old._forward_pre_hooks[key]
    for key, hook in list(old._forward_hooks.items()):
        if hook in user_hooks:
            new.register_forward_hook(hook, with_kwargs=key in old._forward_hooks_with_kwargs)
            del old._forward_hooks[key]


def merged(adapted: Any) -> Any:
    """Merge a peft model's adapter into its weights, in place.

    A weight that is tied to another is first given a copy of its own, or an update to the head would also change the
    embeddings.
    """
    layers = [part for part in adapted.modules() if hasattr(part, "get_base_layer")]
    owners = Counter(id(weight) for part in adapted.modules() for weight in part.parameters(recurse=False))
    for layer in layers:
        base = layer.get_base_layer()
        move_hooks(layer, base)
        if owners[id(getattr(base, "weight", None))] > 1:
            base.weight = nn.Parameter(base.weight.detach().clone(), base.weight.requires_grad)
            _record_untied(adapted)
    disabled = bool(layers) and all(layer.disable_adapters for layer in layers)
    module = adapted.unload() if disabled else adapted.merge_and_unload()
    move_hooks(adapted, module)
    return module


def _record_untied(module: Any) -> None:
    """Or the weights would be tied again when the model is saved and read back."""
    for config in (module.config, module.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
