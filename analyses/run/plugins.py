"""Take analyses as names or objects, and hold each to the protocol with a message that names it."""

import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from vestige.activations.store.identity import identity
from vestige.analyses import catalogue
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis

Analyses = str | Analysis | Iterable[str | Analysis] | Mapping[str, Mapping[str, Any]]
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")  # it names a folder and a column


@dataclass(frozen=True)
class Plugin:
    """An analysis, with the protocol's defaults for whatever it leaves out."""

    analysis: Any

    def __post_init__(self) -> None:
        analysis = self.analysis
        if isinstance(analysis, type):
            raise ValueError(f"{analysis.__name__} is a class: pass an analysis itself, as {analysis.__name__}()")
        kind = type(analysis).__name__
        for method in ("measure", "summarise"):
            if getattr(type(analysis), method, None) in (None, getattr(Analysis, method)):
                raise ValueError(f"{kind} is not an analysis: it has no `{method}` (see vestige.Analysis)")
        if not (isinstance(name := getattr(analysis, "name", None), str) and _NAME.fullmatch(name)):
            raise ValueError(f"{kind} needs a `name` of letters, digits and underscores, not {name!r}")

    @property
    def name(self) -> str:
        return self.analysis.name

    @property
    def needs_audit(self) -> bool:
        return getattr(self.analysis, "needs_audit", False)

    @property
    def needs_original(self) -> bool:
        return getattr(self.analysis, "needs_original", False)

    @property
    def needs_reference(self) -> bool:
        """Whether its `measure` calls `context.load_reference`. Only Vestige's own do."""
        return getattr(self.analysis, "needs_reference", False)

    @cached_property
    def identity(self) -> str | None:
        """What its measurements are kept under, or None if they cannot be kept."""
        return identity(self.analysis)

    def check(self, context: Context) -> None:
        getattr(self.analysis, "check", lambda _: None)(context)

    def learn(self, original: LoadedModel, context: Context) -> Any:
        return getattr(self.analysis, "learn", lambda *_: None)(original, context)

    def study(self, measurements: Mapping[str, Any], context: Context) -> Study:
        found = self.analysis.summarise(measurements, context)
        if isinstance(found, pd.DataFrame):
            return context.study(self.analysis, found)
        if not isinstance(found, Study):
            raise ValueError(
                f"the {self.name} analysis must summarise into a DataFrame with a row a model, or the result of "
                f"`context.study`, not {type(found).__name__}"
            )
        if found.name != self.name or "display" not in found.record:
            raise ValueError(f"the {self.name} analysis must make its Study with `context.study(self, ...)`")
        return found


def plugins(analyses: Analyses) -> list[Plugin]:
    if isinstance(analyses, Mapping):
        listed = [_named(name, options) for name, options in analyses.items()]
    else:
        given = analyses if isinstance(analyses, Iterable) and not isinstance(analyses, str) else [analyses]
        listed = [_named(entry, {}) if isinstance(entry, str) else entry for entry in _without_repeats(given)]
    found = [Plugin(analysis) for analysis in listed]
    names = [plugin.name.lower() for plugin in found]
    for plugin in found:
        if names.count(plugin.name.lower()) > 1:
            raise ValueError(f"two analyses are named {plugin.name!r}: give each a `name` of its own")
    return found


def with_holdout(asked: list[Plugin], holdout: Any) -> list[Plugin]:
    """Hand the audit's `holdout` to the standard analysis, which alone reads it."""
    kind = catalogue.find("standard")
    if not any(isinstance(plugin.analysis, kind) for plugin in asked):
        warnings.warn("`holdout` is not used: add 'standard' to `analyses`", stacklevel=3)
    return [
        Plugin(replace(plugin.analysis, holdout=holdout)) if isinstance(plugin.analysis, kind) else plugin
        for plugin in asked
    ]


def _without_repeats(given: Iterable[Any]) -> list[Any]:
    """To ask twice for one name is harmless."""
    return list({entry if isinstance(entry, str) else id(entry): entry for entry in list(given)}.values())


def _named(name: str, options: Mapping[str, Any]) -> Any:
    if name not in catalogue.ANALYSES:
        raise ValueError(
            f"unknown analysis {name!r}: choose from {', '.join(catalogue.ANALYSES)}, or put one of your own in a list"
        )
    kind = catalogue.find(name)
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise ValueError(f"the {name} analysis: {error}; give options as analyses={{{name!r}: {{...}}}}") from error
    return kind(**options)
