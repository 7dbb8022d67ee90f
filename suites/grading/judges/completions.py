"""Moved. This file goes once its importers are changed."""

from vestige.suites.grading.clients.completions import Reply

__all__ = ["Reply"]
