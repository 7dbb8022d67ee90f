"""Moved. This file goes once its importers are changed."""

from vestige.suites.grading.judges import sources
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.judges.sources import JudgeSource

__all__ = ["Judge", "JudgeSource", "as_judge"]


def as_judge(source: JudgeSource | None) -> Judge | None:
    return None if source is None else sources.as_judge(source)
