"""The one rule for whether a reply gives an answer. `decision` states it, and docs/judges.md has its accuracy."""
