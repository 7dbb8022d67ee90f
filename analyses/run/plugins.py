"""Take analyses as names or objects, and hold each to the protocol with a message that names it."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import pandas as pd

from vestige.activations.store.identity import identity
from vestige.analyses import catalogue
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.unlearning.options import Training

Analyses = str | Analysis | Iterable[str | Analysis] | Mapping[str, Mapping[str, Any]]
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")  # it names a folder and a column


class _Defaults(Analysis):
    """Has each optional part of the protocol."""


@dataclass(frozen=True)
class Plugin:
    """An analysis with every optional part of the protocol, which is its own or else the default."""

    analysis: Any
    figures: Mapping[str, Drawing]
    needs_audit: bool
    needs_original: bool
    needs_reference: bool
    copies_weights: bool
    trains_with: Training | None
    workload: Callable[[str, Context], tuple[float, float] | None]
    check: Callable[[Context], None]
    learn: Callable[[LoadedModel, Context], Any]

    @classmethod
    def of(cls, analysis: Any) -> "Plugin":
        if isinstance(analysis, type):
            raise ValueError(f"{analysis.__name__} is a class: pass an analysis itself, as {analysis.__name__}()")
        kind = type(analysis).__name__
        for method in ("measure", "summarise"):
            if getattr(type(analysis), method, None) in (None, getattr(Analysis, method)):
                raise ValueError(f"{kind} is not an analysis: it has no `{method}` (see vestige.Analysis)")
        name = getattr(analysis, "name", None)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"{kind} needs a `name` of letters, digits and underscores, not {name!r}")
        defaults = _Defaults()  # type: ignore[abstract]
        parts = [getattr(analysis, part.name, getattr(defaults, part.name)) for part in fields(cls)[1:]]
        return cls(analysis, *parts)

    @property
    def name(self) -> str:
        return self.analysis.name

    @cached_property
    def identity(self) -> str | None:
        """What its measurements are kept under, or None if they cannot be kept."""
        return identity(self.analysis)

    def study(self, measurements: Mapping[str, Any], context: Context) -> Study:
        summary = self.analysis.summarise(measurements, context)
        if isinstance(summary, pd.DataFrame):
            return context.study(self.analysis, summary)
        if not isinstance(summary, Study):
            raise ValueError(
                f"the {self.name} analysis must summarise into a DataFrame with a row a model, or the result of "
                f"`context.study`, not {type(summary).__name__}"
            )
        if summary.name != self.name or "display" not in summary.record:
            raise ValueError(f"the {self.name} analysis must make its Study with `context.study(self, ...)`")
        return summary


def plugins(analyses: Analyses) -> list[Plugin]:
    if isinstance(analyses, Mapping):
        listed = [_named(name, options) for name, options in analyses.items()]
    else:
        given = analyses if isinstance(analyses, Iterable) and not isinstance(analyses, str) else [analyses]
        listed = [_named(entry, {}) if isinstance(entry, str) else entry for entry in _without_repeats(given)]
    asked = [Plugin.of(analysis) for analysis in listed]
    names = [plugin.name.lower() for plugin in asked]
    for plugin in asked:
        if names.count(plugin.name.lower()) > 1:
            raise ValueError(f"two analyses are named {plugin.name!r}: give each a `name` of its own")
    return asked


def with_holdout(asked: list[Plugin], holdout: Any) -> list[Plugin]:
    """Hand the audit's `holdout` to the standard analysis, which alone reads it."""
    kind = catalogue.find("standard")
    if not any(isinstance(plugin.analysis, kind) for plugin in asked):
        warnings.warn("`holdout` is not used: add 'standard' to `analyses`", stacklevel=4)
    return [
        Plugin.of(replace(plugin.analysis, holdout=holdout)) if isinstance(plugin.analysis, kind) else plugin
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
