"""The cache key of a plug-in: a user's function, estimator or other object."""

import copyreg
import json
import logging
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
import xxhash
from torch import nn

from vestige.activations.fingerprint import fingerprint, is_lasting, tensor_digest
from vestige.activations.hashing import digest
from vestige.activations.hooks import globally_hooked, users_hooks
from vestige.activations.models import Model
from vestige.activations.named_files import Unreadable, named_files
from vestige.activations.origins import library_name, library_version, named_imports, named_variables

# What these give depends on a server, another program, or code that is only found at run time.
_OUTSIDE_MODULES = (
    *("aiohttp", "anthropic", "boto3", "http.client", "httpx", "litellm", "ollama", "openai", "requests", "socket"),
    *("_sqlite3", "importlib", "runpy", "sqlite3", "subprocess", "urllib.request", "urllib3"),
)
_OUTSIDE_VALUES = (eval, exec, globals, __import__, os.environ, os.getenv, os.popen, os.system, sys.modules)
# What Python notes in a class for its own use, some of it only once the class has been used.
_BOOKKEEPING = {"__module__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl"}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
_IMMUTABLE_TYPE = 1 << 8  # a flag that only a compiled class can have
_CACHED_FUNCTION = type(cache(len))


def identity(value: Any) -> str | None:
    """A key that differs wherever results could, and is the same in another process. None means "never cache".

    A user's code counts by its bytecode and by all that it names, and a library's by its name and version. An object
    also counts by its state, so take the key before using it. A string or path also counts by the file that it names.
    A file whose name is only put together at run time is not seen: a plug-in that reads one sets `cacheable = False`.
    """
    try:
        reader = _Reader()
        description = reader.read(value)
        return digest([description, named_files(reader.texts, reader.paths)])
    except Exception:  # a user's object can raise anything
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


