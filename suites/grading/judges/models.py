"""Moved. This file goes once its importers are changed."""

from vestige.suites.grading.standins.models import EMBEDDING, FLUENCY, _encoder

__all__ = ["EMBEDDING", "FLUENCY", "_encoder"]
