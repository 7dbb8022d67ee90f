"""Moved. This file goes once its importers are changed."""

from vestige.suites.grading.clients.protocol import TEMPERATURE
from vestige.suites.grading.clients.protocol import LocalClient as Local

__all__ = ["TEMPERATURE", "Local"]
