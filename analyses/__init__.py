"""Join models, probes and suites: the audit, its figures and its report."""
