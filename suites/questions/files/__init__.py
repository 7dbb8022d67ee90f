"""Read the files that researchers have into tables."""
