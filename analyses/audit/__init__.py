"""From the models' measurements to floors, traces and verdicts."""
