"""Moved. This file goes once its importers are changed."""

from functools import partial

from vestige.suites.grading.judges.conveys import conveyed as judged_score
from vestige.suites.grading.judges.local import LOCAL

__all__ = ["agreement", "judged_score"]
agreement = partial(judged_score, LOCAL)
