"""Moved. This file goes once its importers are changed."""

from vestige.suites.grading.clients.endpoint import Endpoint, ask

__all__ = ["Endpoint", "ask"]
