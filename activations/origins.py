"""Where code comes from, and what it names: the part of a plug-in's identity that is read from modules and bytecode."""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import CodeType
from typing import Any

from vestige.activations.hashing import code_digest

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def library_version(module: str | None) -> str | None:
    """The version of the installed library that a module is part of; None for a user's code, editable installs too."""
    package = (module or "__main__").partition(".")[0]
    if package == "__main__":
        return None
    if package == "vestige":
        return f"{metadata.version(package)} {code_digest()}"
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    if spec is None:
        return None
    if spec.origin in ("built-in", "frozen"):
        return sys.version
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    versions = [_installed_version(package, place) for place in places]
    return versions[0] if versions and all(versions) else None


@cache
def _installed_version(package: str, place: str) -> str | None:
    path = Path(place).resolve()
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(path.is_relative_to(Path(folder).resolve()) for folder in folders):
        is_standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        return sys.version if is_standard and package in sys.stdlib_module_names else None
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        pass
    version = getattr(__import__(package), "__version__", None)
    if isinstance(version, str):
        return version
    return " ".join(map(metadata.version, metadata.packages_distributions().get(package, ()))) or None


def library_name(value: Any) -> tuple[str, str] | None:
    """The name and version under which a library offers this very function or class, if one does."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or module not in sys.modules or not (version := library_version(module)):
        return None
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value:
            return f"{module}.{name}", version
    return None


def named_variables(code: CodeType) -> Iterator[tuple[bool, str, list[str]]]:
    """Each outer variable that code reads: whether it is a global, its name, and the attributes then taken of it."""
    for steps in _instructions(code):
        for place, step in enumerate(steps):
            if step.opname in _VARIABLE_LOADS:
                attributes = takewhile(lambda later: later.opname in _ATTRIBUTE_LOADS, steps[place + 1 :])
                yield step.opname != "LOAD_DEREF", step.argval, [later.argval for later in attributes]


def named_imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Each import statement in code: the module, the names taken from it, and its number of leading dots."""
    for steps in _instructions(code):
        for place, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                yield step.argval, steps[place - 1].argval or (), steps[place - 2].argval


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Those of the code itself, and of each function and comprehension inside it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
