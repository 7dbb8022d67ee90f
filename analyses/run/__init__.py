"""The engine: settings, the runner, the protocol of an analysis, and the planner."""
