"""Find the code that a user has put into a model: hooks, and replaced `forward` methods.

No hash of the weights covers what such code does, and whether it only watches cannot be told without running it.

For a model that has such code:

- It is never read from a store or written to one, and is never taken for the original.
- Your hook sees whole texts of one length, with no padding or packing, which is slower. In generation, it sees one
  token at a time after the prompt.
- A state is read after your hooks on its module. So a pre-hook on block `i + 1` shows in that block's `resid_pre`, but
  not in block `i`'s `resid_post`.
- A copy for quantising, training or another dtype keeps the hooks. It is refused if it behaves differently, as it does
  when a global hook looks for one particular module.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

# These hook modules and replace `forward` for their own ends.
_LIBRARIES = frozenset({"accelerate", "nnsight", "peft", "torch", "transformer_lens", "transformers", "vestige"})
# These define modules whose weights and config say all that they do.
_ARCHITECTURES = _LIBRARIES | {
    *("transformers_modules", "kernels", "flash_attn", "fla", "liger_kernel", "mamba_ssm", "timm", "unsloth"),
    *("aqlm", "auto_gptq", "awq", "bitsandbytes", "compressed_tensors", "gptqmodel", "hqq", "optimum", "torchao"),
}


def is_hooked(module: nn.Module) -> bool:
    """Whether any code of the user's runs when the model does."""
    return globally_hooked() or any(map(has_own_hook, module.modules()))


def globally_hooked() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def has_own_hook(part: nn.Module) -> bool:
    """Whether this one module, leaving its children aside, runs code of the user's."""
    if users_hooks(part) or not all(_package(step) in _ARCHITECTURES for step in _unwrapped(type(part).forward)):
        return True
    if type(part).__name__ == "OptimizedModule":  # torch.compile's wrapper, whose `forward` is the compiled one
        return _package(vars(part).get("forward", nn.Module.forward)) not in _LIBRARIES
    attributes = vars(part)
    # accelerate keeps the `forward` that it wraps and its own kind of hook beside it, and nnsight keeps a `body`.
    forwards = [attributes.get("forward"), attributes.get("_old_forward")]
    forwards.append(getattr(getattr(forwards[0], "state", None), "body", None))
    if any(forward is not None and not _is_usual_forward(forward, part) for forward in forwards):
        return True
    placing = attributes.get("_hf_hook")
    return placing is not None and any(_package(h) not in _LIBRARIES for h in getattr(placing, "hooks", [placing]))


def users_hooks(part: nn.Module) -> list[Callable[..., Any]]:
    hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
    if hooks and type(part).__name__ == "HookPoint":
        return [hook for hook in hooks if _package(hook) != "vestige" and not _is_bridge_wiring(hook)]
    return [hook for hook in hooks if not _is_library_code(hook, set())]


def _is_bridge_wiring(hook: Any) -> bool:
    """TransformerLens wraps each hook in a function of its own. Only those that wire a bridge's parts are its."""
    inner = inspect.getclosurevars(hook).nonlocals.get("hook") if inspect.isfunction(hook) else None
    written_in = getattr(inner, "__globals__", {}).get("__name__")
    if inner is None or written_in != "transformer_lens.model_bridge.component_setup":
        return False
    # The wire leads to a placeholder's hook points, which may lie outside the model and hold a user's hooks.
    placeholder = inspect.getclosurevars(inner).nonlocals.get("symbolic")
    return placeholder is not None and not (users_hooks(placeholder.hook_in) or users_hooks(placeholder.hook_out))


def _is_usual_forward(forward: Any, part: nn.Module) -> bool:
    """The class's own, or a library's wrapper of it; not another module's, nor a function such as `torch.relu`."""
    if inspect.ismethod(forward) and isinstance(forward.__self__, nn.Module) and forward.__self__ is not part:
        return type(part).__module__.startswith("peft.")
    if getattr(forward, "__func__", forward) is type(part).forward:
        return True
    if isinstance(forward, nn.Module):
        return False
    if _package(forward) == "torch":  # only as a decorator, such as torch.compile
        return hasattr(forward, "__wrapped__") and _is_usual_forward(forward.__wrapped__, part)
    return _is_library_code(forward, set())


def _is_library_code(code: Any, seen: set[int]) -> bool:
    """A library's decorator or wrapper around a user's function is the user's."""
    if id(code) in seen:
        return True
    seen.add(id(code))
    package = _package(code)
    if package == "vestige":
        return True
    return package in _ARCHITECTURES and all(_is_library_code(inner, seen) for inner in _enclosed(code))


def _enclosed(code: Any) -> Iterator[Any]:
    held = [getattr(code, "__wrapped__", None)]
    if isinstance(code, partial):
        held += [code.func, *code.args, *code.keywords.values()]
    for cell in getattr(code, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            held.append(cell.cell_contents)
    return (value for value in held if inspect.isfunction(value) or inspect.ismethod(value) or type(value) is partial)


def _unwrapped(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _package(code: Any) -> str:
    """Where code was written. `functools.wraps` overwrites a function's `__module__`, but not its globals."""
    while isinstance(code, partial):
        code = code.func
    name = code.__globals__.get("__name__", "") if hasattr(code, "__globals__") else type(code).__module__
    return name.partition(".")[0]
