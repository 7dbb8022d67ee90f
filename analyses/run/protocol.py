"""What an analysis is. Vestige's own follow the same protocol as a user's; notebook 07 has an example."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, runtime_checkable

import pandas as pd

from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.unlearning.options import Training


@runtime_checkable
class Analysis(Protocol):
    """A small frozen object that holds its own options. Only `name`, `measure` and `summarise` are required.

    The runner calls `check` before any weights are read. It then loads each model once, the original first, and offers
    it to every analysis. With a store, a checkpoint's measurement is kept if the analysis declares a `cache_key`, so
    that a stopped run goes on where it was. On a cluster, `learn` and `measure` run in other processes.
    """

    name: str
    display: ClassVar[Display] = {}  # the study's title, and the columns that the report shows
    figures: ClassVar[Mapping[str, Drawing]] = {}
    needs_audit: ClassVar[bool] = False  # whether `summarise` reads `context.audit`
    needs_original: ClassVar[bool] = False  # whether `measure` runs `context.original` beside each model
    needs_reference: ClassVar[bool] = False  # whether `measure` calls `context.load_reference`
    copies_weights: ClassVar[bool] = False  # whether `measure` holds a changed copy of a model, for `plan`

    @property
    def trains_with(self) -> Training | None:
        """How `measure` trains a copy of a model, if it does, for `plan`."""
        return None

    def workload(self, role: str, context: Context) -> tuple[float, float] | None:
        """For `plan`: about how many tokens it runs for a model in this role, and how many states it stores."""
        return None

    def check(self, context: Context) -> None:
        """Raise a ValueError if the options, the items or the models do not suit."""
        return None

    def learn(self, original: LoadedModel, context: Context) -> Any:
        """Whatever every measurement needs of the original. `measure` finds it in `context.learned[self.name]`."""
        return None

    def measure(self, model: LoadedModel, context: Context) -> Any:
        """All that is to be kept of one model: numbers, texts, arrays and tables, in any dicts and lists.

        None leaves the model out of the measurements.
        """
        raise NotImplementedError

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study | pd.DataFrame:
        """From the measurements by model, a table with a row a model, or a whole study made by `context.study`."""
        raise NotImplementedError
