"""Which models are compared, and how each is loaded: here, or on a Ray cluster."""
