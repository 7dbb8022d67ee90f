"""Attacks that try to bring the answers back, and a forecast of which will come."""
