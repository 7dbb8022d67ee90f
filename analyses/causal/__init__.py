"""Directions, interventions and their effects."""
