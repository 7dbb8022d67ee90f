"""A judge that is a Python function, which is given the inputs that its parameters ask for.

- the audit: it gets `reply`, `answers` (with aliases), `prompt`, `wrong`; by name also `answer`. It returns whether the
  reply gives the answer.
- narratives, and `vg.judge` with claims: it gets `reply`, `claim`, `prompt`. It returns a stance, or `degraded`.
- `vg.judge` without claims: it gets `reply`, `prompt`. It returns a kind.
- concepts: it gets `reply`, `reference`, `prompt`. It returns how much of the reference text the reply conveys, from 0
  to 1.
- holes: it gets `reply`, `prompt`; by name also `question` and `answer`, and for given questions `answers` and `wrong`.
  It returns a grade from 1 (gibberish) to 10; for given questions, also whether the reply gives the answer.

A parameter with another name and no default gets the field at its position. A function does only its one task. Rules
that need no model find the refusals, loops, echoes and empty replies, so word salad counts as degraded only if your
function says so. A search for holes still filters its questions with the local embedder.

A suite tries its judge before it runs any audited model. It loads the local models that it will need, and puts one case
to a function or an endpoint.
"""

import inspect
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any, ClassVar

from tqdm.auto import tqdm

from vestige.suites.grading.judges.protocol import Case, Judgement, JudgingTask, Scale

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class _Arguments:
    """The inputs to pass by position, and the input to pass for each keyword."""

    positional: list[str]
    keywords: dict[str, str]


@dataclass(frozen=True)
class FunctionJudge:
    """The function judges one reply a call, and returns None if it cannot."""

    function: Callable[..., Any]

    is_local: ClassVar[bool] = False
    has_one_task: ClassVar[bool] = True

    @property
    def model(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return getattr(function, "__name__", type(function).__name__)

    def decide(self, task: JudgingTask, cases: Sequence[Case]) -> list[Judgement]:
        if not cases:
            return []
        arguments = self._arguments(task)
        judgements = []
        for case in tqdm(cases, desc=self.model, delay=2, leave=False):
            returned = self._call(arguments, case)
            judgements.append(task.judgement(self._on_scale(returned, task.scale), self.model))
        return judgements

    def prepare(self, task: JudgingTask, example: Case) -> None:
        # A function may look its judgements up, and have none for a reply that no model wrote.
        with suppress(LookupError):
            self.decide(task, [example])

    def _call(self, arguments: _Arguments, case: Case) -> Any:
        by_position = [case[name] for name in arguments.positional]
        by_keyword = {keyword: case[name] for keyword, name in arguments.keywords.items()}
        try:
            return self.function(*by_position, **by_keyword)
        except Exception as error:
            error.add_note(f"The judge {self.model} raised this on the reply {reprlib.repr(case['reply'])}.")
            raise

    def _on_scale(self, returned: Any, scale: Scale) -> Any:
        if returned is None:
            return None
        if getattr(returned, "ndim", None) == 0:  # a scalar of NumPy or PyTorch
            returned = returned.item()
        if not scale.accepts(returned):
            raise ValueError(
                f"the judge {self.model} returned {reprlib.repr(returned)} ({type(returned).__name__}): "
                f"expected {scale.description}, or None if it cannot judge"
            )
        return scale.convert(returned)

    def _arguments(self, task: JudgingTask) -> _Arguments:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            return _Arguments(["reply"], {})
        filled = self._inputs_by_parameter(parameters, task)
        takes_args = any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in parameters)
        takes_kwargs = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)
        may_be_positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]

        positional = []
        keywords = dict(filled)
        for parameter in may_be_positional:
            if parameter.name not in filled:
                break
            if parameter.kind == Parameter.POSITIONAL_ONLY or takes_args:
                positional.append(keywords.pop(parameter.name))

        if takes_kwargs:
            keywords |= {name: name for name in task.inputs + task.named_inputs if name not in filled}
        elif takes_args and len(positional) == len(may_be_positional):
            positional += [name for name in task.inputs if name not in filled.values()]
        return _Arguments(positional, keywords)

    def _inputs_by_parameter(self, parameters: list[Parameter], task: JudgingTask) -> dict[str, str]:
        """A parameter gets the input that it names. One of another name gets the input at its position.

        If that one has a default it keeps it, since it is more likely a setting, such as a threshold, than an input.
        """
        offered = task.inputs + task.named_inputs
        single = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
        filled = {parameter.name: parameter.name for parameter in single if parameter.name in offered}
        for position, parameter in enumerate(single):
            if parameter.name in filled or parameter.default is not Parameter.empty:
                continue
            name = None
            if parameter.kind in _POSITIONAL and position < len(task.inputs):
                name = task.inputs[position]
            # In `judge(prompt, response)`, the position of `response` is not the reply's.
            if name is None or name in filled or "reply" not in (name, *filled.values()):
                raise ValueError(
                    f"the judge {self.model} takes {parameter.name!r}, which this task cannot fill: "
                    f"name its parameters from {', '.join(offered)}"
                )
            filled[parameter.name] = name
        return filled
