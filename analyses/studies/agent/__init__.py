"""Agents: K-Bench's scores, and what the activations hold when an agent decides."""
