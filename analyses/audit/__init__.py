"""The one runner, the protocol of an analysis, and the audit itself: floors, traces and verdicts."""
