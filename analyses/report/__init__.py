"""Figures and the page. Nothing here knows a study by name."""
