"""The judges, and the tasks that they answer. protocol.py says how the two meet."""
