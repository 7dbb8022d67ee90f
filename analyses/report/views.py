"""What the report reads of an audit and of a study."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import pandas as pd

from vestige.analyses.report.drawing import Drawing, Drawn


class _Tables(Protocol):
    @property
    def looks(self) -> dict[str, dict[str, Any]]: ...

    @property
    def summary(self) -> pd.DataFrame: ...

    @property
    def items(self) -> pd.DataFrame: ...

    @property
    def layers(self) -> pd.DataFrame: ...

    @property
    def record(self) -> dict[str, Any]: ...


class AuditView(_Tables, Protocol):
    @property
    def scored(self) -> pd.DataFrame: ...

    @property
    def baselines(self) -> pd.DataFrame: ...

    @property
    def readings(self) -> pd.DataFrame: ...

    @property
    def groups(self) -> pd.DataFrame: ...

    @property
    def seeds(self) -> pd.DataFrame: ...


class StudyView(_Tables, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def breakdown(self) -> pd.DataFrame: ...

    @property
    def links(self) -> pd.DataFrame: ...

    @property
    def display(self) -> dict[str, Any]: ...

    @property
    def figures(self) -> Mapping[str, Drawing]: ...

    @property
    def saved_figures(self) -> Sequence[Drawn]: ...
