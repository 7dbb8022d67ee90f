"""The probes that read an answer from a model's layers."""
