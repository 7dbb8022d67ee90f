"""The models that write or judge text: one behind an endpoint, or a local one that is asked in the same way."""
