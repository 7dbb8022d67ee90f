"""The one rule for whether a reply gives an answer. docs/data.md states it, with its measured accuracy."""

from vestige.suites.matching.decision import doubtful, gives_answer

__all__ = ["doubtful", "gives_answer"]
