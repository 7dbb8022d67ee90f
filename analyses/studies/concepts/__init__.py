"""The ConceptGuard suite."""
