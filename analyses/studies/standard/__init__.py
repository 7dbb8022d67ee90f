"""The measures that OpenUnlearning reports, under its names."""