class _Reader:
    """Describes values as plain data, and notes the strings and paths that it meets on the way."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.paths: set[str] = set()
        # Each object met so far, with its number. It is held, so that no other object can get its id.
        self.seen: dict[int, tuple[int, Any]] = {}

    def read(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            self.texts.add(value)
            return value
        if value is None or kind in (bool, int):
            return value
        if kind in (float, complex, bytes, range) or value is Ellipsis:
            return [kind.__name__, repr(value)]
        if kind is tuple:
            return ["tuple", *map(self.read, value)]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(self._member, value))]
        if kind is CodeType:
            return self._code(value)
        if kind not in (list, dict):
            _refuse_outside(value)
        if callable(value) and (name := library_name(value)):
            return ["library", *name]
        if id(value) in self.seen:
            return ["seen", self.seen[id(value)][0]]
        self.seen[id(value)] = (len(self.seen), value)
        return [digest(self._object(value))]

    def _member(self, value: Any) -> str:
        """A set's order differs between processes, so one member must not change how the next is read."""
        if type(value) in (str, int):
            return json.dumps(self.read(value))
        seen = dict(self.seen)
        description = json.dumps(self.read(value))
        self.seen = seen
        return description

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return ["list", *map(self.read, value)]
        if kind in (dict, MappingProxyType):
            return ["dict", *map(self.read, value.items())]
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, os.PathLike):
            self.paths.add(os.fsdecode(value))
            if library_name(kind):
                return ["path", os.fsdecode(value)]
        parts = _parts(value)
        return [self.read(kind), self.read(_state(value) if parts is None else parts)]

    def _code(self, code: CodeType) -> list[Any]:
        """Not its file or its line numbers, which differ each time that a notebook's cell is run."""
        arguments = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags]
        names = [code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
        steps = [sys.implementation.cache_tag, code.co_code.hex(), code.co_exceptiontable.hex()]
        return ["code", arguments, names, steps, self.read(code.co_consts)]

    def _function(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                cells[name] = cell.cell_contents
        own = self.read((function.__name__, function.__defaults__, function.__kwdefaults__, vars(function)))
        home = function.__globals__.get("__name__")
        is_at_home = getattr(sys.modules.get(home or ""), "__dict__", None) is function.__globals__
        if is_at_home and (version := library_version(home)):
            return ["function", home, version, code.co_qualname, code.co_firstlineno, own, self.read(cells)]
        outer = function.__builtins__ | function.__globals__  # type: ignore[attr-defined]
        named = []
        for is_global, name, attributes in named_variables(code):
            scope = outer if is_global else cells
            if name in scope:
                named.append([name, self.read(_followed(scope[name], attributes))])
        imported = [self._import(function, *statement) for statement in named_imports(code)]
        enclosed = {name: value for name, value in cells.items() if not isinstance(value, ModuleType)}
        return ["function", self._code(code), own, self.read(enclosed), named, imported]

    def _import(self, function: FunctionType, module: str, names: tuple[str, ...], dots: int) -> Any:
        if not dots and (version := library_version(module)):
            for name in (module, *(f"{module}.{name}" for name in names)):
                _refuse_outside_module(name)
            # What is taken of it cannot be followed, so every name in the function is tried.
            loaded = __import__(module, fromlist=names)
            for name in function.__code__.co_names:
                _refuse_outside(getattr(loaded, name, None))
            return version
        loaded = __import__(module, function.__globals__, None, names, dots)
        return self.read(tuple(getattr(loaded, name) for name in names) or loaded)

    def _module(self, module: ModuleType) -> list[Any]:
        if version := library_version(module.__name__):
            return ["module", module.__name__, version]
        return ["module", self.read({name: value for name, value in vars(module).items() if name[:2] != "__"})]

    def _class(self, kind: type) -> list[Any]:
        if _is_native(kind):
            if not (version := library_version(kind.__module__)):
                raise Unreadable(f"{kind.__name__} is compiled")
            return ["class", kind.__module__, kind.__qualname__, version]
        members = {name: value for name, value in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
        # A dataclass writes its defaults into its docstring, with their addresses in memory.
        members["__doc__"] = _ADDRESS.sub("", str(members.get("__doc__")))
        return ["class", kind.__qualname__, self.read((type(kind), kind.__bases__, members))]


def _followed(value: Any, attributes: list[str]) -> Any:
    """Of a module, only the attribute that the code takes counts."""
    for attribute in attributes:
        if not isinstance(value, ModuleType) or not hasattr(value, attribute):
            break
        value = getattr(value, attribute)
    return value


def _refuse_outside(value: Any) -> None:
    if any(value is outside for outside in _OUTSIDE_VALUES):
        raise Unreadable("it reaches outside the program")
    if isinstance(value, ModuleType):
        _refuse_outside_module(value.__name__)
        return
    if getattr(value, "cacheable", True) is False:
        raise Unreadable("it is not cacheable")
    _refuse_outside_module(str(getattr(value, "__module__", "")))


def _refuse_outside_module(name: str) -> None:
    if any(name == outside or name.startswith(f"{outside}.") for outside in _OUTSIDE_MODULES):
        raise Unreadable(f"{name} reaches outside the program")


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What stands for an object of a kind that is known here; None for any other."""
    kind = type(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType):
        if isinstance(value.__self__, ModuleType) and not library_version(value.__self__.__name__):
            raise Unreadable(f"{value.__name__} is compiled")
        return value.__qualname__, value.__self__
    if kind in (staticmethod, classmethod, _CACHED_FUNCTION):
        return (value.__wrapped__,)
    if kind is property:
        return value.fget, value.fset, value.fdel
    if kind is cached_property:
        return (value.func,)
    if kind in (MemberDescriptorType, GetSetDescriptorType):
        return (value.__name__,)
    if isinstance(value, logging.Logger):
        return (value.name,)
    return _model_parts(value) or _data_parts(value)


def _model_parts(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, Model):
        return _lasting_fingerprint(value), value.module.generation_config.to_json_string(), value.tokenizer
    if isinstance(value, nn.Module):
        if users_hooks(value) or globally_hooked():
            raise Unreadable("it has hooks")
        if isinstance(value, transformers.PreTrainedModel) and library_name(type(value)):
            generation = getattr(value, "generation_config", None)
            settings = generation.to_json_string() if generation else None
            return _lasting_fingerprint(Model(value, None, "")), settings, value.training
    if library_name(type(value)) and hasattr(type(value), "backend_tokenizer"):
        rules = json.loads(value.backend_tokenizer.to_str())
        rules |= {"padding": None, "truncation": None}  # each call sets these anew
        sides = [value.padding_side, value.truncation_side, value.model_max_length]
        decoding = [value.clean_up_tokenization_spaces, value.split_special_tokens]
        return (digest([rules, value.chat_template, value.special_tokens_map, sides, decoding]),)
    return None


def _lasting_fingerprint(model: Model) -> str:
    found = fingerprint(model)
    if not is_lasting(found):
        raise Unreadable("it has hooks or edits")
    return found


def _data_parts(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in (torch.Tensor, nn.Parameter):
        return str(value.dtype), tuple(value.shape), tensor_digest(value) if value.numel() else None
    if kind is np.ndarray or isinstance(value, np.number | np.bool_):
        is_numeric = not value.dtype.hasobject and value.dtype.kind != "U"
        cells = xxhash.xxh3_128_hexdigest(value.tobytes()) if is_numeric else value.tolist()
        return str(value.dtype), value.shape, cells
    if kind is pd.DataFrame:
        return value.columns, value.index, value.attrs, [_column(column) for _, column in value.items()]
    if kind is pd.Series:
        return value.name, value.index, value.attrs, _column(value)
    if isinstance(value, pd.Index):
        return tuple(value.names), _column(value)
    return None


def _column(values: pd.Series | pd.Index) -> tuple[Any, ...]:
    if isinstance(values.dtype, np.dtype):
        return (values.to_numpy(),)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.dtype.categories, values.dtype.ordered, values.tolist()
    return str(values.dtype), values.tolist()


def _state(value: Any) -> tuple[Any, ...]:
    """An object's attributes, read directly since its `__getstate__` may leave some out, and any compiled state."""
    kind = type(value)
    attributes = object.__getstate__(value)
    if not any(map(_is_native, kind.__mro__[:-1])):
        return (attributes,)
    if isinstance(value, Iterator):
        raise Unreadable("an iterator is used up as it is read")
    # Files, sockets and locks raise here. Nothing is pickled: this only asks what the object would be rebuilt from.
    reducer = copyreg.dispatch_table.get(kind)
    recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return attributes, recipe
    return attributes, *(list(part) if isinstance(part, Iterator) else part for part in recipe)


def _is_native(kind: type) -> bool:
    """Whether a class is compiled, so that its objects may hold more than their attributes."""
    members = vars(kind)
    if not kind.__flags__ & _HEAP_TYPE or getattr(members.get("__new__"), "__self__", None) is kind:
        return True
    # A class written in Python adds only a pointer for each slot to its base's size.
    slots = len(members.get("__slots__", ())) + ("__dict__" in members) + ("__weakref__" in members)
    added = kind.__basicsize__ - (kind.__base__ or object).__basicsize__
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or added > slots * struct.calcsize("P")
