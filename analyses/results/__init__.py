"""Audits and studies, their folders, provenance and exports."""
