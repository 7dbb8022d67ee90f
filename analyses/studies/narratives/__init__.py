"""The LENS suite."""
