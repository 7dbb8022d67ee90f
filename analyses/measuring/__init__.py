"""Run one model on a task: its replies, its choices and its probe scores."""
