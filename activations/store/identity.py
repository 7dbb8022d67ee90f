"""The key under which the results of a plug-in may be reused. A user's function or object must declare its own.

What is reused under a `cache_key`:

- analysis: Its measurement of each checkpoint is kept, so a killed run goes on model by model. With no key, it measures
  every model again.
- judge or probe, a scikit-learn estimator too: The audit's measurements are kept. With no key, every analysis in the
  run measures again.
- loss: Its training folder can be resumed and reused. With no key, the folder is never resumed or reused.
- measure, hook: It always runs.

Vestige's own analyses need no key, unless an option holds a function with none, an `Endpoint` or a loaded model.
Measurements are kept only for models that you give as folders or hub ids. A kept measurement must consist of numbers,
texts, arrays and tables, in any dicts and lists. Anything else still works, but it is measured again each time, with a
warning.
"""

import os
import warnings
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import pandas as pd
from huggingface_hub import try_to_load_from_cache

from vestige.activations.files.hashing import code_digest, digest
from vestige.activations.loading.checkpoints import Checkpoint


class _NoKey(Exception):
    """Nothing vouches for a value."""


def identity(value: Any) -> str | None:
    """A key that is the same in another process, or None if what depends on the value must be computed anew.

    Plain data counts by its content, and Vestige's own functions and objects by its source and their options. Anything
    else needs a `cache_key` attribute. No code is read, so that key stands for all that the plug-in does.
    """
    try:
        return digest(_described(value))
    except (_NoKey, RecursionError):
        return None


def plugin_name(value: Any) -> str:
    """A short name for messages and records. Two plug-ins may share one."""
    if isinstance(value, str):
        return value
    if isinstance(value, partial):
        return plugin_name(value.func)
    if isinstance(value, MethodType):
        owner = value.__self__ if isinstance(value.__self__, type) else type(value.__self__)
        return f"{owner.__name__}.{plugin_name(value.__func__)}"
    for attribute in ("__name__", "name"):
        with suppress(Exception):
            name = getattr(value, attribute)
            if name and isinstance(name, str):
                return name.strip("<>")
    return type(value).__name__


def _described(value: Any) -> Any:
    if isinstance(value, MethodType):  # which would show its function's key, whatever object it is bound to
        return ["method", value.__name__, _described(value.__self__)]
    key = _declared_key(value)
    if key is not None:
        return ["declared", _full_name(value), key, _keyed_options(value)]
    if type(value) is partial:
        return ["partial", _described([value.func, value.args, value.keywords])]
    if not _is_built_in(value):
        return _plain(value)
    if isinstance(value, str):
        return ["built in", _full_name(value), str(value)]
    if isinstance(value, FunctionType) and value.__closure__ is None:
        return ["built in", _full_name(value), code_digest()]
    if is_dataclass(value) and getattr(value, "cacheable", True):
        options = {name: [_described(option), _named_model(option)] for name, option in _options(value).items()}
        return ["built in", _full_name(value), code_digest(), options]
    raise _NoKey


def _declared_key(value: Any) -> str | None:
    key = getattr(value, "cache_key", None)
    # `functools.wraps` copies a function's attributes to a wrapper, which has declared nothing.
    if key is None or key is getattr(getattr(value, "__wrapped__", None), "cache_key", None):
        return None
    if not isinstance(key, str | int | float):
        warnings.warn(f"{plugin_name(value)} is not reused: its `cache_key` must be a text or a number", stacklevel=2)
        raise _NoKey
    return repr(key)


def _full_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


def _is_built_in(value: Any) -> bool:
    """`functools.wraps` overwrites a function's `__module__`, but not its globals."""
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else type(value).__module__
    return home.partition(".")[0] == "vestige"


def _options(value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {option.name: getattr(value, option.name, None) for option in fields(value)}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    return {name: option for name, option in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _keyed_options(value: Any) -> dict[str, str | None]:
    """So that the objects of one class, which share its key, do not share their results."""
    return {name: identity(option) for name, option in _options(value).items()}


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool, int, float):
        return value
    if kind in (list, tuple):
        return [kind.__name__, *map(_described, value)]
    if kind in (set, frozenset):
        return [kind.__name__, *sorted(digest(_described(member)) for member in value)]
    if kind is dict:
        return ["dict", *map(_described, value.items())]
    if kind in (range, bytes, pd.Timestamp) or value is pd.NA or value is pd.NaT:
        return [kind.__name__, repr(value)]
    if isinstance(value, os.PathLike):
        return ["path", os.fsdecode(value)]
    if kind is np.ndarray or isinstance(value, np.number | np.bool_ | np.str_):
        return ["array", str(value.dtype), _described(value.tolist())]
    if kind is pd.DataFrame:
        return ["table", _described([value.to_dict("split"), value.attrs])]
    raise _NoKey


def _named_model(option: Any) -> Any:
    """Vestige's analyses read their items as they are made, but hold a judge or a writer by its folder or hub id."""
    if not isinstance(option, str | os.PathLike) or not option:
        return None
    name = os.fsdecode(option)
    if os.path.exists(os.path.expanduser(name)):  # noqa: PTH110, PTH111 (these take any text, however long)
        with suppress(OSError, ValueError):
            if stamp := Checkpoint.named(name).stamp():
                return stamp
        raise _NoKey
    place, _, revision = name.partition("@")
    with suppress(ValueError):  # it is no hub id
        for file in ("config.json", "adapter_config.json"):
            path = try_to_load_from_cache(place, file, revision=revision or None)
            if isinstance(path, str):
                return path  # which names the commit
    return None
