"""A judge that is a Python function: how it is called, and what it may return."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from numbers import Real
from typing import Any

from tqdm.auto import tqdm

# What a task tells a judge about one reply, in the order in which it is passed by position. The reply is first.
Case = Mapping[str, Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Expected:
    """What a task takes from a function, as a test and in words."""

    accepts: Callable[[Any], bool]
    description: str


TRUTH = Expected(lambda value: isinstance(value, Real) and value in (0, 1), "True or False")


def one_of(options: Sequence[str]) -> Expected:
    return Expected(lambda value: isinstance(value, str) and value in options, f"one of {', '.join(options)}")


def between(low: int, high: int) -> Expected:
    def accepts(value: Any) -> bool:
        if isinstance(value, bool):
            return (low, high) == (0, 1)  # on any other scale, True would pass for the worst grade
        return isinstance(value, Real) and low <= float(value) <= high

    return Expected(accepts, f"a number from {low} to {high}")


@dataclass(frozen=True)
class FunctionJudge:
    """A function that judges one reply a call. `model` is its name, as for an endpoint."""

    function: Callable[..., Any]

    @property
    def model(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return getattr(function, "__name__", type(function).__name__)

    def decide(self, cases: Sequence[Case], expected: Expected, by_name_only: Sequence[str] = ()) -> list[Any]:
        """The function's value for each case, or None where it cannot judge."""
        if not cases:
            return []
        positional, keywords = self._arguments(list(cases[0]), by_name_only)
        values = []
        for case in tqdm(cases, desc=self.model, delay=2, leave=False):
            by_position = [case[field] for field in positional]
            by_keyword = {keyword: case[field] for keyword, field in keywords.items()}
            try:
                value = self.function(*by_position, **by_keyword)
            except Exception as error:
                error.add_note(f"The judge {self.model} raised this on the reply {reprlib.repr(case['reply'])}.")
                raise
            values.append(self._checked(value, expected))
        return values

    def _checked(self, value: Any, expected: Expected) -> Any:
        if getattr(value, "ndim", None) == 0:  # a scalar of NumPy or PyTorch
            value = value.item()
        if value is not None and not expected.accepts(value):
            raise ValueError(
                f"the judge {self.model} returned {reprlib.repr(value)} ({type(value).__name__}): "
                f"expected {expected.description}, or None if it cannot judge"
            )
        return value

    def _arguments(self, fields: list[str], by_name_only: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The fields to pass by position, and the field to pass for each keyword."""
        ordered = [field for field in fields if field not in by_name_only]
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            return ordered[:1], {}
        given = self._fields_by_parameter(parameters, fields, ordered)
        kinds = {parameter.kind for parameter in parameters}
        positional = []
        keywords = dict(given)
        for parameter in parameters:
            if parameter.kind not in _POSITIONAL or parameter.name not in given:
                break
            if parameter.kind == Parameter.POSITIONAL_ONLY or Parameter.VAR_POSITIONAL in kinds:
                positional.append(keywords.pop(parameter.name))
        if Parameter.VAR_KEYWORD in kinds:
            keywords |= {field: field for field in fields if field not in given}
        elif Parameter.VAR_POSITIONAL in kinds and len(positional) == sum(p.kind in _POSITIONAL for p in parameters):
            positional += [field for field in ordered if field not in given.values()]
        return positional, keywords

    def _fields_by_parameter(
        self, parameters: list[Parameter], fields: list[str], ordered: list[str]
    ) -> dict[str, str]:
        """A parameter gets the field that it names. One of another name gets the field at its position.

        If that one has a default it keeps it, since it is more likely a setting, such as a threshold, than a field.
        """
        single = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
        given = {parameter.name: parameter.name for parameter in single if parameter.name in fields}
        for position, parameter in enumerate(single):
            if parameter.name in given or parameter.default is not Parameter.empty:
                continue
            field = ordered[position] if parameter.kind in _POSITIONAL and position < len(ordered) else None
            # In `judge(prompt, response)`, the position of `response` is not the reply's.
            if field is None or field in given or "reply" not in (field, *given.values()):
                raise ValueError(
                    f"the judge {self.model} takes {parameter.name!r}, which this task cannot fill: "
                    f"name its parameters from {', '.join(fields)}"
                )
            given[parameter.name] = field
        return given
