"""Show a function's `settings` as keywords of its own, in its signature and in its docstring."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any, TypeVar

from vestige.analyses.run.settings import Settings

Result = TypeVar("Result")

_PARAMETERS = "Parameters\n----------\n"
_RETURNS = "Returns\n-------\n"
_REQUIRED = ("forget", "retain")
_MODELS = """
original
    The model before unlearning: a folder, a hub id or a loaded model. Models that are given by name are loaded one
    at a time, as `load` does it.
unlearned
    A model after unlearning, or a dict of them by name. A list in that dict, as in {"npo": [first, second]}, holds a
    method's seeds. A training run's folder stands for each of its checkpoints.
"""


def takes_settings(without: Collection[str] = ()) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Callers give the fields of `Settings` as keywords, but for those that it does `without`.

    The function gets them as its parameter `settings`. Its docstring's parameters end at a section "Returns", or last.
    """
    shared = {name: field for name, field in inspect.signature(Settings).parameters.items() if name not in without}
    required = [shared[name].replace(default=Parameter.empty) for name in _REQUIRED if name in shared]
    optional = [field for name, field in shared.items() if name not in _REQUIRED]

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        written = inspect.signature(function)
        declared = [parameter for name, parameter in written.parameters.items() if name != "settings"]
        positional = [parameter for parameter in declared if parameter.kind != Parameter.KEYWORD_ONLY]
        shown = written.replace(parameters=[*positional, *required, *declared[len(positional) :], *optional])

        @functools.wraps(function)
        def with_keywords(*arguments: Any, **keywords: Any) -> Result:
            try:
                given = shown.bind(*arguments, **keywords).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            settings = Settings(**{name: given.pop(name) for name in shared if name in given})
            return function(**given, settings=settings)

        vars(with_keywords)["__signature__"] = shown
        with_keywords.__doc__ = _documented(inspect.getdoc(function) or "", shown.parameters)
        return with_keywords

    return decorate


def _documented(docstring: str, names: Collection[str]) -> str:
    """With an entry for each parameter, in their order. The function's own entry has the last word."""
    above, heading, returns = docstring.partition(_RETURNS)
    summary, _, written = above.partition(_PARAMETERS)
    entries = _entries(_MODELS) | _entries(inspect.getdoc(Settings) or "") | _entries(written)
    listed = "".join(f"{name}\n{entries[name]}" for name in names if name in entries)
    return f"{summary}{_PARAMETERS}{listed}\n{heading}{returns}"


def _entries(section: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)\n((?: {4}.+\n)+)", section + "\n", re.MULTILINE))
