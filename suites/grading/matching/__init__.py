"""The one rule for whether a reply gives an answer. docs/data.md states it, with its measured accuracy."""
